"""How a speed finding asks for its source line, and holds it once `sampling.py` has found it."""

from dataclasses import replace
from typing import Any

from rankwatch.base.frames import Frame
from rankwatch.schema.finding import Finding

ON_DEVICE = ("line", "none: the time is on the device, and the host only waits for it")
GIL_ADVICE = (
    "Training stops while that thread runs Python. Move its work to another process, or to calls that release the GIL."
)
_LINE_LABELS = ("line", "")  # The labels of the detail rows that hold the line's location and its source.


def line_search_evidence(
    suspect: int, peer: int | None, excess_seconds: float, *, against_past: bool = True
) -> dict[str, Any]:
    """The evidence that a detector adds to a finding to have `Sampling` search for its source line."""
    return {"lead": {"suspect": suspect, "peer": peer, "excess_seconds": excess_seconds, "against_past": against_past}}


def keep_line(before: Finding | None, verdict: Finding) -> Finding:
    """The verdict, with the line that was already found for the same culprit and phase.

    The line is kept in the finding, so it outlasts a change of cause or severity, and a restart of the hub.
    """
    if before is None or not has_line(before):
        return verdict
    thread = before.evidence.get("gil_thread")  # It slows every phase, so the slowest one may change.
    if before.phase is not verdict.phase and not thread:
        return verdict
    sampled = before.evidence.get("line_rank", next(iter(before.ranks), None))
    if verdict.ranks and sampled not in verdict.ranks:
        return verdict
    verdict = with_gil(verdict, thread, before.evidence["gil_ratio"]) if thread else verdict
    return with_line(verdict, sampled, before.where, [row for row in before.details if row[0] in _LINE_LABELS])


def with_gil(finding: Finding, thread: str, ratio: float) -> Finding:
    """The finding, with a background thread that holds the GIL for this share of the time as its cause."""
    reason = f"the thread {thread} holds the GIL for {ratio:.0%} of the time"
    return replace(
        finding,
        cause="gil",
        advice=GIL_ADVICE,
        details=(*(row for row in finding.details if row[0] != "cause"), ("cause", reason)),
        evidence=finding.evidence | {"gil_thread": thread, "gil_ratio": ratio},
    )


def has_line(finding: Finding) -> bool:
    """Whether the search has a result. A line that only waits for the GPU counts, though it sets no `where`."""
    return finding.where is not None or "line_rank" in finding.evidence


def with_line(finding: Finding, rank: int | None, where: Frame | None, rows: list[tuple[str, str]]) -> Finding:
    others = (row for row in finding.details if row[0] not in _LINE_LABELS)
    return replace(finding, where=where, details=(*others, *rows), evidence=finding.evidence | {"line_rank": rank})
