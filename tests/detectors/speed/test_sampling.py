from collections import Counter

import msgspec
import numpy as np
import pytest
from support.reports import job_of, node, rank, record

from rankwatch.base.frames import Frame
from rankwatch.detectors.runner import DetectorRunner
from rankwatch.detectors.speed.sampling import MAX_ROUNDS, Sampling
from rankwatch.detectors.speed.source_line import line_search_evidence
from rankwatch.detectors.store import FindingStore
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.schema.phases import Phase
from rankwatch.schema.report import StepRecord, Usage
from rankwatch.schema.requests import (
    Line,
    StackSamples,
)
from rankwatch.schema.settings import Settings
from rankwatch.schema.slot import Column
from rankwatch.state.job import Job


def line(number, phase=Phase.OTHER, **flags):
    return Line(Frame("train.py", number, "train"), phase, **flags)


def look(suspect, peer, phase=Phase.FORWARD, gpu=None, samples=200):
    """The finding once sampling has ended, and the rounds that it took."""
    records = [record(step) for step in range(1, 9)]
    job = job_of(*(rank(number, 2, records, info={"gpu_uuid": gpu}) for number in (0, 1)))
    fields = {"kind": Kind.STRAGGLER, "severity": Severity.WARNING, "summary": "", "advice": ""}
    finding = Finding(id="a-1", ranks=(1,), phase=phase, evidence=line_search_evidence(1, 0, 0.02), **fields)
    sampling = Sampling()
    for rounds in range(MAX_ROUNDS + 1):
        explained = sampling.explain(job, finding)
        if not sampling.is_awaited(finding):
            return explained, rounds
        answers = [
            StackSamples(id=each.id, samples=samples, shares=tuple((suspect if each.rank else peer).items()))
            for each in job.broker.requests_for("node-0")
        ]
        job.broker.take("node-0", answers, job.now)
        sampling.take(job)
    raise AssertionError("sampling never ended")


def test_it_is_the_line_that_differs_and_not_the_busiest():
    finding, rounds = look({line(1): 0.6, line(2): 0.2, line(3, Phase.DATA): 0.2}, {line(1): 0.6})
    assert (finding.where.line, rounds) == (2, 1)


def test_a_small_difference_takes_more_samples():
    finding, rounds = look({line(1): 0.4, line(2): 0.5}, {line(1): 0.4, line(2): 0.35})
    assert finding.where.line == 2 and rounds > 1


@pytest.mark.parametrize("phase", [Phase.DATA, Phase.BACKWARD])
def test_a_workers_or_autograds_line_comes_before_the_line_that_waits_for_it(phase):
    assert look({line(1, phase): 0.3, line(9, phase, inner=True): 0.25}, {}, phase)[0].where.line == 9


def test_a_read_back_is_not_blamed_for_the_devices_time():
    finding, _ = look({line(1, source="total += loss.item()"): 0.5}, {}, gpu="uuid")
    assert finding.where is None and "on the device" in dict(finding.details)["line"]
    assert look({line(1, source="total += loss.item()"): 0.5}, {})[0].where.line == 1


def test_no_difference_and_no_py_spy_give_no_line():
    same = {line(1): 0.3, line(2): 0.3}
    assert look(same, same)[0].where is None
    finding, rounds = look({}, {}, samples=0)
    assert (finding.where, rounds) == (None, 1)


@pytest.mark.parametrize(
    ("kind", "is_sampled"),
    [(Kind.REPEATED_EPOCH, True), (Kind.NOT_MEASURING, True), (Kind.STRAGGLER, False), (Kind.STALL, False)],
)
def test_only_a_finding_about_speed_keeps_the_past_from_being_sampled(kind, is_sampled):
    job = job_of(*(rank(number, 2, [record(step) for step in range(1, 60)]) for number in (0, 1)))
    Sampling().tidy(job, [Finding(id="a-1", kind=kind, severity=Severity.INFO, summary="", advice="")])
    assert bool(job.broker.requests_for("node-0")) is is_sampled


@pytest.mark.parametrize(("later_seconds", "minutes"), [(0.1, [0, 60]), (0.11, [0, 10, 70])])
def test_the_past_is_sampled_again_sooner_if_the_step_time_has_moved(later_seconds, minutes):
    job, sampling, sampled = job_of(rank(0, 1, [record(step) for step in range(1, 60)])), Sampling(), []
    for minute in range(75):
        sampling.tidy(job, [])
        for request in job.broker.requests_for("node-0"):
            sampled.append(minute)
            job.broker.take("node-0", [StackSamples(id=request.id, samples=200)], job.now)
        sampling.take(job)
        later = [record(step, forward=later_seconds) for step in range(60, 700)] if minute == 0 else ()
        job.apply(node(rank(0, 1, later)), job.now + 60)
        job.advance(job.now)
    assert sampled == minutes


def test_a_finding_does_not_wait_for_a_sample_of_the_past():
    job = job_of(*(rank(number, 2, [record(step) for step in range(1, 40)]) for number in (0, 1)))
    sampling = Sampling()
    sampling.tidy(job, [])
    (of_the_past,) = job.broker.requests_for("node-0")
    fields = {"kind": Kind.STRAGGLER, "severity": Severity.WARNING, "summary": "", "advice": ""}
    sampling.explain(
        job, Finding(id="a-1", ranks=(1,), phase=Phase.DATA, evidence=line_search_evidence(1, 0, 0.02), **fields)
    )
    requests = job.broker.requests_for("node-0")
    assert [request.rank for request in requests] == [1, 0] and of_the_past not in requests


class SlowRank:
    """A job whose rank 1 is slow at line 7, judged after each step of a second."""

    def __init__(self):
        self.job, self.detectors, self.step = Job(Settings()), DetectorRunner(), 0
        self.totals = np.zeros((2, Column.SIZE))

    def train(self, steps, late=0.4, phase="data", starved=0.0, fetching=0.0, network=0.0, answers=False):
        for _ in range(steps):
            self.step += 1
            ranks, samples = [], []
            for number, slowed in enumerate(("wait", phase)):
                seconds = Counter(forward=0.6, data=fetching, wait=network) + Counter({slowed: late})
                self.totals[number] += record(1, **seconds).totals
                records = [StepRecord(tuple(self.totals[number]), (0.1,))]
                shares = ((line(7, Phase.DATA, source="read()"), 0.4),) * bool(number or fetching)
                asked = [each for each in self.job.broker.requests_for("node-0") if answers and each.rank == number]
                samples += [StackSamples(id=each.id, samples=200, shares=shares) for each in asked]
                usage = Usage(100.0, 2**30, starved * number)
                ranks.append(rank(number, 2, records, trainer=usage))
            self.job.apply(node(*ranks, answers=tuple(samples)), self.step)
            self.job.advance(self.step)
            self.detectors.judge(self.job, self.step)
        (finding,) = self.detectors.findings.open
        return finding


def line_of(finding):
    return finding.where and finding.where.line, [text for label, text in finding.details if label in ("line", "")]


FOUND = (7, ["train.py:7, in train", "read()"])


def test_a_line_stays_when_the_cause_turns_to_cpu_starved_and_back():
    job = SlowRank()
    assert line_of(job.train(12, answers=True)) == FOUND
    starved = job.train(3, starved=0.6)
    assert (starved.cause, line_of(starved)) == ("cpu_starved", FOUND)
    fed = job.train(3)
    assert (fed.cause, line_of(fed)) == (None, FOUND)


def test_a_line_stays_when_the_warning_turns_to_info():
    job = SlowRank()
    job.train(12, network=0.5, answers=True)
    mild = job.train(40, late=0.025, network=0.5)
    assert (mild.severity, line_of(mild)) == (Severity.INFO, FOUND)


@pytest.mark.parametrize("fault", [{}, {"starved": 0.6}, {"late": 0.0, "fetching": 0.4}])
def test_a_line_stays_when_the_hub_is_restarted(fault):
    job = SlowRank()
    assert line_of(job.train(24, answers=True, **fault | {"starved": 0.0})) == FOUND
    job.detectors = DetectorRunner(
        FindingStore(msgspec.json.decode(msgspec.json.encode(job.detectors.findings.all), type=list[Finding]))
    )
    assert line_of(job.train(1, **fault)) == FOUND
    assert job.job.broker.is_idle


def test_a_line_goes_when_another_phase_is_the_slow_one():
    job = SlowRank()
    job.train(12, answers=True)
    moved = job.train(40, phase="optimizer", starved=0.6)
    assert (moved.phase, line_of(moved)) == (Phase.OPTIMIZER, (None, []))


def test_samples_are_asked_for_again_when_their_agent_was_out_of_reach():
    job = SlowRank()
    assert line_of(job.train(60)) == (None, [])
    assert line_of(job.train(3, answers=True)) == FOUND
