"""What makes a node unsteady, with real slots and a clock of the test's own."""

import math
import subprocess
import sys

import numpy as np
import pytest

from rankwatch.agent.collectors.gpus import Cards
from rankwatch.agent.collectors.processes import Held
from rankwatch.agent.ranks.ranks import Ranks
from rankwatch.agent.steady.watch import LOOK_SECONDS, SteadyWatch
from rankwatch.base.node_folder import NodeFolder
from rankwatch.base.process import ProcessId
from rankwatch.probe.slot import SlotWriter
from rankwatch.schema.checks import ENTRY, RING_CHECKS, CheckLive, Topic
from rankwatch.schema.phases import Phase
from rankwatch.schema.rank import RankInfo
from rankwatch.schema.report import GpuReading, NodeMemory, Reply
from rankwatch.schema.settings import Settings
from rankwatch.schema.slot import CHECKS_AT, Column, Launch, Live, SlotInfo
from rankwatch.state.window import column

GIB, STEP_SECONDS = 2**30, 0.1
OBEYS = "import sys\nkept = []\nfor line in sys.stdin:\n    kept.append(eval(line))\n    print(flush=True)"


class Node:
    """Two ranks. The attributes that a test may change are about rank 1, or about the whole node."""

    def __init__(self, folder, children):
        self.extra_seconds, self.network_seconds, self.samples, self.rate = 0.0, 0.01, 8, 0.1
        self.weight, self.passes, self.batch, self.is_stepping = 1.0, 0, 1, True
        self.memory, self.gpu = NodeMemory(60 * GIB, 100 * GIB, GIB, GIB), {}
        self.now, self.slots, self._children = 1000.0, [SlotWriter(), SlotWriter()], children
        self._totals, self._random = np.zeros((2, Column.SIZE)), np.random.default_rng(0)
        self.run("0")
        for number in range(2):
            self.describe(number)
            self.slots[number].share(folder.slot(children[number].pid))
        self.ranks, self._watch = Ranks(folder), SteadyWatch(lambda: self.memory)
        self.ranks.poll()

    def describe(self, number, **fields):
        unknown = dict.fromkeys(("launcher", "local_rank", "local_world_size", "store"))
        launch = Launch(settings=Settings(), process=ProcessId.of(self._children[number].pid), script="", **unknown)
        self.slots[number].write_info(SlotInfo(launch, RankInfo(rank=number, world_size=2, **fields)))

    def run(self, expression):
        """Have both processes evaluate it, and keep the result."""
        for child in self._children:
            print(expression, file=child.stdin, flush=True)
            child.stdout.readline()

    def check(self, number, topic, key, value=0.0):
        live, step = self.slots[number].live, int(self._totals[0, Column.STEP])
        at = 8 * CHECKS_AT + int(live[CheckLive.WRITTEN]) % RING_CHECKS * ENTRY.size
        ENTRY.pack_into(live, at, topic, step, 7, key, value, 0, 0, 0, 0, b"")
        live[CheckLive.WRITTEN] += 1

    def looks(self, count, *, delivers=True):
        found = []
        for _ in range(count):
            until = self.now + LOOK_SECONDS
            while self.now < until:
                self.now += self._step() if self.is_stepping else STEP_SECONDS
            self.ranks.collect()
            cards = Cards((GpuReading(index=0, uuid="GPU-0", **self.gpu),))
            found.append(self._watch.look(list(self.ranks.views.values()), cards, self.now))
            if delivers:
                for view in self.ranks.views.values():
                    view.checks.undelivered()
                self.ranks.delivered(Reply())
        return found

    def _step(self):
        own = 0.9 * STEP_SECONDS * self._random.normal(1, 0.01, 2) + [0, self.extra_seconds]
        seconds = own.max() + self.network_seconds
        columns = [Column.STEP, Column.TIMED_STEPS, Column.SECONDS, Column.SAMPLES]
        self._totals[:, columns] += [1, 1, seconds, 8], [1, 1, seconds, self.samples]
        self._totals[:, column(Phase.FORWARD)] += own
        self._totals[:, column(Phase.WAIT)] += seconds - own
        step = int(self._totals[0, Column.STEP])
        for number, slot in enumerate(self.slots):
            slot.write_record(self._totals[number], (self.rate if number else 0.1, math.nan), closing=False)
            slot.live[Live.STEPS] = step
            slot.live[Live.STEP_AT] = slot.live[Live.MARK_AT] = self.now + seconds
            if step % 8 == 0:
                self.check(number, Topic.BATCH, 2 * step + number * self.batch)
                self.check(number, Topic.WEIGHT, 3, self.weight if number else 1.0)
                self.check(number, Topic.COUNTS, 1, step + number * self.passes)
        return seconds


@pytest.fixture
def node(tmp_path):
    command, pipes = [sys.executable, "-Sc", OBEYS], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:
        yield Node(NodeFolder(tmp_path), [first, second])


@pytest.fixture
def steady(node):
    assert all(node.looks(60)[10:])
    return node


def test_a_job_is_unsteady_at_first(node):
    assert not any(node.looks(7))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("extra_seconds", 0.04 * STEP_SECONDS),
        ("network_seconds", 0.01 + 0.1 * STEP_SECONDS),
        ("samples", 7),
        ("rate", 0.05),
        ("weight", 1.001),
        ("passes", 1),
        ("batch", 0),
        ("is_stepping", False),
        ("gpu", {"slowed_by": ("heat",)}),
        ("gpu", {"silent_seconds": 6}),
    ],
)
def test_the_least_fault_that_a_detector_names_shows_at_once_and_for_half_a_minute(steady, name, value):
    setattr(steady, name, value)
    assert not any(steady.looks(21))


def test_a_new_speed_becomes_usual(steady):
    steady.network_seconds = 0.05
    assert all(steady.looks(40)[30:])


def test_a_creep_adds_up(steady):
    for _ in range(50):
        steady.network_seconds += 0.002 * STEP_SECONDS
        if steady.looks(1) == [False]:
            return
    pytest.fail("steps grew by a tenth unnoticed")


def test_one_slow_moment_is_soon_forgotten(steady):
    steady.extra_seconds = 1.0
    assert steady.looks(1) == [False]
    steady.extra_seconds = 0.0
    assert all(steady.looks(10))


def copy_pages(node):
    next(iter(node.ranks.views.values())).processes.held = Held(node.now, 0, 10**7)


def set_live(index, value):
    return lambda node: node.slots[1].live.__setitem__(index, value)


EVENTS = {
    "description": lambda node: node.describe(1, uneven_steps=True),
    "nan": set_live(CheckLive.NONFINITE_STEP, 900),
    "leaving": set_live(Live.LEFT_AT, 10**6),
    "tensors": set_live(Live.ALLOCATED_BYTES, 10**7),
    "allocator retry": set_live(Live.ALLOCATOR_RETRIES, 1),
    "listed samples": lambda node: node.check(1, Topic.SAMPLES, 1),
    "epoch": lambda node: node.check(1, Topic.EPOCH, 1),
    "xid": lambda node: node.gpu.update(xids=((79, 1),)),
    "ecc": lambda node: node.gpu.update(new_uncorrected_errors=1),
    "another process": lambda node: node.gpu.update(pids=(4,)),
    "copied pages": copy_pages,
}
GROWTH = {
    "memory": lambda node: node.run("b'x' * 10**7"),
    "files": lambda node: node.run("[open(sys.executable) for _ in range(8)]"),
    "node": lambda node: setattr(node, "memory", NodeMemory(55 * GIB, 100 * GIB, GIB, GIB)),
    "shm": lambda node: setattr(node, "memory", NodeMemory(60 * GIB, 100 * GIB, GIB // 2, GIB)),
}


@pytest.mark.parametrize("name", EVENTS)
def test_an_event_shows_at_the_next_look(steady, name):
    EVENTS[name](steady)
    assert steady.looks(1) == [False]


@pytest.mark.parametrize("name", GROWTH)
def test_growth_is_followed_for_a_while(steady, name):
    GROWTH[name](steady)
    looks = steady.looks(20)
    assert not any(looks[2:7]) and all(looks[10:])


def test_a_node_that_is_nearly_full_is_never_steady(node):
    node.memory = NodeMemory(10 * GIB, 100 * GIB)
    assert not any(node.looks(30))


def test_steps_are_reported_before_the_backlog_overflows(steady):
    while steady.looks(1, delivers=False) == [True]:
        pass
    for view in steady.ranks.views.values():
        assert 300 < len(view.slot.backlog) < view.slot.backlog.maxlen


def test_a_gap_ends_when_the_agent_is_woken(steady):
    assert steady.ranks.collect()
    steady.ranks.wake()
    assert not steady.ranks.collect()
