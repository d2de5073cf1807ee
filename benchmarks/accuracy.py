"""Recall and false alarms of the detectors of slowness, on seeded simulated jobs of 2 to 1,024 ranks."""

import argparse
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.simulator import PURPOSES, Simulation

from rankwatch.schema.finding import Kind
from rankwatch.schema.phases import OWN_PHASES


def size(seed: int) -> int:
    return 2 << seed % 10


def healthy(seed: int) -> str:
    """Judge a simulated job that has no fault, and say whether anything was found."""
    verdicts = Simulation(seed, size(seed), 1000).judge()
    return "warned" if verdicts.warnings else "only info" if verdicts.findings else "silent"


def faulty(seed: int) -> str:
    """Judge a simulated job with a straggler, and say whether it was named exactly.

    The culprit is one rank, a few, or a node of eight. It is 10 to 100% slow in one phase, from the start or later, in
    every step or every fourth.
    """
    job = Simulation(seed, size(seed), 300)
    random, ranks = job.random, job.ranks
    slow = random.choice(ranks, min(random.choice([1, 1, 3]), ranks // 2), replace=False).tolist()
    if ranks >= 16 and random.random() < 0.2:
        slow = list(range(8, 16))
    phase, share = OWN_PHASES[random.integers(5)], 0.1 if random.random() < 0.3 else 10 ** random.uniform(-1, 0)
    verdicts = job.slow(slow, share, phase, start=random.choice([0, 150]), every=random.choice([1, 1, 4])).judge()
    found = [(finding.kind, set(finding.ranks), finding.phase) for finding in verdicts.findings]
    if found == [(Kind.STRAGGLER, set(slow), phase)] and verdicts.ever_named == set(slow):
        return "exact"
    return "wrong" if found else "missed"


def on_purpose(seed: int) -> str:
    """Judge a simulated job whose work changes on purpose, and say whether it was warned about."""
    job = Simulation(seed, size(seed), 600)
    verdicts = job.change_on_purpose(job.random.choice(list(PURPOSES)), job.random.integers(100, 300)).judge()
    return "warned" if verdicts.warnings else "no warning"


def slow_after_a_change(seed: int) -> str:
    """Judge a job whose work changes on purpose, and that slows down later, abruptly or little by little."""
    job = Simulation(seed, size(seed), 900)
    random = job.random
    job.change_on_purpose(random.choice(list(PURPOSES)), 100, 300)
    phase, share = OWN_PHASES[random.integers(5)], random.uniform(0.5, 1) * job.step_seconds()[300:].min() / job.seconds
    (job.slow if random.random() < 0.5 else job.creep)(slice(None), share, phase, start=450)
    found = [(finding.kind, finding.ranks, finding.phase) for finding in job.judge().warnings]
    return "exact" if found == [(Kind.SLOWDOWN, (), phase)] else "wrong" if found else "missed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.runs)
    with ProcessPoolExecutor() as pool:
        for trial, right in (
            (faulty, "exact"),
            (healthy, "silent"),
            (on_purpose, "no warning"),
            (slow_after_a_change, "exact"),
        ):
            outcomes = list(pool.map(trial, seeds, chunksize=10))
            odd = [seed for seed, outcome in zip(seeds, outcomes, strict=True) if outcome != right]
            print(f"{trial.__name__:20} {dict(Counter(outcomes))}", *["seeds:", *odd[:20]] * bool(odd), flush=True)


if __name__ == "__main__":
    main()
