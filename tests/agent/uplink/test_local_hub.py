import errno
import logging
import os
import subprocess
from types import SimpleNamespace
from unittest import mock

import msgspec
import pytest

from rankwatch.agent.uplink import local_hub, store
from rankwatch.agent.uplink.remote_hub import RemoteHub
from rankwatch.base.node_folder import NodeFolder
from rankwatch.base.process import ProcessId
from rankwatch.schema.hub_files import HUB_ADDRESSES, HubAddresses
from rankwatch.schema.settings import Address, Settings
from rankwatch.schema.slot import Launch, Store


def launch_with(path):
    places = dict.fromkeys(("launcher", "local_rank", "local_world_size"))
    process = ProcessId.of(os.getpid())
    return Launch(settings=Settings(), process=process, store=Store(path=str(path)), script="", **places)


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A node that has no room for another process, and whose clock the test moves."""
    monkeypatch.setattr(local_hub, "hide", mock.Mock())
    ranks = SimpleNamespace(launch=launch_with(tmp_path / "store"), has_first=lambda alive: False)
    node = SimpleNamespace(folder=NodeFolder(tmp_path), ranks=ranks, console=mock.Mock(), now=0, tries=[], full=True)

    def start(*_, **__):
        node.tries.append(node.now)
        if node.full:
            raise OSError(errno.ENOMEM, "Cannot allocate memory")
        return mock.Mock(pid=1, poll=lambda: None)

    def contact(source, seconds):
        for _ in range(seconds):
            source.contact()
            source.contact()
            node.now += 1

    monkeypatch.setattr(subprocess, "Popen", start)
    for module in (local_hub, store):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: node.now, strftime=str))
    node.contact, node.hub = contact, local_hub.LocalHub(node.folder, ranks, node.console, many_nodes=True)
    return node


@pytest.fixture
def running_hub(node, monkeypatch):
    monkeypatch.setattr(NodeFolder, "is_locked", lambda *_: True)
    address = Address("127.0.0.1", 1234)
    node.folder.write(HUB_ADDRESSES, msgspec.json.encode(HubAddresses(http=address, agents=address, run_folder=None)))
    return node.hub


def test_the_log_names_a_store_that_is_a_file(running_hub, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(local_hub, "StoreCall", mock.Mock())
    with caplog.at_level(logging.INFO, "rankwatch"):
        running_hub.contact()
    assert caplog.messages == [f"announcing the hub at 127.0.0.1:1234 in the store at {tmp_path / 'store'}"]


def test_a_hub_that_there_is_no_room_for_is_started_once_there_is(node):
    node.contact(node.hub, 9)
    assert not node.hub.is_starting()  # So the agent reports its own ranks' hangs meanwhile.
    node.full = False
    node.contact(node.hub, 9)
    assert node.tries == [0, 2, 4, 6, 8, 10]
    assert node.hub.is_starting()
    node.console.say.assert_called_once_with(
        "can't start the hub ([Errno 12] Cannot allocate memory). Training goes on, and it is tried again."
    )


def test_an_announcement_that_fails_is_tried_less_and_less_often_until_there_is_a_new_store(node, running_hub):
    node.contact(running_hub, 20)
    node.ranks.launch = launch_with("another")
    node.contact(running_hub, 3)
    assert node.tries == [0, 2, 6, 14, 20, 22]


def test_an_announcement_that_succeeds_is_the_last(node, running_hub, monkeypatch):
    calls = mock.Mock(side_effect=[mock.Mock(result=lambda result=result: result) for result in (b"", b"done")])
    monkeypatch.setattr(local_hub, "StoreCall", calls)
    node.contact(running_hub, 20)
    assert calls.call_count == 2


def test_a_lookup_that_there_is_no_room_for_is_tried_less_and_less_often(node):
    node.contact(RemoteHub(node.ranks), 20)
    assert node.tries == [0, 2, 6, 14]
