import pytest
from support.reports import job_of, rank, record

from rankwatch.detectors.sampling import MAX_ROUNDS, Sampling, lead
from rankwatch.schema.finding import Finding, Frame, Kind, Severity
from rankwatch.schema.phases import Phase
from rankwatch.schema.report import Line, Profile


def line(number, phase=Phase.OTHER, **flags):
    return Line(Frame("train.py", number, "train"), phase, **flags)


def look(suspect, peer, phase=Phase.FORWARD, gpu=None, samples=200):
    """The finding once sampling has ended, and the rounds that it took."""
    records = [record(step) for step in range(1, 9)]
    job = job_of(*(rank(number, 2, records, info={"gpu_uuid": gpu}) for number in (0, 1)))
    fields = {"kind": Kind.STRAGGLER, "severity": Severity.WARNING, "summary": "", "advice": ""}
    finding, sampling = Finding(id="a-1", ranks=(1,), phase=phase, evidence=lead(1, 0, 0.02), **fields), Sampling()
    for rounds in range(MAX_ROUNDS + 1):
        explained = sampling.explain(job, finding)
        if not sampling.is_awaited(finding):
            return explained, rounds
        for request in sampling.requests([0, 1]):
            job.profiles[request.rank] = Profile(
                request.id, samples, tuple((suspect if request.rank else peer).items())
            )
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


def test_a_finding_does_not_wait_for_a_sample_of_the_past():
    job = job_of(*(rank(number, 2, [record(step) for step in range(1, 40)]) for number in (0, 1)))
    sampling = Sampling()
    sampling.tidy(job, [])
    (of_the_past,) = sampling.requests([0, 1])
    fields = {"kind": Kind.STRAGGLER, "severity": Severity.WARNING, "summary": "", "advice": ""}
    sampling.explain(job, Finding(id="a-1", ranks=(1,), phase=Phase.DATA, evidence=lead(1, 0, 0.02), **fields))
    requests = sampling.requests([0, 1])
    assert [request.rank for request in requests] == [0, 1] and of_the_past not in requests
