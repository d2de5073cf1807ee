import math
import random

import pytest
from support.hardware import GIB, MIB, Scripted, card

from rankwatch.schema.finding import Kind, Severity, State
from rankwatch.schema.rank import AllocatorMemory, RankState, Setup

FREE = 60 * GIB  # Of a scripted job with two ranks.


def on_rank_1(size):
    return lambda rank, t: size(t) if rank == 1 else 0


@pytest.mark.parametrize("seed", range(8))
def test_a_leak_is_named_before_half_its_time_with_a_forecast_within_a_quarter(seed):
    chance = random.Random(seed)
    lasts = math.exp(chance.uniform(math.log(40), math.log(3000)))
    onset, holder = chance.choice([0, chance.randrange(100)]), chance.choice(["trainer", "workers"])
    chunk = chance.choice([1, FREE / lasts * min(lasts / 60, 4)])  # An allocator takes it in pieces.
    noise = chance.choice([0, 0.002, 0.01]) * FREE

    def size(rank, t):
        return chance.uniform(0, noise) + (max(t - onset, 0) * FREE / lasts // chunk * chunk if rank == 1 else 0)

    job = Scripted(step_seconds=chance.choice([0.05, 1, lasts / 40]))
    while not job.warned:
        assert job.run(1, **{holder: size}).now < onset + lasts / 2
    ((at, finding),) = job.warned.values()
    assert (finding.kind, finding.ranks, finding.cause) == (Kind.MEMORY_LEAK, (1,), holder)
    assert finding.evidence["seconds_left"] == pytest.approx(onset + lasts - at, rel=0.25)
    assert finding.evidence["bytes_per_second"] == pytest.approx(FREE / lasts, rel=0.25)
    assert finding.evidence["limit_bytes"] == 64 * GIB
    assert job.run(int(min(lasts / 3, 40)), **{holder: size}).only().state is State.OPEN


def test_ranks_that_leak_together_share_the_limit_and_a_bystander_is_not_named():
    job = Scripted(ranks=4, limit=68 * GIB).run(50, workers=lambda rank, t: (1 if rank == 2 else 20) * MIB * t)
    finding = job.only()
    assert finding.ranks == (0, 1, 3)
    assert finding.evidence["seconds_left"] == pytest.approx(FREE / (61 * MIB) - 50, rel=0.01)
    assert finding.summary == (
        "the memory in the loader workers of ranks 0-1, 3 grows by up to 20 MiB/s each, "
        "and node-0 will be full in 16 min"
    )


def test_each_holder_has_a_finding_of_its_own():
    job = Scripted().run(50, trainer=on_rank_1(lambda t: 20 * MIB * t), workers=on_rank_1(lambda t: 30 * MIB * t))
    job.run(40, trainer=on_rank_1(lambda t: 1000 * MIB), workers=on_rank_1(lambda t: 30 * MIB * t))
    assert [(f.cause, f.state) for f in job.detectors.findings.all] == [
        ("trainer", State.RESOLVED),
        ("workers", State.OPEN),
    ]


INNOCENT = {
    "a cache that fills in half a minute": lambda t: 200 * MIB * min(t, 30),
    "a cache that fills ever more slowly": lambda t: 8 * GIB * (1 - math.exp(-t / 40)),
    "two jumps": lambda t: 4 * GIB * ((t > 60) + (t > 90)),
    "garbage that is collected": lambda t: 100 * MIB * (t % 25),
    "a checkpoint that is staged": lambda t: 400 * MIB * min(t % 120, 15) * (t % 120 < 60),
    "a creep that would take days": lambda t: 0.3 * MIB * t,
}


@pytest.mark.parametrize("name", INNOCENT)
def test_innocent_growth(name):
    assert not Scripted(first_epoch=0).run(200, workers=on_rank_1(INNOCENT[name])).opened


def test_growth_while_no_step_ends_is_loading_or_evaluation():
    job = Scripted().run(100, trainer=lambda _rank, t: 100 * MIB * t, ranks=lambda _rank, t: {"steps": min(t, 3)})
    assert not job.opened


def test_a_slow_cache_is_info_and_ends_with_the_first_epoch():
    job = Scripted(first_epoch=100).run(200, workers=on_rank_1(lambda t: 8 * MIB * min(t, 100)))
    assert (job.only().severity, job.only().state, job.warned) == (Severity.INFO, State.RESOLVED, {})


def test_the_same_growth_is_a_warning_once_it_outlasts_the_first_epoch():
    job = Scripted(first_epoch=100).run(200, workers=on_rank_1(lambda t: 8 * MIB * t))
    ((at, finding),) = job.warned.values()
    assert finding.opened_at < 100 < at and job.only().state is State.OPEN


def test_workers_that_end_with_each_epoch_alarm_at_most_once_until_they_grow_further():
    job = Scripted(first_epoch=100).run(299, workers=on_rank_1(lambda t: 50 * MIB * (t % 100)))
    assert job.only().resolved_at == 100
    job.run(150, workers=on_rank_1(lambda t: 50 * MIB * (t - 300)))
    assert [finding.state for finding in job.detectors.findings.all] == [State.RESOLVED, State.OPEN]


def test_a_leak_shows_beneath_garbage_that_is_collected():
    job = Scripted().run(300, trainer=on_rank_1(lambda t: 100 * MIB * (t % 12) + 20 * MIB * t))
    assert job.only().evidence["bytes_per_second"] == pytest.approx(20 * MIB, rel=0.1)


def test_it_stays_open_when_the_rank_dies_of_it():
    job = Scripted().run(50, trainer=on_rank_1(lambda t: 100 * MIB * t))
    job.run(5, ranks=lambda _rank, _t: {"state": RankState.FAILED, "alive": False})
    assert job.only().state is State.OPEN


def on_gpu(job, seconds, leaked, cached=lambda _t: 0, outside=lambda _t: 0, **changes):
    """Rank 1 holds 10 GiB between steps, and 30 more within one."""

    def allocator(t):
        held = 10 * GIB + leaked(t)
        return AllocatorMemory(held, held + 32 * GIB + cached(t), held + 30 * GIB)

    def ranks(rank, t):
        return {"allocator": allocator(t if rank else 0), "info": {"setup": Setup(gpu_bytes=60 * GIB)}}

    def cards(t):
        used = [allocator(at).reserved_bytes + GIB + outside(at) for at in (0, t)]
        return [card(index, memory_used_bytes=used[index], **changes) for index in (0, 1)]

    return job.run(seconds, cards=cards, ranks=ranks)


@pytest.mark.parametrize(("mig", "room"), [(False, (81559 - 479) * MIB - 41 * GIB), (True, 20 * GIB)])
def test_on_a_gpu_the_forecast_is_for_the_peak_of_a_step(mig, room):
    finding = on_gpu(Scripted(), 50, lambda t: 50 * MIB * t, mig=mig).only()
    assert (finding.ranks, finding.cause) == ((1,), "gpu")
    assert finding.evidence["seconds_left"] == pytest.approx(room / (50 * MIB) - 50, abs=3)


def test_on_a_gpu_memory_outside_torch_can_leak_and_the_allocators_cache_cannot():
    assert on_gpu(Scripted(), 50, lambda _t: 0, outside=lambda t: 50 * MIB * t).only().ranks == (1,)
    assert not on_gpu(Scripted(), 100, lambda _t: 0, cached=lambda t: 370 * MIB * t).opened


@pytest.mark.parametrize("stops", [False, True])
def test_a_leak_stays_one_finding_while_a_restarted_agent_learns_it_anew(stops):
    leak = on_rank_1(lambda t: 20 * MIB * (min(t, 60) if stops else t))
    job = Scripted().run(60, trainer=leak)
    job.forget(1)
    assert job.run(5, trainer=leak).only().state is State.OPEN
    assert job.run(80, trainer=leak).only().state is (State.RESOLVED if stops else State.OPEN)


def test_a_rank_whose_agent_is_restarted_stays_named_beside_another():
    def leak(_rank, t):
        return 20 * MIB * t

    job = Scripted().run(60, trainer=leak)
    job.forget(1)
    assert {job.run(1, trainer=leak).only().ranks for _ in range(60)} == {(0, 1)}
