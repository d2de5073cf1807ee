from dataclasses import replace

import pytest
from msgspec import structs
from support.reports import job_of, rank, record

from rankwatch.agent.requests.sample_stacks import summarise
from rankwatch.detectors.speed.sampling import Sampling
from rankwatch.detectors.speed.source_line import keep_line, line_search_evidence
from rankwatch.probe import guard
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.schema.phases import Phase

MAIN = "thread (7): MainThread;<module> (/src/train.py:10)"
THREAD = "thread (9): {};_bootstrap (/lib/python3.11/threading.py:1)"
SAVING = f"{THREAD.format('saver')};save (/src/train.py:4);dumps (/lib/python3.11/json/encoder.py:2)"
NOT_THE_SCRIPTS = f"{MAIN} 30\nthread (8);hook (/src/train.py:3) 80\n{THREAD.format('x')};run ({guard.__file__}:1) 80\n"
STRAGGLER = Finding(
    id="straggler-1",
    kind=Kind.STRAGGLER,
    severity=Severity.WARNING,
    ranks=(1,),
    phase=Phase.FORWARD,
    summary="",
    advice="",
    evidence=line_search_evidence(1, 0, 0.04),
)


def search(held, peer_held=""):
    """The finding for a rank that is 40 ms late in a step of 100, after one round of 200 samples."""
    job, sampling = job_of(*(rank(n, 2, [record(step) for step in range(1, 9)]) for n in (0, 1))), Sampling()
    sampling.explain(job, STRAGGLER)
    for request in job.broker.requests_for("node-0"):
        samples = summarise(f"{MAIN} 200\n{SAVING} 200\n", "", held if request.rank else peer_held)
        job.broker.take("node-0", [structs.replace(samples, id=request.id)], job.now)
    sampling.take(job)
    return sampling.explain(job, replace(STRAGGLER, phase=Phase.BACKWARD if "saver" in held else Phase.FORWARD))


def test_the_thread_and_its_line_are_named_whichever_phase_suffers_most():
    finding = search(f"{SAVING} 90\n{NOT_THE_SCRIPTS}")
    for each in (finding, keep_line(finding, replace(STRAGGLER, phase=Phase.DATA, cause="cpu_starved"))):
        assert (each.cause, str(each.where)) == ("gil", "save, train.py:4")
        assert dict(each.details)["cause"] == "the thread saver holds the GIL for 45% of the time"


@pytest.mark.parametrize(
    ("held", "peer_held"),
    [(NOT_THE_SCRIPTS, ""), (f"{SAVING} 25", ""), (f"{SAVING} 90", f"{SAVING.replace('saver', 'Thread-7')} 85")],
    ids=["busy without the GIL", "too little to explain it", "the peer's does too"],
)
def test_an_innocent_thread_is_not_named(held, peer_held):
    assert search(held, peer_held).cause is None


def test_a_thread_with_no_line_of_the_users_gets_its_innermost():
    finding = search(f"{THREAD.format('saver')};dump (/env/site-packages/torch/serialization.py:8) 90")
    assert str(finding.where) == "dump, serialization.py:8"
