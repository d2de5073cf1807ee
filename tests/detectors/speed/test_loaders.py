from collections import Counter

import numpy as np
import pytest
from support.reports import node, rank, record

from rankwatch.base.frames import Frame
from rankwatch.detectors.runner import DetectorRunner
from rankwatch.schema.phases import Phase
from rankwatch.schema.report import Pinned, StepRecord, Usage
from rankwatch.schema.requests import Line, StackSamples
from rankwatch.schema.settings import Settings
from rankwatch.schema.slot import Column
from rankwatch.state.job import Job

FETCH = Line(Frame("train.py", 3, "train"), Phase.DATA)
WORKERS = Usage(1.0, 2**20)


class Loaders:
    """Two ranks with loader workers, of which one waits for data in each step. A step takes about a second."""

    def __init__(self):
        self.job, self.detectors, self.step = Job(Settings()), DetectorRunner(), 0
        self.totals, self.asked = np.zeros((2, Column.SIZE)), 0

    def train(self, steps, busy=(1.0, 1.0), late=0.4, behind=lambda _step: 1, workers=(WORKERS, WORKERS), **fields):
        """`busy` is how busy the loaders are: that of the rank which is ahead, and that of the one behind."""
        for self.step in range(self.step + 1, self.step + steps + 1):  # noqa: B020
            ranks, answers = [], []
            for number in (0, 1):
                is_behind = number == behind(self.step)
                seconds = Counter(forward=0.6) + Counter({"data" if is_behind else "wait": late})
                self.totals[number] += record(1, **seconds).totals
                records = [StepRecord(tuple(self.totals[number]), (0.1,))]
                ranks.append(rank(number, 2, records, workers=workers[number], **fields))
                shares = ((FETCH, late / (0.6 + late)),) * (is_behind and busy != (0.0, 0.0))
                answers += [
                    StackSamples(id=each.id, samples=200, shares=shares, loader_busy_ratio=busy[is_behind])
                    for each in self.job.broker.requests_for("node-0")
                    if each.rank == number
                ]
            self.asked += len(answers)
            self.job.apply(node(*ranks, answers=tuple(answers)), self.step)
            self.job.advance(self.step)
            self.detectors.judge(self.job, self.step)
        return self

    @property
    def found(self):
        return [(each.kind.value, each.ranks) for each in self.detectors.findings.all]


@pytest.mark.parametrize("seed", range(3))
def test_equally_busy_loaders_make_the_job_input_bound_whichever_is_behind(seed):
    behind = np.repeat(np.random.default_rng(seed).integers(2, size=61), 1 + 7 * seed).tolist()
    job = Loaders().train(60, (0.85, 1.0), behind=behind.__getitem__)
    assert job.found == [("input_bound", ())]
    assert job.asked < 10


@pytest.mark.parametrize("busy", [(0.1, 1.0), (0.55, 1.0), (0.05, 0.05), (None, None)])
def test_a_rank_is_named_if_its_peers_loader_rests_or_the_samples_dont_tell(busy):
    assert Loaders().train(6, busy).found == [("straggler", (1,))]


def test_the_answer_stands_when_the_workers_have_ended_with_the_job():
    assert Loaders().train(20).train(2, workers=(None, None), leaving=True).found == [("input_bound", ())]


def test_samples_of_a_pause_are_taken_again():
    assert Loaders().train(3, (0.0, 0.0)).train(20).found == [("input_bound", ())]


def test_one_loader_that_slows_further_is_named():
    assert ("straggler", (1,)) in Loaders().train(30).train(10, (0.4, 1.0), late=1.9).found


def test_loaders_that_all_slow_down_are_a_slowdown():
    job = Loaders().train(30, late=0.001).train(14, late=0.6)
    assert job.found == [("slowdown", ())] and job.detectors.findings.all[0].phase is Phase.DATA


@pytest.mark.parametrize(
    ("pinned", "kind", "words"),
    [
        ((None, Pinned(4, (3,))), "straggler", "4 loader workers of rank 1 share 1 core"),
        ((Pinned(1, (3,)), Pinned(1, (3,))), "input_bound", "2 loader workers of ranks 0-1 share 1 core"),
        ((Pinned(1, (2,)), Pinned(1, (3,))), "input_bound", None),
    ],
)
def test_workers_that_share_a_core(pinned, kind, words):
    workers = [Usage(1.0, 2**20, 0.1, each) for each in pinned]
    (finding,) = Loaders().train(20, workers=workers).detectors.findings.all
    assert (finding.kind.value, finding.cause) == (kind, "cpu_starved" if words else None)
    assert not words or dict(finding.details)["cause"] == f"{words}: their CPU affinity allows only core 3"
