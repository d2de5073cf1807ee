from dataclasses import replace

from support.reports import job_of, rank

from rankwatch.base.process import ProcessId
from rankwatch.detectors.liveness.hang import DETECTOR
from rankwatch.hub.requests.abort import Abort
from rankwatch.schema.finding import Finding, Kind, Severity

HANG = Finding(id="hang-1", kind=Kind.HANG, severity=Severity.CRITICAL, nodes=("node-7",), summary="", advice="")


def lines(abort, job, seconds, hang=HANG, saved=True, heard=True):
    said = []
    for _ in range(seconds):
        job.advance(job.now + 1)
        job.ranks[0].seen_at += heard
        said.append(abort.consider(job, hang, evidence_is_saved=saved))
    return list(filter(None, said))


def test_it_aborts_once_and_spares_the_next_attempt():
    abort, job = Abort(30.0), job_of(rank(0, 1))
    assert lines(abort, job, 20) + lines(abort, job, 1, hang=None) + lines(abort, job, 30) == []
    (said,) = lines(abort, job, 60)
    assert "exclude node-7" in said
    (request,) = job.broker.requests_for("node-0")
    assert request.processes == (ProcessId(100, 0),)


def test_it_waits_a_while_for_the_evidence():
    abort, job = Abort(0.0), job_of(rank(0, 1))
    assert lines(abort, job, 10, saved=False) == []
    assert len(lines(abort, job, 1, saved=False)) == 1


def test_without_the_setting_it_never_does():
    assert lines(Abort(None), job_of(rank(0, 1)), 1000) == []


def test_not_on_old_news_nor_while_the_culprit_works():
    assert lines(Abort(30.0), job_of(rank(0, 1)), 100, heard=False) == []
    blamed = replace(HANG, ranks=(0,))
    assert lines(Abort(0.0), job_of(rank(0, 1, mark_age_seconds=500.0, working="moving")), 100, blamed) == []
    assert len(lines(Abort(0.0), job_of(rank(0, 1, mark_age_seconds=500.0)), 100, blamed)) == 1


def test_not_for_a_finding_that_a_broken_detector_can_no_longer_resolve():
    job = job_of(rank(0, 1))
    job.attempt.broken_detectors.add(DETECTOR.name)
    assert lines(Abort(30.0), job, 100) == []
    assert job.broker.requests_for("node-0") == ()
