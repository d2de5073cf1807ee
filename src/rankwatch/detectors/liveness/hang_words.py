"""Builds the text of a `hang` finding: which ranks are stuck and where, and which only wait for them.

It is the same for a watched job, for `attach`, for logs and for dumps.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rankwatch.base.frames import Frame
from rankwatch.base.text import name_ranks, plural
from rankwatch.detectors.liveness.waits import Cause, WaitAnalysis
from rankwatch.detectors.words import verb
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.schema.flight import Call
from rankwatch.schema.phases import Phase
from rankwatch.schema.stack_request import DeadThread

LISTED = 4  # The most rows of culprits, and of waiting ranks, that a finding shows.
RETRY_ADVICE = "See why the attempts fail, and give the loop a deadline. The other ranks are only its victims."
_ADVICE = {
    Cause.BLOCKED: "See what the culprit is waiting for. The other ranks are only its victims.",
    Cause.STOPPED: "Send the culprit SIGCONT, or detach the debugger that holds it.",
    Cause.DEVICE: "Look for an Xid in that node's dmesg, and exclude the node. If it has none, a kernel may loop.",
    Cause.MISMATCH: "Make every rank call the same collectives, in the same order and with the same shapes.",
    Cause.TRANSPORT: "All have entered the collective, so suspect the network or a GPU. Rerun with NCCL_DEBUG=INFO.",
    Cause.UNRESPONSIVE: "Its process is stopped or dead, or its node is cut off. Check `ps`, and read its log.",
}


@dataclass(frozen=True, kw_only=True)
class Culprit:
    doing: str  # Completes the sentence "rank 3 is ...".
    where: Frame | None = None
    phase: Phase | None = None
    notes: tuple[tuple[str, str], ...] = ()
    advice: str | None = None


def advice_for(cause: Cause) -> str:
    return _ADVICE[cause]


def in_call(call: Call) -> str:
    return f"in {call}" + (f" of {call.tensors}" if call.tensors else "") + (f", at {call.where}" if call.where else "")


def stuck_device(call: Call | None) -> Culprit:
    """A culprit whose GPU is stuck. It has no source line, since the CPU has run ahead of the stuck kernel."""
    return Culprit(doing="on a GPU that has stopped completing work" + (f", with {call} unfinished" if call else ""))


def dead_thread_row(dead: DeadThread) -> tuple[str, str]:
    error, where = dead.failure.error.partition("\n")[0], dead.failure.where
    return "thread", f"{dead.name} ended with {error}{f', at {where}' if where else ''}, after step {dead.step}"


def retry_row(loop: Frame) -> tuple[str, str]:
    return "loop", f"it is in a retry loop that moves no data: {loop}"


def hang_finding(
    waits: WaitAnalysis,
    culprits: Mapping[int, Culprit],
    *,
    summary: str,
    locate: Callable[[tuple[int, ...]], str] = name_ranks,
    waiting_in: Mapping[int, str | None] | None = None,
    step: int | None = None,
    seconds: float | None = None,
) -> Finding:
    alike: dict[str, list[int]] = {}
    for rank in waits.late:
        alike.setdefault(culprits[rank].doing, []).append(rank)
    details = [
        ("culprit", f"{locate(tuple(ranks))} {verb(tuple(ranks), 'is', 'are')} {doing}")
        for doing, ranks in list(alike.items())[:LISTED]
    ]
    first = culprits[waits.late[0]] if waits.late else Culprit(doing="")
    return Finding(
        kind=Kind.HANG,
        severity=Severity.CRITICAL,
        ranks=waits.late,
        phase=first.phase,
        cause=waits.cause.value,
        step=step,
        where=first.where,
        summary=summary,
        advice=first.advice or _ADVICE[waits.cause],
        details=(*details, *first.notes, *_waiting(waits, waiting_in or {})),
        evidence={"seconds": seconds, "waiting_ranks": list(waits.waiting)},
    )


def _waiting(waits: WaitAnalysis, waiting_in: Mapping[int, str | None]) -> list[tuple[str, str]]:
    """The `waiting` rows of the details.

    A collective mismatch gets one row for each distinct call. Any other hang gets one row, for the call that most ranks
    wait in.
    """
    calls = {rank: waits.calls[rank] for rank in waits.waiting if rank in waits.calls}
    if waits.cause is Cause.MISMATCH and calls:
        sides: dict[str, list[int]] = {}
        for rank, call in calls.items():
            sides.setdefault(in_call(call), []).append(rank)
        largest = sorted(sides.items(), key=lambda side: -len(side[1]))[:LISTED]
        return [("waiting", f"{name_ranks(ranks)} {text}") for text, ranks in largest]
    if not waits.waiting:
        return []
    missed = {rank: call for rank, call in calls.items() if call.group in waits.missed and not call.is_transfer}
    texts = [str(call) for call in missed.values()] or [
        str(calls.get(rank) or waiting_in.get(rank) or "a collective") for rank in waits.waiting
    ]
    if waits.cause is Cause.DEVICE:
        return [("waiting", plural(len(waits.waiting), "other rank"))]
    text, count = Counter(texts).most_common(1)[0]
    row = f"{plural(count, 'rank')} in {text}"
    if missed and waits.late:
        row += f", which {name_ranks(waits.late)} never entered"
    rest = len(waits.waiting) - count
    return [("waiting", row + (f"; {rest:,} more in other calls" if rest else ""))]
