"""A fault that comes and goes is one finding."""

import random

import pytest
from support.fleet import Fleet
from support.reports import job_of, node, rank, record

from rankwatch.detectors import recurrence
from rankwatch.detectors.consistency import lr_mismatch
from rankwatch.detectors.detector import Detector
from rankwatch.detectors.runner import DetectorRunner
from rankwatch.schema.finding import Finding, Kind, Severity


def play(script, kind=Kind.STRAGGLER, severity=Severity.WARNING):
    """`script` has the culprit, or None, of each second. Returns the findings, and how many were open each second."""
    job, now, opened = job_of(rank(0, 2), rank(1, 2)), [], []
    runner = DetectorRunner(detectors=[Detector(kinds={kind}, detect=lambda *_: now)])
    for culprit in script:
        now[:] = [Finding(kind=kind, severity=severity, ranks=(culprit,), summary="", advice="")] * (
            culprit is not None
        )
        job.now += 1
        runner.judge(job, job.now)
        opened.append(len(runner.findings.open))
    return runner.findings.all, opened


@pytest.mark.parametrize("seed", range(30))
def test_a_fault_that_has_returned_once_stays_open_until_it_is_gone_for_good(seed):
    draw = random.Random(seed)
    usual, episodes = draw.randint(2, 80), draw.randint(2, 8)
    gaps = [draw.randint(usual, 2 * usual) for _ in range(episodes - 1)]
    script = [1]
    for gap in gaps:
        script += [None] * gap + [1] * draw.randint(1, 20)
    (finding,), opened = play(script + [None] * (3 * max(gaps) + 1))
    assert all(opened[1 + gaps[0] : len(script)]) and not opened[-1]
    assert (finding.id, finding.opened_at, finding.evidence["episodes"]) == ("straggler-1", 1001, episodes)
    assert finding.details == (("pattern", f"it comes and goes, {episodes} times so far"),)


@pytest.mark.parametrize(
    ("script", "options"),
    [
        ([1, None, 0], {}),
        ([1, *[None] * int(recurrence.RETURN_SECONDS + 2), 1], {}),
        ([1, None, 1], {"kind": Kind.HANG}),
        ([1, None, 1], {"severity": Severity.INFO}),
    ],
    ids=["another rank", "much later", "a hang", "a note"],
)
def test_faults_that_are_two_findings(script, options):
    assert [finding.state.value for finding in play(script, **options)[0]] == ["resolved", "open"]


def test_the_console_says_once_that_a_straggler_is_back():
    fleet = Fleet(4).train(30)
    for _ in range(4):
        fleet.train(12, who=1, data=0.3).train(20)
    assert [(finding.id, finding.state.value) for finding in fleet.hub.findings.all] == [("straggler-1", "open")]
    words = [text.split()[1] for text in fleet.hub.lines.waiting().values()]
    assert [word for word in words if word.isupper()] == ["STRAGGLER:", "RESOLVED:", "STRAGGLER:"]


def rate_findings(rate_of, ranks=3, seconds=40):
    """Twenty steps a second, and a report each second. Returns the findings of each second."""
    job, runner, seen = job_of(), DetectorRunner(detectors=[lr_mismatch.DETECTOR]), []
    for second in range(seconds):
        steps = range(20 * second + 1, 20 * second + 21)
        records = [[record(step, (rate_of(own, step),), forward=0.05) for step in steps] for own in range(ranks)]
        job.apply(node(*(rank(own, ranks, records[own]) for own in range(ranks))), 1001.0 + second)
        job.advance(1001.0 + second)
        runner.judge(job, second)
        seen.append([(finding.id, finding.state.value, finding.ranks) for finding in runner.findings.all])
    return seen


@pytest.mark.parametrize("seed", range(10))
def test_a_schedule_that_lags_on_one_rank_is_one_open_finding_however_briefly_the_rates_part(seed):
    draw = random.Random(seed)
    period, lag, culprit = draw.randint(15, 120), draw.randint(1, 8), draw.randrange(3)
    seen = rate_findings(lambda own, step: 0.9 ** (max(step - lag * (own == culprit), 0) // period))
    assert all(found == [("lr_mismatch-1", "open", (culprit,))] for found in seen[3 * period // 20 + 1 :])


def test_rates_that_part_on_one_rank_after_another_are_one_finding():
    seen = rate_findings(lambda own, step: 0.5 if step % 100 < 5 and own == step // 100 % 2 else 1.0, ranks=5)
    assert seen[-1] == [("lr_mismatch-1", "open", (0, 1))]


def test_rates_that_differ_in_two_steps_of_a_run_are_no_finding():
    assert rate_findings(lambda own, step: 0.5 if own == 1 and step in (50, 90) else 1.0, seconds=8)[-1] == []
