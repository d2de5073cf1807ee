"""What rankwatch costs, as two tables. The status is 1 if a figure misses what it must reach.

The first table is the CPU time that it adds to the training thread, on two gloo ranks. The second sets it beside
TraceML on one rank, and needs `pip install traceml-ai==0.5.0`. All jobs run in a network namespace with only loopback.
"""

import argparse
import os
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from statistics import fmean, median

import psutil
import start_up
from turns import Trainer, added, compare, launching, take_turns

# Each row's title, the share of the step that it must reach, and the share to aim for.
THREAD_ROWS = {
    "ddp": ("DDP on one Linear(8, 8), with a DataLoader", 0.12, 0.05),
    "fsdp2": ("FSDP2, 24 small layers", 0.03, 0.01),
    "collectives": ("500 small all-reduces, one process group", 0.15, 0.05),
    "groups": ("The same, with 30 groups in existence", 0.15, 0.05),
    "tensors": ("DDP, 5,000 parameter tensors", 0.03, 0.01),
}
# Each row's title, the share of TraceML's figure that it must reach, and the figures' scale and unit.
PEER_ROWS = {
    "step": ("Time added to a small DDP step on one rank", 0.15, 1e6, "µs"),
    "cpu": ("CPU of the monitor's processes, at 100 ms steps", 1.0, 100, "%"),
    "memory": ("Memory of the monitor's processes", 0.18, 1e-6, "MB"),
    "start": ("Time added to start-up", 0.06, 1, "s"),
}
MONITORS = ("rankwatch", "traceml")
TOOLS = ("plain", *MONITORS)
BURST_SECONDS = 0.05  # The machine's speed changes little in this time.
# The probe hashes a job's first 512 batches. The small DDP step is past them after the usual warm-up. The steps with
# all-reduces or many tensors would take minutes to get there, so their figures include the hashing.
WARM_UP_STEPS = {"fsdp2": 520}
SLOW_STEP_SECONDS = 0.1
SETTLING_SECONDS = 120  # Until then rankwatch takes its first stack samples, and reports more often.


def thread_row(name, options):
    title, limit, aim = THREAD_ROWS[name]
    turns = {"seconds": options.seconds, "burst_seconds": BURST_SECONDS, "warm_up_steps": WARM_UP_STEPS.get(name, 0)}
    launches = [compare(name, ranks=2, clock="cpu", **turns) for _ in range(options.launches)]
    shares = [more / step for step, more in launches]
    step, more = map(median, zip(*launches, strict=True))
    figures = f"{step * 1e6:9,.0f} µs {more * 1e6:7,.0f} µs {median(shares):+7.1%} {limit:11.0%} {aim:4.0%}"
    return show(median(shares) <= limit, title, f"{figures}   {' '.join(f'{share:+.1%}' for share in shares)}")


def monitors_of(trainer):
    """Every process of the job, but for the rank and its torchrun."""
    rank = psutil.Process(*trainer.rank_pids)
    return [psutil.Process(pid) for pid in trainer.job.pids() if pid not in (rank.pid, rank.ppid())]


def cpu_seconds(trainer):
    """Of the monitor's processes, and of the children that they have waited for, such as py-spy."""
    total = 0.0
    for process in monitors_of(trainer):
        clock = ~process.pid << 3 | 2  # Linux's id of a process's CPU clock. `cpu_times` counts only in 10 ms.
        total += time.clock_gettime(clock) + sum(process.cpu_times()[2:4])
    return total


def resident_bytes(trainer):
    total = 0
    for process in monitors_of(trainer):
        with suppress(psutil.NoSuchProcess):  # A run of py-spy may end at any time.
            total += process.memory_info().rss
    return total


def monitors_costs(trainers, seconds):
    """Each monitor's share of a core and its mean memory, while all the jobs make slow steps side by side."""
    before, started = [cpu_seconds(trainer) for trainer in trainers], time.monotonic()
    for trainer in trainers:
        trainer.order(round(seconds / SLOW_STEP_SECONDS), SLOW_STEP_SECONDS)
    readings = []
    while time.monotonic() < started + seconds:
        readings.append([resident_bytes(trainer) for trainer in trainers])
        time.sleep(1)
    for trainer in trainers:
        trainer.answer()
    seconds = time.monotonic() - started
    shares = [(cpu_seconds(trainer) - then) / seconds for trainer, then in zip(trainers, before, strict=True)]
    return {"cpu": shares, "memory": list(map(fmean, zip(*readings, strict=True)))}


def slow_launch(options):
    with launching() as jobs:
        trainers = [Trainer(jobs, tool, "ddp", 1) for tool in MONITORS]
        for trainer in trainers:
            trainer.run(1)
        monitors_costs(trainers, SETTLING_SECONDS)
        figures = monitors_costs(trainers, options.cpu_seconds)
        trainers[0].finish_watched()
    return figures


def quick_launch(options):
    """The time that each monitor adds to a small step."""
    with launching() as jobs:
        trainers = [Trainer(jobs, tool, "ddp", 1) for tool in TOOLS]
        plain, *others = take_turns(trainers, options.seconds, BURST_SECONDS)
        trainers[TOOLS.index("rankwatch")].finish_watched()
    return [added(plain, bursts, "wall")[1] for bursts in others]


def peer_figures(rows, options):
    """Yields the name of each row, with rankwatch's figure and TraceML's."""
    if "step" in rows:
        yield "step", map(median, zip(*(quick_launch(options) for _ in range(options.launches)), strict=True))
    if "cpu" in rows or "memory" in rows:
        yield from ((row, figures) for row, figures in slow_launch(options).items() if row in rows)
    if "start" in rows:
        yield "start", start_up.added_seconds()


def peer_row(name, own, peers):
    title, limit, scale, unit = PEER_ROWS[name]
    figures = f"{own * scale:9.3g} {unit:<2} {peers * scale:7.3g} {unit:<2} {own / peers:7.2f} {limit:11.2f}"
    return show(own <= limit * peers, title, figures)


def show(is_met, title, figures):
    print(f"{'ok' if is_met else 'FAIL':<4} {title:<48}{figures}", flush=True)
    return is_met


def main():
    known = [*THREAD_ROWS, *PEER_ROWS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=known, default=known, help="the rows to measure (default: all)")
    parser.add_argument("--launches", type=int, default=3, help="each figure is the median of this many (default: 3)")
    parser.add_argument("--seconds", type=float, default=15, help="how long a launch is measured (default: 15)")
    parser.add_argument(
        "--cpu-seconds", type=float, default=480, help="how long the rows cpu and memory take (default: 480)"
    )
    options = parser.parse_args()
    if min(options.launches, options.seconds, options.cpu_seconds) < 1:
        parser.error("--launches, --seconds and --cpu-seconds must be at least 1")
    thread_rows, peer_rows = ([row for row in table if row in options.rows] for table in (THREAD_ROWS, PEER_ROWS))
    if peer_rows and not find_spec("traceml_ai"):
        raise SystemExit("the second table needs TraceML: pip install traceml-ai==0.5.0")
    if "ISOLATED" not in os.environ:  # Set it on a machine that has no network anyway.
        inside = ["sh", "-c", 'ip link set lo up && ISOLATED=1 exec "$@"', "sh", sys.executable, *sys.argv]
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *inside])
    met = []
    if thread_rows:
        print(f"{'CPU time of the training thread':<53}   Unwatched      Added   Share  Must reach  Aim   Launches")
        met += [thread_row(row, options) for row in thread_rows]
    if peer_rows:
        print(f"{'Beside TraceML':<53}   rankwatch    TraceML   Ratio  Must reach", flush=True)
        met += [peer_row(row, *figures) for row, figures in peer_figures(peer_rows, options)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
