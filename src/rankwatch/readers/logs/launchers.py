"""Parses what launchers and schedulers say of a job's processes.

It knows torchrun, mp.spawn, DeepSpeed, Lightning, mpirun, Ray, Slurm and the shell.
"""

import re
import signal
from collections.abc import Iterator
from typing import Any

from rankwatch.readers.logs.prefixes import rank_of
from rankwatch.schema.ending import signal_name
from rankwatch.schema.logs import Closed, Event, Exited, NodeFailed, RanOutOfMemory, Stopped, Writer

# Every message here has one of these.
HINT = re.compile(
    r"exitcode|signal|[Kk]ill|return code|terminated with|Worker PID|srun: |CANCELLED|low on"
    r"|Segmentation fault|Bus error|Aborted|Illegal instruction"
)
MAX_TASKS_ON_A_LINE = 16  # srun writes a line for each node.

_LAUNCHER_ID = re.compile(r"[WE]\d{4} (\d\d:\d\d:\d\d\.\d{1,9}) (\d{1,20}) ")
_FAILED = re.compile(r"failed \(exitcode: (-?\d{1,3})\) local_rank: (\d{1,5}) \(pid: (\d{1,9})\)")
_CLOSING = re.compile(r"(?:Sending process|Killing subprocess|Closing process|Terminating process) (\d{1,9})\b")
_DEATH_SIGNAL = re.compile(r"Received (?:Signals\.)?(\w{1,12}) death signal|SignalException: .{0,30}signal: (\d\d?)")
_SPAWNED = re.compile(r"process (\d{1,5}) terminated with (?:signal (SIG\w{1,10})|exit code (\d{1,3}))")
_DEEPSPEED = re.compile(r"exits with return code = (-?\d{1,3})")
_LIGHTNING = re.compile(r"\[rank: (\d{1,5})\] Child process with PID (\d{1,9}) terminated with code (-?\d{1,3})")
_MPIRUN = re.compile(r"process rank (\d{1,5}) with PID \d{1,9} on node (\S{1,253}) exited on signal (\d\d?)")
_RAY = re.compile(r"Worker IP address: (\S{1,100}) .{0,40}Worker PID: (\d{1,9}) Worker exit type: (?:SYSTEM_ERR|NODE)")
_SRUN = re.compile(r"srun: error: (\S{1,253}): tasks? ([\d,-]{1,200}): (.{1,60})")
_NODE_FAILURE = re.compile(r"srun: error: Node failure on (\S{1,253})")
_CANCELLED = re.compile(
    r"\*\*\* (?:JOB|STEP) \S{1,40} ON \S{1,253} CANCELLED AT \S{1,40}(?: DUE TO ([A-Za-z ]{1,40}))?"
)
_OUT_OF_MEMORY = re.compile(r"Detected \d{1,9} oom.kill event|killed due to the node running low on memory|OOMKilled")
_SHELL = re.compile(
    r"line \d{1,9}: {1,8}(\d{1,9}) (Killed|Segmentation fault|Bus error|Aborted|Illegal instruction) .{0,60}"
    r"(?:python|torchrun|deepspeed|accelerate)|^(Killed|Segmentation fault|Bus error|Aborted)(?: +\(core dumped\))?$"
)
_DESCRIBED = {
    "Killed": signal.SIGKILL,
    "Terminated": signal.SIGTERM,
    "Interrupt": signal.SIGINT,
    "Hangup": signal.SIGHUP,
    "Segmentation fault": signal.SIGSEGV,
    "Bus error": signal.SIGBUS,
    "Aborted": signal.SIGABRT,
    "Illegal instruction": signal.SIGILL,
    "Floating point exception": signal.SIGFPE,
    "User defined signal 1": signal.SIGUSR1,
    "User defined signal 2": signal.SIGUSR2,
}
_SLURM_REASONS = {
    "TIME LIMIT": "stopped by Slurm at its time limit",
    "PREEMPTION": "preempted by Slurm",
    "JOB REQUEUE": "requeued by Slurm",
}
# The rows of torchrun's closing table of failures.
_SUMMARY_ROW = re.compile(
    r"\s{0,8}(?:host\s{1,8}: (?P<host>\S{1,253})$"
    r"|rank\s{1,8}: (?P<rank>\d{1,5}) \(local_rank: (?P<local_rank>\d{1,5})\)"
    r"|exitcode\s{1,8}: (?P<code>-?\d{1,3}) \(pid: (?P<pid>\d{1,9})\))"
)


class Summary:
    """Reads torchrun's closing table, whose entries have a row each for the host, the rank and the exit code."""

    def __init__(self) -> None:
        self.entry = Writer()

    def feed(self, text: str, writer: Writer) -> dict[str, Any] | None:
        """On an entry's last row, returns the fields of its `Exited`."""
        if (row := _SUMMARY_ROW.match(text)) is None:
            return None
        if row["host"]:
            self.entry = writer._replace(host=row["host"])
        elif row["rank"]:
            ranks = rank_of(row["rank"]), rank_of(row["local_rank"])
            self.entry = writer._replace(host=self.entry.host, rank=ranks[0], local_rank=ranks[1])
        elif self.entry.rank is not None and self.entry.pid is None:
            self.entry = self.entry._replace(pid=int(row["pid"]))
            return {"writer": self.entry, **_ending(row["code"])}
        return None


def parse(text: str, place: dict[str, Any]) -> Iterator[Event]:
    """The events that a launcher's line reports. `place` has the fields of `Event`."""
    writer: Writer = place["writer"]

    def about(**fields: Any) -> dict[str, Any]:
        return place | {"writer": Writer(writer.stream, task=writer.task, host=writer.host)._replace(**fields)}

    stamp = _LAUNCHER_ID.search(text)
    launcher = f"{writer.stream} {stamp[2] if stamp else ''}"
    if match := _FAILED.search(text):
        fields = about(local_rank=rank_of(match[2]), pid=int(match[3])) | _ending(match[1])
        yield Exited(**fields, launcher=launcher, noticed_at=stamp[0][1:5] + stamp[1] if stamp else None)
    elif match := _CLOSING.search(text):
        # DeepSpeed lists the rank that has failed too.
        yield Closed(**about(pid=int(match[1])), launcher=launcher, was_running="Killing sub" not in text)
    elif match := _DEATH_SIGNAL.search(text):
        name = match[1] or match[2]
        yield Stopped(**place, reason=f"stopped by {signal_name(int(name)) if name.isdecimal() else name}")
    elif match := _SPAWNED.search(text):
        ending = _ending(match[3]) if match[3] else {"signal": getattr(signal.Signals, match[2], None)}
        yield Exited(**about(local_rank=rank_of(match[1])) | ending)
    elif match := _DEEPSPEED.search(text):  # The command on this line is the last rank's, whichever rank failed.
        yield Exited(**about() | _ending(match[1]))
    elif match := _LIGHTNING.search(text):
        yield Exited(**about(rank=rank_of(match[1]), pid=int(match[2])) | _ending(match[3]))
    elif match := _MPIRUN.search(text):
        yield Exited(**about(rank=rank_of(match[1]), host=match[2]), signal=int(match[3]))
    elif _OUT_OF_MEMORY.search(text):
        yield RanOutOfMemory(**place)
    elif match := _RAY.search(text):
        yield Exited(**about(host=match[1], pid=int(match[2])))
    elif match := _SRUN.search(text):
        if (how := _task_ending(match[3])) is not None:
            for task in _tasks(match[2])[:MAX_TASKS_ON_A_LINE]:
                yield Exited(**about(task=task, host=match[1]) | how, is_task=True)
    elif match := _NODE_FAILURE.search(text):
        yield NodeFailed(**about(host=match[1]))
    elif match := _CANCELLED.search(text):
        why = (match[1] or "").strip().upper()
        if why.startswith("NODE FAILURE"):
            # The node on this line is the job's first, and not the one that failed.
            yield NodeFailed(**about(host=None))
        reason = _SLURM_REASONS.get(why, "cancelled through Slurm")
        yield Stopped(**place, reason=reason, by_scheduler=True, is_explained=why in _SLURM_REASONS)
    elif match := _SHELL.search(text):
        yield Exited(**about(pid=int(match[1]) if match[1] else None), signal=_DESCRIBED[match[2] or match[3]])


def _ending(code: str) -> dict[str, Any]:
    """A launcher gives a signal as a negative code. A shell between it and Python gives 128 more than the signal."""
    number = int(code)
    if number < 0:
        return {"signal": -number}
    return {"signal": number - 128} if number - 128 in _DESCRIBED.values() else {"status": number}


def _task_ending(words: str) -> dict[str, Any] | None:
    if words.startswith("Out Of Memory"):
        return {"signal": signal.SIGKILL, "oom_killed": True}
    if match := re.match(r"Exited with exit code (\d{1,3})", words):
        return _ending(match[1])
    number = _DESCRIBED.get(words.partition(" (")[0])
    return None if number is None else {"signal": number}


def _tasks(ranges: str) -> list[int]:
    """Expands a list such as `0-3,7`."""
    tasks: list[int] = []
    for first, last in re.findall(r"(\d{1,5})(?:-(\d{1,5}))?", ranges):
        tasks += range(int(first), min(int(last or first), int(first) + MAX_TASKS_ON_A_LINE) + 1)
    return [task for task in tasks if rank_of(str(task)) is not None]
