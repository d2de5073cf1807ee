"""Checks as they reach the hub: late, twice, at different strides, or not at all."""

import math
import random

import pytest
from support.reports import job_of, node, rank

from rankwatch.detectors.consistency import duplicate_data, nonfinite, weight_divergence
from rankwatch.detectors.detector import UNDECIDED
from rankwatch.detectors.runner import DetectorRunner
from rankwatch.schema.checks import Topic
from rankwatch.schema.finding import Kind
from rankwatch.schema.report import Check, Nonfinite
from rankwatch.state import check_results


def round_of(step, total=1.0, batch=None, key=1):
    checks = [Check(Topic.WEIGHT, step, 1, key, (total, 2.0, 0.0, 0.0, 0.0), "w")]
    checks += [Check(Topic.BATCH, step, 1, batch)] * (batch is not None)
    return [*checks, Check(Topic.COUNTS, step, 1, 1, (step, 0.0, 0.0, 0.0, 1.0))]


def job_with(ranks, checks_of, steps=range(16, 161, 16), job=None, **settings):
    reports = [rank(r, ranks, checks=tuple(c for step in steps for c in checks_of(r, step))) for r in range(ranks)]
    if job is None:
        return job_of(*reports, **settings)
    job.apply(node(*reports), job.now)
    return job


@pytest.mark.parametrize("seed", range(20))
def test_ranks_meet_whatever_their_strides_delays_and_repeats(seed):
    draw = random.Random(seed)
    ranks = draw.randint(3, 9)
    culprit, results = draw.randrange(ranks), check_results.CheckResults(ranks)
    strides = [draw.choice([8, 16, 32]) for _ in range(ranks)]
    queues = {
        number: [c for step in range(stride, 257, stride) for c in round_of(step, step + (number == culprit))]
        for number, stride in enumerate(strides)
    }
    while waiting := [number for number, queue in queues.items() if queue]:
        number, count = draw.choice(waiting), draw.randint(1, 5)
        results.add(number, "", queues[number][:count], 0.0)
        if draw.random() < 0.8:  # Else the reply was lost, and they are sent again.
            del queues[number][:count]
    (split,) = results.diverged.values()
    assert (split.odd_ranks, split.first_step, split.last_step) == ((culprit,), max(strides), 256)


def test_memory_is_bounded_while_a_rank_is_silent():
    results = check_results.CheckResults(2)
    results.add(0, "", [check for step in range(1, 1000) for check in round_of(step)[:1] * 300], 0.0)
    assert (
        len(results._pending) == check_results.MAX_PENDING
        and results._pending[999].taken[0] == check_results.MAX_IN_ROUND
    )


@pytest.mark.parametrize(
    "total",
    [
        lambda rank, step: 1.0 + 1e-6 * rank,
        lambda rank, step: 1.0 + rank * (step % 96 > 0),
        lambda rank, step: math.nan if rank else 1.0,
    ],
    ids=["rounding", "equal now and then", "not a number"],
)
def test_weights_that_are_no_divergence(total):
    assert weight_divergence.detect(job_with(3, lambda r, step: round_of(step, total(r, step))), []) == []


def test_parameters_that_differ_in_turn_bear_each_other_out_unless_one_heals():
    def detect(checks_of):
        return weight_divergence.detect(job_with(2, checks_of), [])

    assert detect(lambda r, step: round_of(step, 1.0 + r, key=step))[0].step == 16
    assert (
        detect(lambda r, step: round_of(step, 1.0 + r * (step != 96), key=min(step, 80) if step <= 96 else step)) == []
    )


def test_divergence_outlives_the_hub_and_resolves_when_weights_agree():
    found = DetectorRunner().judge(job_with(3, lambda r, step: round_of(step, 1.0 + (r == 2))), 0.0)
    (finding,) = (change.after for change in found)
    assert (finding.kind, finding.ranks, finding.step) == (Kind.WEIGHT_DIVERGENCE, (2,), 16)
    restarted = job_with(3, lambda r, step: round_of(step, 1.0 + (r == 2)), steps=[176])
    assert weight_divergence.detect(restarted, [finding]) is UNDECIDED
    job_with(3, lambda _, step: round_of(step), steps=[192], job=restarted)
    assert weight_divergence.detect(restarted, [finding]) == []


@pytest.mark.parametrize(
    ("shard", "layout", "sets"),
    [
        (lambda r: r % 4, (), [[0, 4], [1, 5], [2, 6], [3, 7]]),  # Sharded by the local rank.
        (lambda r: r // 2, (), None),
        (lambda r: r // 2, (("dp", 8),), [[0, 1], [2, 3], [4, 5], [6, 7]]),
        (lambda r: r % 4, (("cp", 2), ("dp", 4)), None),
        (lambda r: r // 2 % 2, (("pp", 2), ("dp", 2), ("tp", 2)), None),
        (lambda r: r // 4, (("pp", 2), ("dp", 2), ("tp", 2)), [[0, 2], [1, 3], [4, 6], [5, 7]]),
    ],
)
def test_who_may_share_batches(shard, layout, sets):
    job = job_with(8, lambda r, step: round_of(step, batch=step * 8 + shard(r)), layout=layout)
    assert [finding.evidence["sets"] for finding in duplicate_data.detect(job, [])] == [sets] * bool(sets)


def test_a_victim_whose_report_comes_first_is_not_named():
    job = job_of(rank(0, 2, steps=14, nonfinite=Nonfinite(11, True, False)), rank(1, 2, steps=8))
    assert nonfinite.detect(job, []) == []
    job.apply(node(rank(1, 2, steps=14, nonfinite=Nonfinite(10, True, False))), job.now)
    assert nonfinite.detect(job, [])[0].ranks == (1,)


@pytest.mark.parametrize(("alive", "scaled", "found"), [(True, False, 0), (False, False, 1), (False, True, 0)])
def test_a_job_that_stops_at_its_first_bad_loss(alive, scaled, found):
    job = job_of(rank(0, 2, steps=9), rank(1, 2, steps=9, alive=alive, nonfinite=Nonfinite(10, False, scaled)))
    assert [finding.ranks for finding in nonfinite.detect(job, [])] == [(1,)] * found


def test_under_join_step_numbers_say_nothing_of_who_was_first():
    uneven = {"uneven_steps": True}
    job = job_of(*(rank(r, 2, steps=50, info=uneven, nonfinite=Nonfinite(10 + 20 * r, True, False)) for r in (0, 1)))
    assert nonfinite.detect(job, [])[0].ranks == ()
