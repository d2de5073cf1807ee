import random

import pytest
from support.captures import capture, layer

from rankwatch.detectors.speed.layers import differences
from rankwatch.schema.profile import RowKind


def job(seed, slow=lambda rank, name, backward: 1.0, ranks=8, gpu=False):
    """Cards differ by 3% and layers by 5%, and each rank waits for the slowest."""
    noise = random.Random(seed)
    rows = [
        (f"layers.{n}.{part}", backward) for n in range(12) for part in ("attn", "mlp") for backward in (False, True)
    ]
    times = []
    for rank in range(ranks):
        card = noise.uniform(0.985, 1.015)
        times.append({row: 0.002 * card * noise.uniform(0.975, 1.025) * slow(rank, *row) for row in rows})
    longest = max(sum(own.values()) for own in times)
    return [
        capture(
            rank,
            *(
                layer(name, 1e-4 if gpu else seconds, seconds * gpu, backward)
                for (name, backward), seconds in own.items()
            ),
            layer("(waiting)", longest - sum(own.values()), kind=RowKind.WAIT),
        )
        for rank, own in enumerate(times)
    ]


def named(captures, peers=None):
    return [(d.rank, d.name, d.backward, d.on_gpu) for d in differences(captures, peers or [range(len(captures))])]


@pytest.mark.parametrize("seed", range(10))
def test_one_slow_layer_is_named_and_healthy_ranks_are_not(seed):
    pick = random.Random(seed)
    ranks, gpu = pick.choice([2, 3, 16]), seed % 2 == 1
    culprit = pick.randrange(ranks), f"layers.{pick.randrange(12)}.mlp", pick.random() < 0.5
    assert named(job(seed, ranks=ranks, gpu=gpu)) == []
    assert named(job(seed, lambda *row: 8 if row == culprit else 1, ranks, gpu)) == [(*culprit, gpu)]


def test_all_repeats_of_a_layer_are_named_together():
    captures = job(0, lambda rank, name, backward: 2 if rank == 3 and "attn" in name and backward else 1)
    assert named(captures) == [(3, "layers.*.attn", True, False)]


def test_a_slow_card_is_no_layers_fault():
    assert named(job(0, lambda rank, *_: 1.5 if rank == 3 else 1)) == [(3, None, False, False)]


def test_stages_are_not_compared_with_each_other():
    assert named(job(0, lambda rank, *_: 3 if rank >= 4 else 1), [range(4), range(4, 8)]) == []


def test_a_layer_that_is_slow_on_the_host_of_a_gpu():
    captures = [capture(rank, layer("a", 0.01 + 0.03 * rank, 0.02), layer("b", 0.01, 0.02)) for rank in (0, 1)]
    assert named(captures) == [(1, "a", False, False)]
