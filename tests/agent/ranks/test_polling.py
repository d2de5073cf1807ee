"""How long the agent sleeps between polls after a rank has died. The ranks and their launcher are real processes."""

import subprocess
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from support.jobs import wait_for
from support.reports import record

from rankwatch.agent.ranks import ranks as module
from rankwatch.agent.ranks.ranks import LOOK_SECONDS, POLL_SECONDS, Ranks
from rankwatch.base.node_folder import NodeFolder
from rankwatch.base.process import ProcessId
from rankwatch.probe.slot import SlotWriter
from rankwatch.schema.rank import RankInfo
from rankwatch.schema.settings import Settings
from rankwatch.schema.slot import Launch, Live, SlotInfo

UNTIL_REPORT_SECONDS, LONG_SECONDS = 2.0, 600.0


class Node:
    def __init__(self, folder, launcher, *children):
        self.launcher, self.children, self.skipped_seconds = launcher, children, 0.0
        for rank, child in enumerate(children):
            ids = {"process": ProcessId.of(child.pid), "launcher": ProcessId.of(launcher.pid)}
            launch = Launch(settings=Settings(), local_rank=rank, local_world_size=2, store=None, script="", **ids)
            slot = SlotWriter()
            slot.write_info(SlotInfo(launch, RankInfo(rank=rank, world_size=2)))
            slot.write_record(record(1, forward=1.0).totals, (), closing=False)
            slot.live[Live.STEPS] = slot.live[Live.MARK_AT] = 1
            slot.share(folder.slot(child.pid))
        self.ranks = Ranks(folder)
        self.ranks.poll()

    def kill(self, child):
        """Kill a process, and poll once its exit has woken the agent."""
        child.kill()
        wait_for(self.ranks._woken.is_set, "the exit")
        self.ranks.poll()

    def rest_seconds(self):
        waits = []
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self.ranks._woken, "wait", waits.append)
            self.ranks.rest(UNTIL_REPORT_SECONDS)
        return waits[0]


@pytest.fixture
def node(tmp_path, monkeypatch):
    with ExitStack() as stack:
        children = [stack.enter_context(subprocess.Popen(["sleep", "600"])) for _ in range(3)]
        for child in children:
            stack.callback(child.kill)
        node = Node(NodeFolder(tmp_path), *children)
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + node.skipped_seconds))
        yield node


def test_a_dead_rank_that_is_never_replaced_is_polled_for_only_at_first(node):
    node.kill(node.children[1])
    node.skipped_seconds = 10.0
    assert node.rest_seconds() == POLL_SECONDS
    node.skipped_seconds = LONG_SECONDS
    assert node.rest_seconds() == UNTIL_REPORT_SECONDS
    node.kill(node.children[0])
    assert not any(view.alive for view in node.ranks.views.values())


def test_a_launcher_that_outlives_its_ranks_is_polled_slowly_until_it_exits(node):
    for child in node.children:
        node.kill(child)
    node.skipped_seconds = LONG_SECONDS
    assert node.rest_seconds() == LOOK_SECONDS
    node.kill(node.launcher)
    assert node.ranks.job_ended()
    assert node.rest_seconds() == POLL_SECONDS
