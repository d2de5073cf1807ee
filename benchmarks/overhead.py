"""What rankwatch costs, beside TraceML and torch.profiler: in a step, at the start, and in its own processes.

Each tool's job is launched in turn. Then they take turns on one core at short bursts of steps, so that all meet the
same noise. It all runs in a network namespace that has only loopback. It needs `pip install traceml-ai==0.5.0`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.jobs import Jobs, free_port

SCRIPT = Path(__file__).with_name("overhead_job.py")
TOOLS = ("plain", "rankwatch", "traceml", "torch.profiler")
MONITORS = ("rankwatch", "traceml")
BURST_STEPS = 200
STEADY_STEPS, SLOW_STEPS = 30_000, 80  # While the monitors' own processes are measured.
WARM_UP_STEPS = 200  # Until rankwatch has taken the stack samples with which every job begins.
MEASURES = {  # Each one's scale and unit, and its target as a share of TraceML's.
    "step": (1e6, "µs", 1 / 5),
    "start": (1, "s", 1 / 10),
    "memory": (1e-6, "MB", 1 / 3),
    "cpu": (100, "%", 1 / 3),
    "cpu in 100 ms steps": (100, "%", None),
}


class Trainer:
    def __init__(self, jobs, tool, device):
        port = f"--master-port={free_port()}"
        if tool == "traceml":
            launcher = ["-c", "from traceml_ai.launcher.cli import main; main()", "run", port]
        else:
            launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", port]
        started = time.monotonic()
        self.job = jobs.start([sys.executable, *launcher, SCRIPT], TOOL=tool, DEVICE=device)
        for name in ("orders", "answers"):
            os.mkfifo(self.job.folder / name)
        self.answers, self.orders = (self.job.folder / "answers").open(), (self.job.folder / "orders").open("w")
        self.steps = 0
        self.order(1)
        self.answer()
        self.start_seconds = time.monotonic() - started

    def order(self, steps, pause=0.0):
        self.steps += steps
        print(steps, pause, file=self.orders, flush=True)

    def answer(self):
        seconds, pid = self.answers.readline().split()
        self.rank = psutil.Process(int(pid))
        return float(seconds)

    def monitors(self):
        """Every process of the job, but for the rank and its torchrun."""
        return [psutil.Process(pid) for pid in self.job.pids() if pid not in (self.rank.pid, self.rank.ppid())]

    def monitors_share(self, steps, pause=0.0):
        """Of a core, while the job takes these steps."""

        def cpu_seconds():
            return sum(sum(process.cpu_times()[:4]) for process in self.monitors())

        before = cpu_seconds()
        self.order(steps, pause)
        seconds = steps * self.answer()
        return (cpu_seconds() - before) / seconds


def launch(folder, options, first):
    """One launch of each tool's job. Returns each measure, by tool."""
    trainers, figures = {}, defaultdict(dict)
    with Jobs(folder) as jobs:
        for tool in (*TOOLS[first:], *TOOLS[:first]):
            trainers[tool] = Trainer(jobs, tool, options.device)
            time.sleep(2)  # So that what a monitor starts late isn't charged to the next tool.
        # These come first, since after short steps they would be a slowdown, whose line rankwatch would look for.
        for tool in MONITORS:
            trainers[tool].order(WARM_UP_STEPS, 0.1)
        for tool in MONITORS:
            trainers[tool].answer()
            figures["cpu in 100 ms steps"][tool] = trainers[tool].monitors_share(SLOW_STEPS, 0.1)
        times = defaultdict(list)
        for _ in range(options.bursts):
            for tool in TOOLS:
                trainers[tool].order(BURST_STEPS)
                times[tool].append(trainers[tool].answer())
        for tool in MONITORS:
            time.sleep(3)  # For the monitors to digest what came before.
            figures["cpu"][tool] = trainers[tool].monitors_share(STEADY_STEPS)
            figures["memory"][tool] = sum(process.memory_info().rss for process in trainers[tool].monitors())
        for tool in TOOLS[1:]:
            figures["step"][tool] = median(own - plain for own, plain in zip(times[tool], times["plain"], strict=True))
            figures["start"][tool] = trainers[tool].start_seconds - trainers["plain"].start_seconds
        figures["step"]["plain"], figures["start"]["plain"] = median(times["plain"]), trainers["plain"].start_seconds
        watched = trainers["rankwatch"]
        watched.orders.close()
        if not watched.job.finish().said(f"after {watched.steps:,} steps") or watched.job.said("turned off"):
            raise SystemExit(f"not every step was watched:\n{watched.job.console}")
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=5)
    parser.add_argument("--bursts", type=int, default=20)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    if subprocess.run([sys.executable, "-c", "import traceml_ai"], capture_output=True).returncode:
        raise SystemExit("this needs TraceML: pip install traceml-ai==0.5.0")
    if "ISOLATED" not in os.environ:  # Set it on a machine that has no network anyway.
        inside = ["sh", "-c", 'ip link set lo up && ISOLATED=1 exec "$@"', "sh", sys.executable, *sys.argv]
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", *inside])
    launches = []
    for number in range(options.launches):
        with tempfile.TemporaryDirectory() as folder:
            launches.append(launch(Path(folder), options, number % len(TOOLS)))
    met = True
    for measure, (scale, unit, target) in MEASURES.items():
        own = {tool: median(each[measure][tool] for each in launches) for tool in launches[0][measure]}
        share = own["rankwatch"] / own["traceml"]
        verdict = "    " if target is None else "ok  " if share <= target else "FAIL"
        met &= verdict != "FAIL"
        figures = ", ".join(f"{tool} {value * scale:.4g} {unit}" for tool, value in own.items())
        print(verdict, f"{measure}: {share:.3f} of TraceML's ({figures})")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
