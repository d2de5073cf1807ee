"""Measures how costs grow: of `rankwatch analyze` with ten times the ranks, and of a hub over a simulated month."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.fleet import Fleet
from support.simulator import Simulation
from verdict import conclude

from rankwatch.readers.step_table import write_table
from rankwatch.runs import run_folder, step_log
from rankwatch.state.window import COLUMNS

TABLE_STEPS = 40
MONTH_RANKS, MONTH_DAYS = 48, 30
STEP_SECONDS, STEPS_IN_A_REPORT = 40, 15
FAULTS_IN_A_DAY = 36  # So that the hub has more findings than it keeps, by the middle of the month.


def analyze(ranks, folder):
    """Run `rankwatch analyze` on a simulated table, and return its CPU seconds and peak memory in kB."""
    rows = Simulation(0, ranks, TABLE_STEPS, seconds=1.0).slow([ranks // 3], 0.3).rows()
    entries = ((row.step, 1, row.values[:, list(COLUMNS.values())]) for row in rows)
    write_table(folder / "steps.csv", list(COLUMNS), entries, {})
    command = ["/bin/sh", "-c", '"$@"', "sh", sys.executable, "-m", "rankwatch", "analyze", folder / "steps.csv"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    assert f"rank {ranks // 3} spends" in process.stdout.read()
    usage = os.wait4(process.pid, 0)[2]
    print(f"analyze, {ranks:,} ranks: {usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss / 1e3:.0f} MB")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss


def month(folder):
    """Simulate a month, and return the process's memory and the run folder's size at the end of each day."""
    fleet, days = Fleet(MONTH_RANKS, folder, step_seconds=STEP_SECONDS), []
    steps = 86_400 // STEP_SECONDS // FAULTS_IN_A_DAY
    for day in range(MONTH_DAYS):
        for fault in range(FAULTS_IN_A_DAY):
            fleet.train(steps * 3 // 4, reported=STEPS_IN_A_REPORT)
            fleet.train(steps // 4, who=(day + fault) % MONTH_RANKS, reported=STEPS_IN_A_REPORT, data=0.3)
        fleet.hub.scrape()
        fleet.hub.recorder.flush(60)
        on_disk = sum(path.stat().st_size for path in fleet.path.glob("[!.]*"))
        days.append((psutil.Process().memory_info().rss, on_disk))
    fleet.finish()
    run = run_folder.open_run(fleet.path)
    assert run.status.steps == sum(entry.steps for entry in step_log.read(fleet.path / run_folder.STEPS)) == fleet.step
    print(f"a month of {fleet.step:,} steps, up to {run.findings[-1].id}, in {len(list(fleet.path.iterdir()))} files")
    print("memory, MB:", *(f"{memory / 1e6:.0f}" for memory, _ in days))
    print("folder, MB:", *(f"{on_disk / 1e6:.0f}" for _, on_disk in days))
    return days


def main():
    with tempfile.TemporaryDirectory() as name:
        days = month(Path(name))
        small, large = analyze(1638, Path(name)), analyze(16_384, Path(name))
    middle, last = (max(memory for memory, _ in days[part]) for part in (slice(12, 20), slice(20, None)))
    checks = {
        f"analyze's CPU grows at most 12-fold: {large[0] / small[0]:.1f}": large[0] <= 12 * small[0],
        f"its memory too: {large[1] / small[1]:.1f}": large[1] <= 12 * small[1],
        f"the hub's memory is flat in the last ten days: {last / middle:.3f}": last <= 1.02 * middle,
        "the run folder stays under 70 MB": max(on_disk for _, on_disk in days) < 70e6,
    }
    return conclude(checks)


if __name__ == "__main__":
    sys.exit(main())
