from support.reports import job_of, node, rank

from rankwatch.detectors import book
from rankwatch.schema.finding import Finding, Kind, Place, Severity, State


def judge(monkeypatch, own, job, *culprits):
    verdicts = [Finding(kind=Kind.HANG, severity=Severity.CRITICAL, ranks=r, summary="", advice="") for r in culprits]
    monkeypatch.setattr(book, "DETECTORS", [lambda _job, _open: verdicts])
    own.judge(job, 5.0)
    return [(finding.id, finding.ranks, finding.state) for finding in own.findings]


def test_a_finding_keeps_its_id_and_places_as_it_gains_detail(monkeypatch):
    own, job = book.Book(), job_of(rank(0, 3), rank(1, 3), rank(2, 3))
    judge(monkeypatch, own, job, (1,))
    job.apply(node(rank(1, 3, gpu=4), rank(2, 3, gpu=5)), job.now)
    assert judge(monkeypatch, own, job, (1, 2)) == [("hang-1", (1, 2), State.OPEN)]
    assert own.findings[0].places == (Place(1, "node-0", None), Place(2, "node-0", 5))
    resumed = book.Book(own.findings)
    assert judge(monkeypatch, resumed, job, (0,)) == [("hang-1", (1, 2), State.RESOLVED), ("hang-2", (0,), State.OPEN)]


def test_ignored_kinds_are_left_out(monkeypatch):
    assert judge(monkeypatch, book.Book(), job_of(rank(0, 1), ignore=(Kind.HANG,)), (0,)) == []


def test_findings_are_bounded(monkeypatch):
    own, job = book.Book(), job_of(rank(0, 2), rank(1, 2))
    for number in range(book.MAX_FINDINGS + 20):
        kept = judge(monkeypatch, own, job, (number % 2,))
    assert (len(kept), kept[-1][0]) == (book.MAX_FINDINGS, f"hang-{book.MAX_FINDINGS + 20}")


def judge_rankless(monkeypatch, own, *verdicts, kind=Kind.SLOWDOWN):
    made = [Finding(kind=kind, severity=Severity.WARNING, nodes=n, cause=c, summary="", advice="") for n, c in verdicts]
    monkeypatch.setattr(book, "DETECTORS", [lambda _job, _open: made])
    own.judge(job_of(rank(0, 1)), 5.0)
    return {int(finding.id.rpartition("-")[2]): (finding.nodes, finding.cause) for finding in own.open}


def test_findings_with_no_ranks_are_told_apart_by_their_nodes_and_cause(monkeypatch):
    own, a, b, c = book.Book(), (("a",), None), (("b",), "x"), (("b",), "y")
    assert judge_rankless(monkeypatch, own, a, b, c) == {1: a, 2: b, 3: c}
    assert judge_rankless(monkeypatch, own, c, b, a) == {1: a, 2: b, 3: c}
    grown, other = (("b", "d"), "x"), (("b",), "z")
    assert judge_rankless(monkeypatch, own, (("c",), None), other, grown) == {2: grown, 4: (("c",), None), 5: other}


def test_a_finding_about_the_whole_job_keeps_its_id_as_its_cause_changes(monkeypatch):
    own, x, y = book.Book(), ((), "x"), ((), "y")
    judge_rankless(monkeypatch, own, x)
    assert judge_rankless(monkeypatch, own, y) == {1: y}
    assert judge_rankless(monkeypatch, own, x, y) == {1: y, 2: x}
