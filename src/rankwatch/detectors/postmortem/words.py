"""Phrases and fields that the findings from logs share."""

from dataclasses import replace
from pathlib import PurePath

from rankwatch.detectors.postmortem.attempts import Attempt
from rankwatch.detectors.postmortem.signs import Signs
from rankwatch.schema.finding import Finding, Place
from rankwatch.schema.logs import Event, Exited, Writer

ALL_LOGS_ADVICE = "Put every node's log and its `dmesg -T` in one folder, and analyze that."
NEXT_TIME = "Next time, run the job with RANKWATCH_AUTO=1, or run `rankwatch attach` while it hangs."


def describe(writer: Writer) -> str:
    """Whatever is known of a process, or nothing."""
    if writer.rank is not None:
        return f"rank {writer.rank}"
    parts = [
        f"local rank {writer.local_rank} of {PurePath(writer.stream).name}" if writer.local_rank is not None else "",
        f"Slurm's task {writer.task}" if writer.task is not None else "",
        f"pid {writer.pid}" if writer.pid else "",
        f"on {writer.host}" if writer.host else "",
    ]
    return ", ".join(filter(None, parts))


def root_cause_row(signs: Signs, culprits: tuple[int, ...]) -> list[tuple[str, str]]:
    """A row that corrects torchrun, if it blames a victim."""
    last_entries = [launch.events[-1] for launch in signs.attempt.launches if launch.gave_up]
    blamed = [entry.writer.rank for entry in last_entries if isinstance(entry, Exited)]
    if not culprits or not blamed or set(blamed) & set(culprits):
        return []
    return [("torchrun", f'its "Root Cause", rank {blamed[0]}, is only a victim')]


def placed(finding: Finding, attempt: Attempt, sign: Event, nameless: Writer | None = None) -> Finding:
    """Adds the culprits' hosts and pids, and the last step that the log shows before the first sign of the fault."""
    known = [attempt.processes[rank] for rank in finding.ranks if rank in attempt.processes]
    known += [nameless] if nameless else []
    hosts = {writer.rank: writer.host for writer in known}
    return replace(
        finding,
        nodes=tuple(sorted({host for host in hosts.values() if host})),
        places=tuple(Place(rank, hosts.get(rank), None) for rank in finding.ranks),
        step=sign.step,
        summary=finding.summary + (f" after step {sign.step}" if sign.step is not None else ""),
        evidence=finding.evidence | {"processes": [{"host": each.host, "pid": each.pid} for each in known]},
    )
