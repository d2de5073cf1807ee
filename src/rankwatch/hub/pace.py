"""Decides when the hub ticks, and whether the agent may leave a gap between its reports.

Only a job on one node has gaps, since only its agent can compare all the ranks, and can be woken by the hub. In a gap
the hub doesn't tick, so no detector sees old reports. It ticks as soon as the next report has come.
"""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from rankwatch.schema.finding import Finding, Kind
from rankwatch.schema.report import MAX_GAP_SECONDS
from rankwatch.schema.slot import Column
from rankwatch.state.job import Job

MIN_ROWS = 64  # By then every detector has judged the job's start. None needs more than 32.
GAP_SHARE = 0.5  # Of the time that the ranks have run. It bounds the share of a short run that a kill can lose.
MIN_GAP_SECONDS = 3.0  # A shorter gap saves too little.
# How long a report may take once it is due or asked for. The hub then ticks without it, and the node counts as silent.
LATE_SECONDS = 4.0
READER_SECONDS = 1.0  # How long a reader waits for that report. It then gets the figures of the last tick.
FRESH_SECONDS = 0.8  # A reader is given figures up to this old. It is just under the page's interval.
# These can stay open for a whole run. Any other finding may become a warning or resolve, and is followed closely.
_LASTING = (Kind.NOT_MEASURING, Kind.REPEATED_EPOCH)

_log = logging.getLogger(__name__)


def longest_gap(job: Job, open_findings: list[Finding]) -> float:
    """How long a gap in the reports of a calm job may be, or 0 if there may be none."""
    if len(job.nodes) != 1 or len(job.ranks) < job.world_size or len(job.step_times) < MIN_ROWS:
        return 0.0
    if job.check_results.diverged or any(finding.kind not in _LASTING for finding in open_findings):
        return 0.0
    return min(GAP_SHARE * job.rank_records[0].latest.item(Column.SECONDS), MAX_GAP_SECONDS)


class Pace:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.wake_agent: Callable[[], None] | None = None  # Without it, there are no gaps.
        self._clock = clock
        self._gap_seconds = 0.0
        self._reported_at = 0.0
        self._overdue_at: float | None = None  # Set only during a gap.
        self._is_tick_due = self._has_ended_gap = False  # Both are about the reports since the last tick began.
        self._alarm, self._ticked = asyncio.Event(), asyncio.Event()

    @property
    def is_in_gap(self) -> bool:
        return self._overdue_at is not None

    def note_report(self) -> None:
        before, self._reported_at = self._reported_at, self._clock()
        if self.is_in_gap:
            _log.debug("the gap ended after %.1f s", self._reported_at - before)
            self._overdue_at, self._has_ended_gap, self._is_tick_due = None, True, True
            self._alarm.set()

    def begin_gap(self) -> float:
        """Allow a gap after the report that has just come, if the last tick did. Returns its length, or 0."""
        if self.wake_agent is None or self._gap_seconds < MIN_GAP_SECONDS:
            return 0.0
        self._overdue_at, self._is_tick_due = self._clock() + self._gap_seconds + LATE_SECONDS, True
        self._alarm.set()
        _log.debug("the agent may leave a gap of %.1f s", self._gap_seconds)
        return self._gap_seconds

    def begin_tick(self) -> bool:
        """Returns whether the tick follows a gap."""
        follows_gap, self._has_ended_gap, self._is_tick_due = self._has_ended_gap, False, False
        return follows_gap

    def end_tick(self, gap_seconds: float) -> None:
        """Note the gap that the job's state now allows. If it allows none, one that has begun is ended."""
        self._gap_seconds = gap_seconds
        if gap_seconds < MIN_GAP_SECONDS:
            self.end_gap()
        self._ticked.set()

    def end_gap(self) -> None:
        """Ask the agent for a report now, if it is leaving a gap. Any thread may call this."""
        if self.is_in_gap and self.wake_agent is not None:
            self.wake_agent()

    async def refresh(self) -> None:
        """Bring the job's state up to date for a reader."""
        if self.is_in_gap and self._clock() - self._reported_at > FRESH_SECONDS:
            self._ticked.clear()
            self.end_gap()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._ticked.wait(), READER_SECONDS)
            if not self._ticked.is_set() and self._overdue_at is not None:
                self._overdue_at = min(self._overdue_at, self._clock() + LATE_SECONDS)
                self._alarm.set()

    async def wait(self, pause_seconds: float, idle_seconds: float) -> bool:
        """Wait for the usual pause, or in a gap for a report and at most `idle_seconds`. Returns whether to tick."""
        if not self._is_tick_due:
            seconds = pause_seconds if self._overdue_at is None else min(self._overdue_at - self._clock(), idle_seconds)
            self._alarm.clear()
            timer = asyncio.get_running_loop().call_later(seconds, self._alarm.set)
            await self._alarm.wait()
            timer.cancel()
        if self._overdue_at is not None and self._clock() >= self._overdue_at:
            self._overdue_at = None
        return self._is_tick_due or not self.is_in_gap
