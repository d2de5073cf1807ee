"""What rankwatch adds to a GPT-2-sized step on GPUs, under DDP, FSDP2 and torch.compile. The status is 1 from 0.5% on.

A watched and an unwatched job share the GPUs and take turns, so each GPU needs about 30 GB. With `--device cpu` the
model is a miniature on gloo. That shows that the benchmark runs, and its figures aren't judged.
"""

import argparse
import sys
from statistics import median

import torch
from turns import compare

WRAPPERS = {"ddp": "DDP", "fsdp2": "FSDP2", "compile": "DDP and torch.compile"}
LIMIT = 0.005
BURST_SECONDS = {"cuda": 1.0, "cpu": 0.05}  # Many steps, so that the host gets ahead of the GPU as it does in training.


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=list(WRAPPERS), default=list(WRAPPERS))
    parser.add_argument("--device", choices=list(BURST_SECONDS), default="cuda")
    parser.add_argument("--ranks", type=int, help="default: one for each GPU, or 2 on the CPU")
    parser.add_argument("--launches", type=int, default=3, help="each figure is the median of this many (default: 3)")
    parser.add_argument("--seconds", type=float, default=30, help="how long a launch's jobs take turns (default: 30)")
    options = parser.parse_args()
    on_gpu, gpus = options.device == "cuda", torch.cuda.device_count()
    ranks = options.ranks or (gpus if on_gpu else 2)
    if on_gpu and not 0 < ranks <= gpus:
        parser.error(f"each rank needs a GPU, and torch sees {gpus}. To try the benchmark without, use --device cpu")
    if min(options.launches, ranks) < 1:
        parser.error("--launches and --ranks must be at least 1")
    print(f"Ranks: {ranks}, on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}")
    met = True
    for row in options.rows:
        arguments = f"gpt2-{row}", ranks, "wall", options.seconds, BURST_SECONDS[options.device], options.device
        launches = [compare(*arguments) for _ in range(options.launches)]
        step, share = median(step for step, _ in launches), median(more / step for step, more in launches)
        verdict = "" if not on_gpu else "ok" if share < LIMIT else "FAIL"
        met &= verdict != "FAIL"
        print(f"{verdict:<4} {WRAPPERS[row]:<22} {share:+.2%} of a step of {step * 1e3:.1f} ms", flush=True)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
