import json
import os
import socket

import pytest
from support.jobs import wait_for

from rankwatch.hub.http.discovery import Listing
from rankwatch.schema.settings import Address


def listed(listing):
    wait_for(listing.path.exists, "the file")
    return json.loads(listing.path.read_text())


@pytest.mark.parametrize(
    ("host", "target"),
    [("127.0.0.1", "127.0.0.1"), ("::1", "[::1]"), ("0.0.0.0", socket.gethostname()), ("::", socket.gethostname())],
)
def test_the_address_is_listed_and_withdrawn(tmp_path, host, target):
    listing = Listing(tmp_path / "new", Address(host, 29590), pytest.fail)
    assert listed(listing) == [{"targets": [f"{target}:29590"]}]
    listing.withdraw()
    wait_for(lambda: not list((tmp_path / "new").iterdir()), "an empty folder")


def test_another_user_can_read_it_whatever_the_umask(tmp_path):
    before = os.umask(0o077)
    try:
        listing = Listing(tmp_path, Address("127.0.0.1", 1), pytest.fail)
        listed(listing)
    finally:
        os.umask(before)
    assert listing.path.stat().st_mode & 0o777 == 0o644
    listing.withdraw()


def test_a_hub_withdraws_only_its_own(tmp_path):
    first, second = (Listing(tmp_path, Address("127.0.0.1", port), pytest.fail) for port in (1, 2))
    listed(first), listed(second)
    first.withdraw()
    wait_for(lambda: list(tmp_path.iterdir()) == [second.path], "one file")
    second.withdraw()


def test_a_folder_that_cannot_be_written_is_said_once(tmp_path):
    (tmp_path / "file").touch()
    folder, said = tmp_path / "file" / "targets", []
    Listing(folder, Address("127.0.0.1", 1), said.append).withdraw()
    wait_for(lambda: said, "the line")
    assert said == [f"can't write to {folder} (Not a directory), so Prometheus won't discover this job."]
