import pytest
from support.reports import job_of, node, rank, record

from rankwatch.detectors.runner import DetectorRunner
from rankwatch.schema.ending import Ending
from rankwatch.schema.rank import RankState
from rankwatch.schema.report import NodeMemory


def two_nodes():
    job = job_of(rank(0, 2, [record(1)]))
    job.apply(node(rank(1, 2, [record(1)]), name="node-1"), job.now)
    return job, DetectorRunner()


def run(job, detectors, seconds, *names):
    for _ in range(2 * seconds):
        for name in names:
            job.apply(node(rank(int(name[-1]), 2, [record(1)]), name=name), job.now)
        job.advance(job.now + 0.5)
        detectors.judge(job, job.now)
    return [(finding.id, finding.nodes, finding.ranks, finding.state.value) for finding in detectors.findings.all]


def test_opens_after_15_seconds_and_resolves():
    job, detectors = two_nodes()
    assert run(job, detectors, 14, "node-0") == []
    assert run(job, detectors, 2, "node-0") == [("node_lost-1", ("node-1",), (1,), "open")]
    assert run(job, detectors, 1, "node-0", "node-1") == [("node_lost-1", ("node-1",), (1,), "resolved")]


def test_a_hub_that_was_held_up_blames_no_node():
    job, detectors = two_nodes()
    job.advance(job.now + 600)
    assert detectors.judge(job, job.now) == []


def test_a_node_that_has_finished_may_be_silent():
    job, detectors = two_nodes()
    job.apply(node(rank(1, 2, [record(1)], state=RankState.FINISHED, alive=False), name="node-1"), job.now)
    assert run(job, detectors, 30, "node-0") == []


def test_ranks_that_nccl_aborts_are_the_dead_nodes_victims():
    job, detectors = two_nodes()
    run(job, detectors, 3, "node-0")
    job.apply(node(rank(0, 2, state=RankState.FAILED, alive=False, ending=Ending(signal=6))), job.now)
    job.advance(job.now, final=True)
    assert [(change.after.kind.value, change.after.nodes) for change in detectors.judge(job, 0.0)] == [
        ("node_lost", ("node-1",))
    ]


@pytest.mark.parametrize(
    ("left_gib", "kills_all", "cause", "asks"),
    [(1, True, "oom", True), (40, True, None, True), (1, False, None, False)],
)
def test_a_container_that_the_oom_killer_ends_whole(left_gib, kills_all, cause, asks):
    job, detectors = two_nodes()
    memory = NodeMemory(left_gib * 2**30, 64 * 2**30, kills_all=kills_all)
    job.apply(node(rank(1, 2, [record(1)]), name="node-1", memory=memory), job.now)
    for _ in range(32):
        job.apply(node(rank(0, 2, [record(1)], step_age_seconds=20)), job.now)
        job.advance(job.now + 0.5)
        detectors.judge(job, job.now)
    [lost] = [finding for finding in detectors.findings.open if finding.kind.value == "node_lost"]
    assert (lost.cause, "OOMKilled" in lost.advice) == (cause, asks)
