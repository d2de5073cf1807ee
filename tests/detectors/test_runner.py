import pytest
from support.fleet import Fleet
from support.reports import job_of, node, rank

from rankwatch.detectors.detector import UNDECIDED, Detector
from rankwatch.detectors.runner import DetectorRunner, all_detectors
from rankwatch.detectors.store import MAX_FINDINGS, FindingStore
from rankwatch.schema.finding import Finding, Kind, Place, Severity, State


class Scripted(DetectorRunner):
    """Has one detector, which returns `verdicts`, or raises it."""

    def __init__(self, findings=(), **options):
        self.verdicts, self.calls = [], 0
        super().__init__(
            FindingStore(findings), [Detector(kinds={Kind.HANG, Kind.SLOWDOWN}, detect=self.detect, **options)]
        )

    def detect(self, _job, _open):
        self.calls += 1
        if isinstance(self.verdicts, Exception):
            raise self.verdicts
        return self.verdicts


def judge(own, job, *culprits):
    verdicts = [Finding(kind=Kind.HANG, severity=Severity.CRITICAL, ranks=r, summary="", advice="") for r in culprits]
    own.verdicts = verdicts
    own.judge(job, 5.0)
    return [(finding.id, finding.ranks, finding.state) for finding in own.findings.all]


def test_a_finding_keeps_its_id_and_places_as_it_gains_detail():
    own, job = Scripted(), job_of(rank(0, 3), rank(1, 3), rank(2, 3))
    judge(own, job, (1,))
    job.apply(node(rank(1, 3, gpu=4), rank(2, 3, gpu=5)), job.now)
    assert judge(own, job, (1, 2)) == [("hang-1", (1, 2), State.OPEN)]
    assert own.findings.all[0].places == (Place(1, "node-0", None), Place(2, "node-0", 5))
    resumed = Scripted(own.findings.all)
    assert judge(resumed, job, (0,)) == [("hang-1", (1, 2), State.RESOLVED), ("hang-2", (0,), State.OPEN)]


def test_ignored_kinds_are_left_out():
    assert judge(Scripted(), job_of(rank(0, 1), ignore=(Kind.HANG,)), (0,)) == []


def test_findings_are_bounded():
    own, job = Scripted(), job_of(rank(0, 2), rank(1, 2))
    for number in range(MAX_FINDINGS + 20):
        kept = judge(own, job, (number % 2,))
    assert (len(kept), kept[-1][0]) == (MAX_FINDINGS, f"hang-{MAX_FINDINGS + 20}")


def judge_rankless(own, *verdicts, kind=Kind.SLOWDOWN):
    made = [Finding(kind=kind, severity=Severity.WARNING, nodes=n, cause=c, summary="", advice="") for n, c in verdicts]
    own.verdicts = made
    own.judge(job_of(rank(0, 1)), 5.0)
    return {int(finding.id.rpartition("-")[2]): (finding.nodes, finding.cause) for finding in own.findings.open}


def test_findings_with_no_ranks_are_told_apart_by_their_nodes_and_cause():
    own, a, b, c = Scripted(), (("a",), None), (("b",), "x"), (("b",), "y")
    assert judge_rankless(own, a, b, c) == {1: a, 2: b, 3: c}
    assert judge_rankless(own, c, b, a) == {1: a, 2: b, 3: c}
    grown, other = (("b", "d"), "x"), (("b",), "z")
    assert judge_rankless(own, (("c",), None), other, grown) == {2: grown, 4: (("c",), None), 5: other}


def test_a_finding_about_the_whole_job_keeps_its_id_as_its_cause_changes():
    own, x, y = Scripted(), ((), "x"), ((), "y")
    judge_rankless(own, x)
    assert judge_rankless(own, y) == {1: y}
    assert judge_rankless(own, x, y) == {1: y, 2: x}


def states(own, job, verdicts, seconds=0.0):
    own.verdicts = verdicts
    job.advance(job.now + seconds)
    own.judge(job, job.now)
    return [finding.state.value for finding in own.findings.all]


def test_every_kind_has_one_detector():
    assert sorted(kind for detector in all_detectors() for kind in detector.kinds) == sorted(Kind)


def test_too_little_data_keeps_a_finding_open_and_nothing_found_resolves_it():
    own, job = Scripted(), job_of(rank(0, 1))
    judge(own, job, (0,))
    assert states(own, job, UNDECIDED) == ["open"]
    assert states(own, job, []) == ["resolved"]


def test_a_finding_clears_only_after_it_has_not_held_for_long_enough():
    own, job = Scripted(clear_after_seconds=10), job_of(rank(0, 1))
    judge(own, job, (0,))
    assert states(own, job, [], seconds=9) == ["open"]
    assert judge(own, job, (0,)) == [("hang-1", (0,), State.OPEN)]
    assert [states(own, job, [], seconds) for seconds in (9, 1)] == [["open"], ["resolved"]]


def test_a_detector_whose_kinds_are_all_ignored_never_runs():
    own = Scripted()
    judge(own, job_of(rank(0, 1), ignore=(Kind.HANG, Kind.SLOWDOWN)), (0,))
    assert own.calls == 0


@pytest.mark.breaks_a_part
def test_a_detector_that_raises_is_off_until_the_next_attempt_and_its_findings_stay():
    own, job = Scripted(), job_of(rank(0, 1))
    judge(own, job, (0,))
    assert states(own, job, KeyError(3)) == states(own, job, []) == ["open"]
    assert (own.calls, job.attempt.broken_detectors) == (2, {"hang"})
    job.apply(node(rank(0, 1, pid=7)), job.now)
    assert states(own, job, []) == ["resolved"]


@pytest.mark.breaks_a_part
def test_a_detector_may_give_only_its_own_kinds():
    own, job = Scripted(), job_of(rank(0, 1))
    assert states(own, job, [Finding(kind=Kind.STALL, severity=Severity.INFO, summary="", advice="")]) == []
    assert job.attempt.broken_detectors == {"hang"}


@pytest.mark.breaks_a_part
def test_a_hub_says_once_that_a_detector_failed_and_goes_on_judging(monkeypatch, caplog):
    monkeypatch.setattr("rankwatch.detectors.hardware.gpu_fault.used_cards", lambda *_: 1 / 0)
    hub = Fleet(4).train(30).train(12, who=1, data=0.3).hub
    assert [(finding.kind.value, finding.ranks) for finding in hub.findings.open] == [
        ("not_measuring", ()),
        ("straggler", (1,)),
    ]
    assert hub.findings.open[0].summary == "these detectors are off: gpu_fault"
    (said,) = (text for text in hub.lines.waiting().values() if "failed" in text)
    assert "the gpu_fault detector failed (ZeroDivisionError: division by zero) and is off" in said
    assert [record.exc_info[0] for record in caplog.records if record.exc_info] == [ZeroDivisionError]
