import pytest
from support.hardware import GIB, Scripted, card

from rankwatch.schema.finding import Kind, State
from rankwatch.schema.rank import Setup

IDLE = {"utilization_ratio": 0.0, "memory_used_bytes": 0}


def placed(gpus, cards, info=lambda _rank: {}, job=None):
    job = job or Scripted(ranks=len(gpus))
    return job.run(3, cards=lambda _t: cards, ranks=lambda rank, _t: {"gpu": gpus[rank], "info": info(rank)})


def test_ranks_on_one_gpu_while_others_idle():
    job = placed([0, 0, 2], [card(0), card(1, **IDLE), card(2)])
    finding = job.only()
    assert (finding.kind, finding.cause, finding.ranks) == (Kind.GPU_SHARED, "same_gpu", (0, 1))
    assert finding.summary == "ranks 0-1 share GPU 0 of node-0, while 1 GPU there is idle"
    cards = [card(0), card(1), card(2)]
    assert placed([0, 0, 2], cards, job=job).only().state is State.OPEN
    assert placed([0, 1, 2], cards, job=job).only().state is State.RESOLVED


@pytest.mark.parametrize(
    ("cards", "info"),
    [
        ([card(0)], lambda _rank: {}),
        ([card(0), card(1), card(2, utilization_ratio=0.0, memory_used_bytes=70 * GIB)], lambda _rank: {}),
        ([card(0, mig=True), card(1, **IDLE)], lambda rank: {"gpu_uuid": f"instance-{rank}"}),
        ([card(0), card(1, **IDLE)], lambda _rank: {"setup": Setup(visible_gpus=1)}),
    ],
    ids=["one GPU", "the others are taken", "MIG", "the others are hidden"],
)
def test_innocent_sharing(cards, info):
    assert not placed([0, 0], cards, info).opened


def contexts(*by_rank):
    return lambda rank: {"setup": Setup(other_contexts=tuple(map(str, by_rank[rank])))}


def test_stray_contexts_as_the_ranks_or_nvml_tell_them():
    by_ranks = placed([0, 1, 2], [card(0), card(1), card(2)], contexts([], [0], [0]))
    by_nvml = placed([0, 1, 2], [card(0, pids=(100, 101, 102)), card(1, pids=(101,)), card(2, pids=(102,))])
    for finding in (by_ranks.only(), by_nvml.only()):
        assert (finding.cause, finding.ranks) == ("stray_context", (1, 2))
        assert (
            finding.summary == "ranks 1-2 each hold a CUDA context on GPU 0 of node-0, which takes memory from rank 0"
        )


def test_innocent_contexts():
    cards = [card(index) for index in range(4)]
    assert not placed([0, 2], cards, contexts([1], [3])).opened  # Each rank's model spans two GPUs.
    assert not placed([0, 1], cards, contexts([1], [0])).opened  # Each maps its peer's memory.
    assert not placed([0, 1], [card(0, pids=(7000, 101)), card(1, pids=(7001,))]).opened  # The host's pids.


def test_a_large_job_looks_less_often_and_keeps_the_finding_meanwhile(monkeypatch):
    monkeypatch.setattr("rankwatch.state.job.FULL_SCAN_RANKS_PER_SECOND", 0.25)
    cards = [card(0), card(1, **IDLE)]
    job = placed([0, 0], cards)
    for _ in range(3):
        placed([0, 1], cards, job=job)
    assert 4 < job.only().resolved_at <= 3 + 8  # Mended at 4, and looked at every 8 seconds.
