"""Measures in simulated jobs how early and how well leaks are forecast, and how often a healthy job is warned."""

import argparse
import math
import random
import statistics
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.hardware import GIB, Scripted

FREE = 60 * GIB


def leak(seed: int) -> tuple[float, float]:
    """Simulate a leak. Returns the share of its time to exhaustion at the warning, and the forecast's error then."""
    chance = random.Random(seed)
    lasts = math.exp(chance.uniform(math.log(40), math.log(80_000)))
    onset, rate = chance.randrange(100), FREE / lasts
    chunk = chance.choice([1, rate * min(lasts / 60, 30)])
    noise, spike = chance.choice([0, 0.002, 0.01]) * FREE, chance.choice([0, 0.1]) * FREE

    def size(rank: int, t: int) -> float:
        leaked = max(t - onset, 0) * rate // chunk * chunk * rank
        return leaked + chance.uniform(0, noise) + spike * (t % 600 > 570) * (1 - rank)

    job = Scripted(step_seconds=chance.choice([0.05, 1, min(lasts / 40, 20)]), first_epoch=0)
    while not (found := [pair for pair in job.warned.values() if pair[1].kind == "memory_leak"]):
        if job.run(1, trainer=size).now > onset + lasts:
            return math.inf, math.inf
    at, finding = found[0]
    assert finding.ranks == (1,), finding
    return (at - onset) / lasts, abs(finding.evidence["seconds_left"] / (onset + lasts - at) - 1)


def alarms(seed: int, seconds: int) -> bool:
    """Whether a simulated job with no leak gets a warning.

    It has noise of up to 2 GiB a rank, a cache that fills within 30 seconds, garbage, and a checkpoint every 10
    minutes.
    """
    chance = random.Random(seed)
    noise, cache, garbage, spike = (chance.choice([0, chance.uniform(0, most * GIB)]) for most in (2, 6, 1, 4))
    fills_in, collected_every = chance.uniform(1, 30), chance.randrange(2, 30)

    def size(_rank: int, t: int) -> float:
        filled = cache * min(t / fills_in, 1) + garbage * (t % collected_every) / collected_every
        return filled + chance.uniform(0, noise) + spike * (t % 600 > 570)

    job = Scripted(step_seconds=chance.choice([0.05, 1, 5]), first_epoch=0)
    return bool(job.run(seconds, trainer=size).warned)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=40)
    jobs = parser.parse_args().jobs
    shares, errors = zip(*map(leak, range(jobs)), strict=True)
    print(f"leaks named before half their time  {sum(share < 0.5 for share in shares)} of {jobs}")
    print(f"  share of their time               median {statistics.median(shares):.0%}, worst {max(shares):.0%}")
    print(f"forecasts within 25%                {sum(error <= 0.25 for error in errors)} of {jobs}")
    print(f"  error                             median {statistics.median(errors):.1%}, worst {max(errors):.0%}")
    print(f"innocent jobs of 30 minutes warned  {sum(alarms(seed, 1800) for seed in range(jobs))} of {jobs}")


if __name__ == "__main__":
    main()
