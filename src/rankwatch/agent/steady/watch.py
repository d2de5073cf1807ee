"""Decides whether the node is steady: nothing has changed that could lead to a finding.

Each test here is more sensitive than the detectors that it stands for. A false alarm only costs a few reports.
"""

import math
from collections.abc import Callable, Sequence

from rankwatch.agent.collectors.gpus import Cards
from rankwatch.agent.collectors.node_memory import read_node_memory
from rankwatch.agent.ranks.quiet import QUIET_AFTER_SECONDS
from rankwatch.agent.ranks.rank_view import RankView
from rankwatch.agent.steady.agreement import AgreementWatch
from rankwatch.agent.steady.resources import ResourceWatch
from rankwatch.agent.steady.speed import SpeedWatch
from rankwatch.schema.checks import CheckLive
from rankwatch.schema.report import NodeMemory
from rankwatch.schema.slot import Live

# Between looks. The hub judges a report that ends a gap at once, so a fault waits no longer than it would for a report
# and then a tick, a second apart each.
LOOK_SECONDS = 1.5
CHANGED_SECONDS = 0.9  # After a change the node is unsteady for this long, so the hub also gets the next report.
GROWN_SECONDS = 10.0  # The same after memory has grown. A trend needs eight readings, and each report takes one.
LATE_STEPS, LATE_SECONDS = 2, 0.5  # A step is overdue after this many usual ones, and this much more.


class SteadyWatch:
    def __init__(self, read_memory: Callable[[], NodeMemory] = read_node_memory) -> None:
        self._speed, self._agreement, self._resources = SpeedWatch(), AgreementWatch(), ResourceWatch(read_memory)
        self._described: list[tuple[int, float]] = []
        self._steady_at = -math.inf

    def look(self, views: Sequence[RankView], cards: Cards, now: float) -> bool:
        """Whether the node is steady. Call it with new steps collected, before each report and between reports."""
        described = [(view.slot.inode, view.slot.live[Live.INFO_VERSION]) for view in views]
        if [inode for inode, _ in described] != [inode for inode, _ in self._described]:
            self._speed, self._agreement = SpeedWatch(), AgreementWatch()
        changes = (
            described != self._described,
            self._speed.has_changed([view.slot for view in views], now),
            self._agreement.is_in_doubt(views),
            not all(self._is_stepping(view, now) for view in views),
            any(view.slot.is_nearly_full or view.checks.is_half_full or view.figures.is_half_full for view in views),
        )
        self._described = described
        if self._resources.has_changed(views, cards, now):
            self._steady_at = now + GROWN_SECONDS
        elif any(changes):
            self._steady_at = max(self._steady_at, now + CHANGED_SECONDS)
        return now >= self._steady_at

    def _is_stepping(self, view: RankView, now: float) -> bool:
        live = view.slot.live
        return (
            view.is_training
            and not live[CheckLive.NONFINITE_STEP]
            and now - live[Live.MARK_AT] < QUIET_AFTER_SECONDS
            and now - live[Live.STEP_AT] < LATE_STEPS * self._speed.usual_step_seconds + LATE_SECONDS
        )
