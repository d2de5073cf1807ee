"""Puts a hang into a finding: who is stuck, where, and who only waits."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rankwatch.base.frames import Frame
from rankwatch.base.text import name_ranks, plural
from rankwatch.detectors.liveness.waits import Blame, Cause
from rankwatch.detectors.words import verb
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.schema.flight import Call
from rankwatch.schema.phases import Phase

LISTED = 4  # Kinds of culprit, and of victim.
_ADVICE = {
    Cause.BLOCKED: "See what the culprit is waiting for. The other ranks are only its victims.",
    Cause.STOPPED: "Send the culprit SIGCONT, or detach the debugger that holds it.",
    Cause.DEVICE: "Look for an Xid in that node's dmesg, and exclude the node. If it has none, a kernel may loop.",
    Cause.MISMATCH: "Make every rank call the same collectives, in the same order and with the same shapes.",
    Cause.TRANSPORT: "All have entered the collective, so suspect the network or a GPU. Rerun with NCCL_DEBUG=INFO.",
}


@dataclass(frozen=True, kw_only=True)
class Culprit:
    doing: str  # What follows "is".
    where: Frame | None = None
    phase: Phase | None = None
    notes: tuple[tuple[str, str], ...] = ()
    advice: str | None = None


def in_call(call: Call) -> str:
    return f"in {call}" + (f" of {call.tensors}" if call.tensors else "") + (f", at {call.where}" if call.where else "")


def stuck_device(call: Call | None) -> Culprit:
    """It has no line, since the host has run on past the fault."""
    return Culprit(doing="on a GPU that has stopped completing work" + (f", with {call} unfinished" if call else ""))


def hang_finding(
    blame: Blame,
    culprits: Mapping[int, Culprit],
    *,
    summary: str,
    locate: Callable[[tuple[int, ...]], str] = name_ranks,
    waiting_in: Mapping[int, str | None] | None = None,
    step: int | None = None,
    seconds: float | None = None,
) -> Finding:
    alike: dict[str, list[int]] = {}
    for rank in blame.late:
        alike.setdefault(culprits[rank].doing, []).append(rank)
    details = [
        ("culprit", f"{locate(tuple(ranks))} {verb(tuple(ranks), 'is', 'are')} {doing}")
        for doing, ranks in list(alike.items())[:LISTED]
    ]
    first = culprits[blame.late[0]] if blame.late else Culprit(doing="")
    return Finding(
        kind=Kind.HANG,
        severity=Severity.CRITICAL,
        ranks=blame.late,
        phase=first.phase,
        cause=blame.cause.value,
        step=step,
        where=first.where,
        summary=summary,
        advice=first.advice or _ADVICE[blame.cause],
        details=(*details, *first.notes, *_waiting(blame, waiting_in or {})),
        evidence={"seconds": seconds, "waiting_ranks": list(blame.waiting)},
    )


def _waiting(blame: Blame, waiting_in: Mapping[int, str | None]) -> list[tuple[str, str]]:
    """Of a mismatch each side is shown. Otherwise the collective that waits for the culprit stands for all."""
    calls = {rank: blame.calls[rank] for rank in blame.waiting if rank in blame.calls}
    if blame.cause is Cause.MISMATCH and calls:
        sides: dict[str, list[int]] = {}
        for rank, call in calls.items():
            sides.setdefault(in_call(call), []).append(rank)
        largest = sorted(sides.items(), key=lambda side: -len(side[1]))[:LISTED]
        return [("waiting", f"{name_ranks(ranks)} {text}") for text, ranks in largest]
    if not blame.waiting:
        return []
    missed = {rank: call for rank, call in calls.items() if call.group in blame.missed and not call.is_transfer}
    texts = [str(call) for call in missed.values()] or [
        str(calls.get(rank) or waiting_in.get(rank) or "a collective") for rank in blame.waiting
    ]
    if blame.cause is Cause.DEVICE:
        return [("waiting", plural(len(blame.waiting), "other rank"))]
    text, count = Counter(texts).most_common(1)[0]
    row = f"{plural(count, 'rank')} in {text}"
    if missed and blame.late:
        row += f", which {name_ranks(blame.late)} never entered"
    rest = len(blame.waiting) - count
    return [("waiting", row + (f"; {rest:,} more in other calls" if rest else ""))]
