"""What rankwatch costs, as two tables. The status is 1 if a figure misses what it must reach.

The first table is the CPU time that it adds to the training thread, on two gloo ranks. The second sets it beside
TraceML on one rank, and needs `pip install traceml-ai==0.5.0`. All jobs run in a network namespace with only loopback.
"""

import argparse
import os
import sys
import time
from importlib.util import find_spec
from statistics import median

import psutil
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
SLOW_STEP_SECONDS = 0.1
SETTLING_SECONDS = 20  # Both monitors are still starting until then.
LATE_START_SECONDS = 1.5  # So that what a monitor starts after the first step isn't charged to the next tool.


def thread_row(name, options):
    title, limit, aim = THREAD_ROWS[name]
    launches = [compare(name, 2, "cpu", options.seconds, BURST_SECONDS) for _ in range(options.launches)]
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


def monitors_shares(trainers, seconds):
    """The share of a core that each job's monitor takes, while all the jobs make slow steps side by side."""
    before, started = [cpu_seconds(trainer) for trainer in trainers], time.monotonic()
    for trainer in trainers:
        trainer.order(round(seconds / SLOW_STEP_SECONDS), SLOW_STEP_SECONDS)
    for trainer in trainers:
        trainer.answer()
    seconds = time.monotonic() - started
    return [(cpu_seconds(trainer) - then) / seconds for trainer, then in zip(trainers, before, strict=True)]


def peer_launch(number, rows, options):
    """One launch of each tool's job. Returns rankwatch's figure and TraceML's, by row."""
    trainers, starts, figures = {}, {}, {}
    with launching() as jobs:
        for tool in (TOOLS * 2)[number % len(TOOLS) :][: len(TOOLS)]:
            trainer = trainers[tool] = Trainer(jobs, tool, "ddp", 1)
            trainer.run(1)
            starts[tool] = time.monotonic() - trainer.launched_at
            time.sleep(LATE_START_SECONDS)
        figures["start"] = [starts[tool] - starts["plain"] for tool in MONITORS]
        monitored = [trainers[tool] for tool in MONITORS]
        # Slow steps come first. After short ones they would be a slowdown, whose line rankwatch would look for.
        if "cpu" in rows and not number:
            monitors_shares(monitored, SETTLING_SECONDS)
            figures["cpu"] = monitors_shares(monitored, options.cpu_seconds)
        plain, *others = take_turns([trainers[tool] for tool in TOOLS], options.seconds, BURST_SECONDS)
        figures["step"] = [added(plain, bursts, "wall")[1] for bursts in others]
        figures["memory"] = [sum(each.memory_info().rss for each in monitors_of(trainer)) for trainer in monitored]
        trainers["rankwatch"].finish_watched()
    return figures


def peer_row(name, launches):
    title, limit, scale, unit = PEER_ROWS[name]
    own, peers = map(median, zip(*(launch[name] for launch in launches if name in launch), strict=True))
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
    parser.add_argument("--seconds", type=float, default=3, help="how long a launch's jobs take turns (default: 3)")
    parser.add_argument("--cpu-seconds", type=float, default=30, help="how long the row cpu is measured (default: 30)")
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
        count = 1 if peer_rows == ["cpu"] else options.launches
        launches = [peer_launch(number, peer_rows, options) for number in range(count)]
        met += [peer_row(row, launches) for row in peer_rows]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
