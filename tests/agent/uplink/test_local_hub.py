import logging
import os
from types import SimpleNamespace
from unittest import mock

import msgspec

from rankwatch.agent.uplink import local_hub
from rankwatch.base.node_folder import NodeFolder
from rankwatch.base.process import ProcessId
from rankwatch.schema.hub_files import HUB_ADDRESSES, HubAddresses
from rankwatch.schema.settings import Address, Settings
from rankwatch.schema.slot import Launch, Store


def test_the_log_names_a_store_that_is_a_file(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(local_hub, "StoreCall", mock.Mock())
    monkeypatch.setattr(local_hub, "hide", mock.Mock())
    monkeypatch.setattr(NodeFolder, "is_locked", lambda *_: True)  # A hub is running.
    folder, address, path = NodeFolder(tmp_path), Address("127.0.0.1", 1234), str(tmp_path / "store")
    folder.write(HUB_ADDRESSES, msgspec.json.encode(HubAddresses(http=address, agents=address, run_folder=None)))
    places = dict.fromkeys(("launcher", "local_rank", "local_world_size"))
    launch = Launch(settings=Settings(), process=ProcessId.of(os.getpid()), store=Store(path=path), script="", **places)
    with caplog.at_level(logging.INFO, "rankwatch"):
        local_hub.LocalHub(folder, SimpleNamespace(launch=launch), mock.Mock(), many_nodes=True).contact()
    assert caplog.messages == [f"announcing the hub at 127.0.0.1:1234 in the store at {path}"]
