import random

import pytest

from rankwatch.agent.collectors.trend import Trend
from rankwatch.detectors.hardware.memory_leak import MIN_READINGS


def growths(sizes):
    trend = Trend()
    for at, size in enumerate(sizes):
        trend.add(int(size), at, at)
        yield trend.growth


@pytest.mark.parametrize("seed", range(4))
def test_noise_however_large_is_never_growth_for_long(seed):
    chance = random.Random(seed)
    draw = [chance.random, lambda: chance.gauss(5, 1), lambda: chance.expovariate(1), lambda: chance.randrange(4)][seed]
    found = growths(1e10 + 1e9 * draw() for _ in range(800))
    assert not [growth for growth in found if growth and growth.readings >= MIN_READINGS]


def test_a_slow_leak_comes_out_of_the_noise_and_spikes():
    chance = random.Random(0)
    *_, growth = growths(1e5 * at + 1e8 * chance.random() + 1e10 * (at % 100 < 10) for at in range(2000))
    assert growth.bytes_per_second == pytest.approx(1e5, rel=0.05)
    assert growth.seconds > 1000
