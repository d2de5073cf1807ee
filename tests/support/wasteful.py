"""Runs the scripts in tests/wasteful as they are and cured, and holds the advice against the measured gain.

Each script is named after the kind of advice that it should get, and marks the line to be named with `# culprit`.
"""

import ast
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

CURED = bool(os.environ.get("CURED"))
SCRIPTS = Path(__file__).parents[1] / "wasteful"
TOLERANCE = 0.15  # Of the measured gain. The cured job's advice must promise less than this too.


def timed(batches, warm_up=1):
    """Yield the batches, and save the seconds from the end of the first step to the end of the last."""
    for number, batch in enumerate(batches, 1):
        yield batch
        if number == warm_up:
            started_at = time.perf_counter()
    save_seconds(time.perf_counter() - started_at)


def save_seconds(seconds):
    if os.environ.get("RANK", "0") == "0":
        Path(os.environ["TEST_JOB"], "seconds.json").write_text(json.dumps(seconds))


@dataclass(frozen=True)
class Trial:
    measured_ratio: float
    advice: tuple  # For the wasteful run.
    faults: list


def try_cure(jobs, script):
    """Run a script twice. It may set `RANKS`, `KIND` if that isn't its name, and a kind that `REMAINS` when cured."""
    # The scripts import this module too, and a rank must not import the monitor's libraries.
    from rankwatch.advice.advisor import Advisor
    from rankwatch.runs.run_folder import open_run

    text = script.read_text()
    assigned = {ast.unparse(node.targets[0]): node.value for node in ast.parse(text).body if type(node) is ast.Assign}
    defaults = {"RANKS": 1, "KIND": script.stem.removesuffix("_job"), "REMAINS": None}
    ranks, kind, remains = (
        ast.literal_eval(assigned[name]) if name in assigned else defaults[name] for name in defaults
    )
    seconds, reports = [], []
    for cured in ("", "1"):
        job = jobs.torchrun(script, ranks=ranks, CURED=cured) if ranks > 1 else jobs.python(script, CURED=cured)
        assert not job.finish().said("turned off") + job.said("is off"), job.console
        seconds.append(job.saved("seconds"))
        reports.append(Advisor().for_run(open_run(job.runs)))
    measured, (before, after) = seconds[0] / seconds[1], reports
    left = [each.kind for each in after.advice if each.speedup_ratio >= 1 + TOLERANCE and each.kind != remains]
    faults = [f"cured, and told {each}" for each in left]
    faults += [] if after.combined_speedup_ratio else ["cured, and too short"]
    if not before.advice:
        return Trial(measured, (), ["no advice", *faults])
    first = before.advice[0]
    culprits = {(str(script), number) for number, line in enumerate(text.splitlines(), 1) if line.endswith("# culprit")}
    if first.kind != kind:
        faults.append(f"first is {first.kind}")
    if culprits and not (first.where and (first.where.file, first.where.line) in culprits):
        faults.append(f"names {first.where}")
    if abs(first.speedup_ratio / measured - 1) > TOLERANCE:
        faults.append(f"predicted {first.speedup_ratio:.2f}, measured {measured:.2f}")
    return Trial(measured, before.advice, faults)
