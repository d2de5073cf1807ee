"""Writes the run folders of made-up launches."""

from rankwatch.runs import run_folder
from rankwatch.runs.launches import ATTEMPTS, LAUNCH
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.schema.history import AttemptRecord, LaunchRecord, SavedAttempts
from rankwatch.schema.status import JobPhase, Outcome, Status

EPOCH = 1_798_000_000.0
DAY = 86400.0


def attempt(name, at, steps=101, outcome="failed", startup=10.0, idle=0.0, step_seconds=1.0, **fields):
    """It starts `at` seconds after EPOCH. Its first step ends with its start-up."""
    first = EPOCH + at + startup
    last = (
        first + max(steps - 1, 0) * step_seconds + fields.get("checkpoint_seconds", 0) + fields.get("hung_seconds", 0)
    )
    times = {"first_step_at": first, "trained_until": last} if steps else {}
    return AttemptRecord(
        id=name,
        started_at=EPOCH + at,
        ended_at=last + idle,
        outcome=Outcome(outcome),
        steps=steps,
        **{"has_ended": True, "world_size": 16} | times | fields,
    )


def launch(parent, run, *attempts, findings=(), updated_at=None, locked_on=None, **record):
    started_at, ended_at = attempts[0].started_at, attempts[-1].ended_at
    path = run_folder.create(parent, run_folder.Manifest(format=run_folder.FORMAT, run=run, started_at=started_at))
    contents = {
        LAUNCH: LaunchRecord(**{"user": "ada", "nodes": ("node-0", "node-1")} | record),
        ATTEMPTS: SavedAttempts(updated_at=updated_at or ended_at, locked_on=locked_on, attempts=attempts),
        run_folder.FINDINGS: run_folder.SavedFindings(tuple(findings)),
        run_folder.STATUS: Status(run=run, state=JobPhase.FAILED, started_at=started_at, updated_at=ended_at),
    }
    for name, content in contents.items():
        (path / name).write_bytes(run_folder.as_json(content))
    return path


def blame(node, kind=Kind.STRAGGLER, **fields):
    usual = {"id": f"{kind.value}-1", "severity": Severity.WARNING, "ranks": (9,), "nodes": (node,)}
    return Finding(kind=kind, summary=f"rank 9 on {node} is at fault", advice="", **usual | fields)
