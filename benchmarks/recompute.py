"""Peak memory and step time on residual chains: unplanned, with `checkpoint_sequential`, and with a plan.

Memory is read at the allocator. The variants' steps are interleaved, so that noise affects all alike.
"""

import argparse
import copy
import math
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import torch
from torch.utils.checkpoint import checkpoint_sequential

import rankwatch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.memory import measured_peak, residual_chain

WIDTH, BATCH = 64, 1024


def compare(depth: int, rounds: int) -> None:
    model = residual_chain(depth, WIDTH)
    x, labels = torch.randn(BATCH, WIDTH), torch.randint(WIDTH, (BATCH,))

    def step(forward) -> None:
        torch.nn.functional.cross_entropy(forward(x), labels).backward()

    segments = round(math.sqrt(depth))  # Of equal segments, this many take the least memory.
    sequential = partial(checkpoint_sequential, model, segments, use_reentrant=False)
    variants = {
        "unplanned": (model, model, None),
        f"checkpoint_sequential, {segments} segments": (model, sequential, None),
    }
    least = rankwatch.plan_recompute(model, x)
    half = rankwatch.plan_recompute(model, x, budget=least.baseline_bytes // 2)
    for name, plan in (("plan, least memory", least), ("plan, half the memory", half)):
        planned = plan.apply(copy.deepcopy(model))
        variants[name] = planned, planned, plan.planned_bytes

    peaks = {name: measured_peak(owner, partial(step, forward)) for name, (owner, forward, _) in variants.items()}
    seconds = {name: [] for name in variants}
    for _ in range(rounds):
        for name, (_, forward, _) in variants.items():
            started = time.process_time()
            step(forward)
            seconds[name].append(time.process_time() - started)
    print(f"{f'{depth} blocks':<40}{'peak MiB':>9}{'times less':>12}{'of predicted':>14}{'step time':>11}")
    for name, (_, _, predicted) in variants.items():
        slower = statistics.median(a / b for a, b in zip(seconds[name], seconds["unplanned"], strict=True))
        error = f"{peaks[name] / predicted:.2f}" if predicted else ""
        saving = peaks["unplanned"] / peaks[name]
        print(f"  {name:<38}{peaks[name] / 2**20:>9.1f}{saving:>12.1f}{error:>14}{slower:>11.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depths", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Deep chains produce denormal numbers, which slow a CPU many times over.
    for depth in options.depths:
        compare(depth, options.rounds)


if __name__ == "__main__":
    main()
