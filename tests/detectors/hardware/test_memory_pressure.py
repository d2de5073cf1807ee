from support.hardware import GIB, MIB, Scripted, card

from rankwatch.schema.finding import Kind, Severity, State
from rankwatch.schema.rank import AllocatorMemory

USABLE = (81559 - 479) * MIB


def test_a_host_that_swings_about_the_line_is_one_finding_with_no_culprit():
    job = Scripted().run(10, workers=lambda rank, _t: rank * 56 * GIB)
    assert not job.opened
    job.run(60, workers=lambda rank, t: rank * (58 if t % 10 == 0 else 50) * GIB)
    finding = job.only()
    assert (finding.kind, finding.severity, finding.cause) == (Kind.MEMORY_PRESSURE, Severity.CRITICAL, "host")
    assert (finding.ranks, finding.nodes, finding.summary) == ((), ("node-0",), "node-0 has 2 GiB of 64 GiB left")
    assert ("most", "60 GiB by rank 1 and its workers") in finding.details
    assert job.run(21).only().state is State.RESOLVED


def test_a_few_percent_of_a_large_node_are_plenty():
    assert not Scripted(limit=2048 * GIB).run(5, trainer=lambda _rank, _t: 1000 * GIB).opened


def test_shm_and_the_host_are_two_findings():
    job = Scripted().run(3, shm_available_bytes=20 * MIB, shm_limit_bytes=64 * MIB)
    assert not job.opened
    job.run(3, shm_available_bytes=MIB, shm_limit_bytes=64 * MIB)
    job.run(3, trainer=lambda _rank, _t: 29 * GIB, shm_available_bytes=MIB, shm_limit_bytes=64 * MIB)
    assert [(finding.id, finding.cause) for finding in job.detectors.findings.open] == [
        ("memory_pressure-1", "shm"),
        ("memory_pressure-2", "host"),
    ]


def full_gpu(seconds, peak, retries=lambda _t: 0):
    """The allocator's cache has taken all of rank 1's GPU, as it often does."""

    def ranks(rank, t):
        return {"allocator": AllocatorMemory(10 * GIB, USABLE - GIB, peak(t), retries(t))} if rank else {}

    return Scripted().run(seconds, cards=lambda _t: [card(0), card(1, memory_used_bytes=USABLE)], ranks=ranks)


def test_a_full_cache_and_an_early_peak_are_innocent():
    assert not full_gpu(30, lambda t: 40 * GIB + t * MIB // 10).opened
    assert not full_gpu(30, lambda t: min(t, 3) * (USABLE - GIB) // 3, retries=lambda t: min(t, 4)).opened


def test_a_new_peak_at_the_top_of_the_gpu():
    finding = full_gpu(30, lambda t: 40 * GIB if t < 20 else USABLE - 2 * GIB).only()
    assert (finding.cause, finding.ranks, finding.evidence["available_bytes"]) == ("gpu", (1,), GIB)


def test_with_no_allocator_the_cards_own_figure_counts():
    job = Scripted().run(
        5, cards=lambda _t: [card(0, memory_used_bytes=USABLE), card(1), card(2, memory_used_bytes=USABLE)]
    )
    assert (job.only().cause, job.only().ranks) == ("gpu", (0,))


def test_retries_that_go_on_are_fragmentation_and_one_burst_is_not():
    finding = full_gpu(30, lambda _t: 60 * GIB, retries=lambda t: t // 5).only()
    assert (finding.cause, finding.ranks) == ("fragmentation", (1,))
    assert not full_gpu(30, lambda _t: 60 * GIB, retries=lambda t: 50 * (t > 20)).opened
    assert full_gpu(180, lambda _t: 60 * GIB, retries=lambda t: min(t, 20)).only().state is State.RESOLVED
