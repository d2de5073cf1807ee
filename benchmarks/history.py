"""Measures `rankwatch runs` and `rankwatch nodes` on 1,000 run folders, including Python's start.

Half of the folders are of the current kind, in runs of five attempts on 64 of 256 nodes. The others are copies of the
folders of earlier releases, which take longer to read. Each time is also given as a ratio to `rankwatch --version`.
"""

import json
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.history import attempt, blame, launch
from support.jobs import TESTS, rankwatch
from verdict import conclude

from rankwatch.schema.history import Origin

FOLDERS, ATTEMPTS, REPEATS = 1000, 5, 3
LIMIT_SECONDS = 2.0


def write_folders(parent):
    for number in range(FOLDERS // 2):
        nodes = tuple(f"node-{(number + index) % 256}" for index in range(64))
        origin = Origin(attempt=str(number - 1), step=50) if number % ATTEMPTS else None
        own = attempt(str(number), 200 * number, origin=origin, save_seconds=2)
        launch(parent, f"run{number // ATTEMPTS}", own, nodes=nodes, findings=[blame(nodes[7])])
    released = sorted((TESTS / "released_runs").iterdir())
    for number in range(FOLDERS // 2):
        copy = shutil.copytree(released[number % len(released)], parent / f"old{number}")
        manifest = json.loads((copy / "run.json").read_text())
        (copy / "run.json").write_text(json.dumps(manifest | {"run": copy.name}))


def seconds_of(*arguments):
    times = []
    for _ in range(REPEATS):
        began = time.perf_counter()
        done = rankwatch(*arguments)
        times.append(time.perf_counter() - began)
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return statistics.median(times)


def main():
    with tempfile.TemporaryDirectory() as folder:
        write_folders(Path(folder))
        listed = json.loads(rankwatch("runs", folder, "--json").stdout)["runs"]
        checks = {"every folder is listed": sum(run["attempts"] for run in listed) == FOLDERS}
        start = seconds_of("--version")
        print(f"{'--version':<12} {start:.2f} s")
        for command in ("runs", "runs --json", "nodes"):
            seconds = seconds_of(*command.split(), folder)
            print(f"{command:<12} {seconds:.2f} s, {seconds / start:.1f} times --version")
            checks[f"{command} takes under {LIMIT_SECONDS:.0f} s"] = seconds < LIMIT_SECONDS
    return conclude(checks)


if __name__ == "__main__":
    sys.exit(main())
