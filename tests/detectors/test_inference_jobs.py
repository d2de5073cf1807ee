"""A real hub watches jobs with no optimizer, whose ranks never wait for each other."""

import asyncio
import math
from dataclasses import dataclass, field

import numpy as np
import pytest
from support.reports import node, rank

from rankwatch.hub.hub import Hub
from rankwatch.runs import run_folder, step_log
from rankwatch.schema.ending import Ending
from rankwatch.schema.finding import Kind, Severity, State
from rankwatch.schema.phases import Phase
from rankwatch.schema.rank import RankState
from rankwatch.schema.report import StepRecord
from rankwatch.schema.requests import DumpStacks, NodeStacks
from rankwatch.schema.settings import Settings
from rankwatch.schema.slot import Column
from rankwatch.state.window import column

INFERS = {"infers": True, "rate_labels": ()}


@dataclass
class Worker:
    data_seconds: float = 0.02
    batches: float = math.inf
    stepped_at: float = 0.0
    afterwards: dict = field(default_factory=dict)  # What it reports once it has done its batches.
    info: dict = field(default_factory=lambda: INFERS)
    totals: np.ndarray = field(default_factory=lambda: np.zeros(Column.SIZE))

    def report(self, number, world_size, now, noise):
        records = []
        while self.totals[Column.STEP] < self.batches and self.stepped_at + self.data_seconds + 0.2 < now:
            forward = 0.2 * noise()
            columns = [Column.STEP, Column.TIMED_STEPS, Column.SAMPLES, column(Phase.DATA), column(Phase.FORWARD)]
            self.totals[columns] += 1, 1, 8, self.data_seconds, forward
            self.totals[Column.SECONDS] += self.data_seconds + forward
            self.stepped_at += self.data_seconds + forward
            records.append(StepRecord(tuple(self.totals.tolist()), ()))
        steps = int(self.totals[Column.STEP])
        age = max(now - self.stepped_at, 0.0) if steps else now
        fields = {"state": RankState.RUNNING, "phase": Phase.FORWARD, "sequences": (0,), "process_age_seconds": now}
        fields |= {"steps": steps, "step_age_seconds": age, "mark_age_seconds": age if steps else 0.0}
        fields |= self.afterwards if steps == self.batches else {}
        return rank(number, world_size, records, info=self.info, **fields)


class Batch:
    def __init__(self, *workers, spread=0.02):
        self.workers, self.now, self._requests = workers, 0.0, ()
        self.hub = Hub(Settings(), "batch", lambda: self.now)
        random = np.random.default_rng(0)
        self._noise = lambda: random.lognormal(0, spread)

    def run(self, seconds):
        asyncio.run(self._run(seconds))
        return self

    def alarms(self):
        found = self.hub.findings.all
        return [(each.kind, each.ranks, each.state) for each in found if each.severity is not Severity.INFO]

    async def _run(self, seconds):
        for _ in range(seconds):
            self.now += 1
            size = len(self.workers)
            reports = [worker.report(number, size, self.now, self._noise) for number, worker in enumerate(self.workers)]
            answers = tuple(NodeStacks(id=each.id) for each in self._requests if isinstance(each, DumpStacks))
            self._requests = (await self.hub.receive(node(*reports, answers=answers))).requests
            self.hub.tick()


EXITED = {"alive": False, "state": RankState.FINISHED, "phase": Phase.EXIT, "ending": Ending(status=0)}
IN_BARRIER = {"waiting_in": "barrier", "sequences": (1,), "phase": Phase.OTHER}


@pytest.mark.parametrize("starts_at", [0, 40])
def test_a_slower_rank_is_named_however_far_it_falls_behind(starts_at):
    job = Batch(Worker(), Worker(data_seconds=0.24, stepped_at=starts_at), Worker()).run(400)
    assert job.alarms() == [(Kind.STRAGGLER, (1,), State.OPEN)]
    (finding,) = job.hub.findings.open
    assert (finding.phase, finding.slowdown_ratio) == (Phase.DATA, pytest.approx(2, abs=0.05))


@pytest.mark.parametrize("afterwards", [EXITED, IN_BARRIER, {"phase": Phase.OTHER}], ids=["exit", "barrier", "sleep"])
def test_ranks_that_start_and_end_at_different_times_raise_no_alarm(afterwards):
    workers = [Worker(batches=n, stepped_at=at, afterwards=afterwards) for n, at in ((200, 0), (500, 25), (2000, 5))]
    job = Batch(*workers, spread=0.4).run(300)
    assert job.alarms() == []
    assert job.hub.job.aligner.step > 1000


@pytest.mark.parametrize("peer", [Worker, lambda: Worker(batches=60, afterwards=EXITED)], ids=["goes on", "has ended"])
def test_a_rank_that_is_stuck_in_a_batch_is_a_hang(peer):
    stuck = Worker(batches=50, afterwards={"phase": Phase.DATA})
    job = Batch(peer(), stuck).run(40)
    assert job.alarms() == [(Kind.HANG, (1,), State.OPEN)]
    (finding,) = job.hub.findings.open
    assert (finding.phase, finding.step) == (Phase.DATA, 50)
    stuck.batches, stuck.stepped_at = math.inf, job.now
    assert job.run(15).alarms() == [(Kind.HANG, (1,), State.RESOLVED)]


def test_steps_before_training_are_withdrawn_from_the_counts_and_the_run_folder(tmp_path):
    job = Batch(Worker(batches=30), Worker(batches=40))
    path = run_folder.create(tmp_path, run_folder.Manifest(format=run_folder.FORMAT, run="batch"))
    job.hub.record_in(path)
    job.run(10).hub.recorder.flush(10)
    assert job.hub.job.totals.samples == 70 * 8
    job.workers = [Worker(0.01, 20, job.now, info={"withdrawn_steps": old.batches}) for old in job.workers]
    job.run(6).hub.recorder.flush(10)
    state = job.hub.job
    assert [record.steps for record in state.rank_records] == [20, 20]
    assert (state.totals.samples, sum(state.totals.step_counts), job.alarms()) == (40 * 8, 20, [])
    entries = list(step_log.read(path / run_folder.STEPS))
    assert [entry.step for entry in entries] == list(range(1, 21))
    assert entries[0].table()[0, entries[0].columns.index("data")] == pytest.approx(0.01)


def test_a_rank_that_only_runs_inference_does_not_hide_that_training_has_stopped():
    job = Batch(Worker(), Worker(batches=20, info={}), Worker(batches=20, info={}, afterwards=IN_BARRIER)).run(40)
    assert [record.steps for record in job.hub.job.rank_records] == [0, 20, 20]
    assert [(finding.kind, finding.step) for finding in job.hub.findings.open] == [(Kind.STALL, 0)]
