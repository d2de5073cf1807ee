"""A file in the sinks' folder is all that a sink needs, and no sink can harm the hub or another sink."""

import asyncio
import importlib
import sys
from unittest import mock

import pytest
from support.fleet import Fleet
from support.jobs import wait_for

from rankwatch.hub import sinks
from rankwatch.hub.sinks import runner

SOURCE = """
import threading

from rankwatch.hub.sinks.sink import Sink

updates, closed, gate = [], threading.Event(), threading.Event()


class MadeUp(Sink):
    snapshot_seconds, timeout_seconds = {snapshot_seconds}, {timeout_seconds}

    def send(self, update):
        updates.append(update)
        {send}

    def close(self, timeout_seconds):
        closed.set()


def create(context):
    return {create}
"""


@pytest.fixture
def add_sink(tmp_path, monkeypatch):
    monkeypatch.setattr(sinks, "__path__", [*sinks.__path__, str(tmp_path)])
    modules = []

    def add(name, send="pass", create="MadeUp()", snapshot_seconds=None, timeout_seconds=600):
        timing = {"snapshot_seconds": snapshot_seconds, "timeout_seconds": timeout_seconds}
        (tmp_path / f"{name}.py").write_text(SOURCE.format(send=send, create=create, **timing))
        importlib.invalidate_caches()
        modules.append(importlib.import_module(f"{sinks.__name__}.{name}"))
        return modules[-1]

    yield add
    for module in modules:
        module.gate.set()
        del sys.modules[module.__name__]


def straggle(fleet):
    return fleet.train(15).train(30, who=[2], data=0.4).train(60)


def states(sink):
    return [change.after.state.value for update in sink.updates for change in update.changes]


def said(fleet, text):
    return [line for line in fleet.hub.lines.waiting().values() if text in line]


def test_a_new_file_gets_changes_and_snapshots_and_is_closed(add_sink):
    sink, unwanted = add_sink("chat", snapshot_seconds=5), add_sink("unwanted", create="None")
    asyncio.run(straggle(Fleet(4)).finish().hub.close())
    assert states(sink) == ["open", "resolved"] and sink.closed.is_set()
    last = sink.updates[-1].snapshot
    assert (last.is_final, last.status.steps, last.findings[0].id) == (True, 105, "straggler-1")
    assert not unwanted.updates


@pytest.mark.parametrize(("seconds", "per_rank", "built"), [(None, 0, 0), (9.5, 0, 3), (0, 14.5 / 4, 2)])
def test_a_status_is_built_only_when_due_and_once_for_all_sinks(add_sink, monkeypatch, seconds, per_rank, built):
    monkeypatch.setattr(runner, "SNAPSHOT_SECONDS_PER_RANK", per_rank)
    for name in ("first", "second"):
        add_sink(name, snapshot_seconds=seconds)
    fleet = Fleet(4)
    with mock.patch.object(fleet.hub, "status", wraps=fleet.hub.status) as status:
        for _ in range(28):
            fleet.train(1).hub.sinks.flush(60)
    assert status.call_count == built


@pytest.mark.parametrize("method", ["send", "create"])
@pytest.mark.breaks_a_part
def test_a_sink_that_raises_is_turned_off_and_says_so_once_without_secrets(add_sink, method):
    broken, healthy = add_sink("broken", **{method: "int('the-secret-token')"}), add_sink("healthy")
    fleet = straggle(Fleet(4, token="the-secret-token"))
    fleet.hub.sinks.close(60)
    (line,) = said(fleet, "the broken sink")
    assert "ValueError" in line and "the-secret-token" not in line
    assert (len(broken.updates), states(healthy)) == (method == "send", ["open", "resolved"])


@pytest.mark.breaks_a_part
def test_a_sink_that_cannot_be_imported_costs_no_other(add_sink, tmp_path):
    (tmp_path / "broken.py").write_text("import a_library_that_is_missing\n")
    healthy = add_sink("healthy")
    fleet = Fleet(2)
    fleet.hub.sinks.close(60)
    assert len(said(fleet, "the broken sink failed (ModuleNotFoundError")) == 1 and healthy.closed.is_set()


def test_a_sink_that_blocks_delays_nothing_and_catches_up(add_sink, monkeypatch):
    monkeypatch.setattr(runner, "MAX_QUEUED_CHANGES", 1)
    stuck = add_sink("stuck", send="gate.wait()", snapshot_seconds=0, timeout_seconds=0)
    healthy, fleet = add_sink("healthy"), Fleet(4).train(1)
    wait_for(lambda: stuck.updates, "the first update")
    with mock.patch.object(fleet.hub, "status", wraps=fleet.hub.status) as status:
        straggle(fleet)
    wait_for(lambda: "resolved" in states(healthy), "the other sink's updates")
    assert (status.call_count, len(said(fleet, "the stuck sink is stuck"))) == (1, 1)
    fleet.hub.sinks.close(0.01)
    assert fleet.hub.sinks.undelivered()["stuck"] == {"straggler-1"} and not stuck.closed.is_set()
    stuck.gate.set()
    wait_for(stuck.closed.is_set, "the sink to close")
    assert (states(stuck), stuck.updates[-1].dropped_changes) == (["resolved"], 1)
