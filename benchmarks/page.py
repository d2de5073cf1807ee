"""Measures the cost of viewing a large job: the hub's time for one overview, and the time of `top` and `report`.

Times are CPU seconds. Each is also given as a ratio to a simpler operation in the same run, to compare machines.
"""

import gzip
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.fleet import Fleet, served

from rankwatch.views.overview import overview_of

REPEATS = 5


def cpu_seconds():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.thread_time() + children.ru_utime + children.ru_stime


def median_seconds(work):
    times = []
    for _ in range(REPEATS):
        before = cpu_seconds()
        work()
        times.append(cpu_seconds() - before)
    return statistics.median(times)


def python(*arguments):
    return median_seconds(lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True))


def measure(ranks, folder, baseline):
    fleet = Fleet(ranks, folder).train(5).finish()
    hub = fleet.hub

    def overview():
        built = overview_of(hub.status(), hub.findings.all, hub.trend, hub.gauges.gauges(hub.job), ended=False)
        return gzip.compress(msgspec.json.encode(built), compresslevel=1)

    status, seconds = median_seconds(lambda: msgspec.json.encode(hub.status())), median_seconds(overview)
    print(f"{ranks:,} ranks")
    print(f"  overview {seconds:.3f} s, {seconds / status:.1f} times the status, {len(overview()) / 1024:,.0f} KiB")
    with served(fleet) as (url, _):
        for command in (["top", "--url", url], ["report", str(fleet.path)]):
            seconds = python("-m", "rankwatch", *command)
            print(f"  {command[0]:<8} {seconds:.2f} s, {seconds / baseline:.1f} times `import numpy`")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        baseline = python("-c", "import numpy")
        for ranks in (64, 4096):
            measure(ranks, Path(name), baseline)
