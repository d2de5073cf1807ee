"""Keeps a fault that comes and goes in one finding.

The first time that a fault goes, nothing shows that it will return, so its finding may resolve. If it does return, the
same finding opens again. From then on it stays open through gaps that are several times as long as any so far.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from rankwatch.detectors.store import match
from rankwatch.schema.finding import Finding, Kind, Severity, State

RETURN_SECONDS = 600.0  # A fault that returns later than this after its finding resolved gets a new one.
GAP_FACTOR = 3  # The gaps of one fault vary, so it counts as over only after this many times the longest.
MAX_HOLD_SECONDS = 1800.0  # So that a fault that has been mended is said to be over within half an hour.
# Each hang or loss is an event with its own evidence, and each leak has its own baseline.
_ONE_FINDING_EACH_TIME = {Kind.HANG, Kind.STALL, Kind.RANK_LOST, Kind.NODE_LOST, Kind.MEMORY_LEAK}
_LABEL = "pattern"  # Of the row in the details that counts the episodes.


@dataclass
class _Gaps:
    gone_at: float | None = None  # When the present gap began, on the hub's clock.
    longest_gap_seconds: float = 0.0


class Recurrence:
    """Follows the gaps in the findings of one attempt."""

    def __init__(self) -> None:
        self._gaps: dict[str, _Gaps] = {}  # By id, for the findings that have had a gap.

    def note_gone(self, finding: Finding, now: float) -> None:
        """Note that an open finding doesn't hold in this tick."""
        if finding.kind not in _ONE_FINDING_EACH_TIME and finding.severity is not Severity.INFO:
            gaps = self._gaps.setdefault(finding.id, _Gaps())
            gaps.gone_at = now if gaps.gone_at is None else gaps.gone_at

    def hold_seconds(self, finding: Finding, usual_seconds: float) -> float:
        """How long the finding stays open after it last held: its kind's usual time, until a gap has been longer."""
        gaps = self._gaps.get(finding.id)
        if gaps is None or gaps.longest_gap_seconds <= usual_seconds:
            return usual_seconds
        return min(GAP_FACTOR * gaps.longest_gap_seconds, MAX_HOLD_SECONDS)

    def resolved_before(self, verdict: Finding, findings: Iterable[Finding], wall_time: float) -> Finding | None:
        """The finding of the same fault that has lately resolved, if there is one."""
        candidates = [
            finding
            for finding in findings
            if finding.id in self._gaps
            and finding.resolved_at is not None
            and wall_time - finding.resolved_at <= RETURN_SECONDS
            and finding.phase is verdict.phase
            and bool(finding.ranks) == bool(verdict.ranks)
            and not finding.evidence.get("superseded")
        ]
        return match([verdict], candidates[::-1], by_cause=True)[0]

    def note_holding(self, finding: Finding, before: Finding | None, now: float) -> Finding:
        """Note that a detector has just returned this finding. Returns it with its number of episodes, if several."""
        episodes = before.evidence.get("episodes", 1) if before else 1
        if (gaps := self._gaps.get(finding.id)) is not None and gaps.gone_at is not None:
            gaps.longest_gap_seconds = max(gaps.longest_gap_seconds, now - gaps.gone_at)
            gaps.gone_at, episodes = None, episodes + 1
        if episodes == 1:
            return finding
        details = [row for row in finding.details if row[0] != _LABEL]
        details.append((_LABEL, f"it comes and goes, {episodes:,} times so far"))
        return replace(finding, details=tuple(details), evidence=finding.evidence | {"episodes": episodes})

    def forget(self, findings: Iterable[Finding], wall_time: float) -> None:
        """Drop the findings that can no longer open again."""
        if self._gaps:
            kept = {
                finding.id
                for finding in findings
                if finding.state is State.OPEN or wall_time - (finding.resolved_at or 0.0) <= RETURN_SECONDS
            }
            self._gaps = {name: gaps for name, gaps in self._gaps.items() if name in kept}
