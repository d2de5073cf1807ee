"""Collects what the hooks learn about the training script, for advice, and adds it to the rank's description."""

import sys
from dataclasses import replace
from functools import lru_cache
from traceback import walk_stack
from typing import Any

from rankwatch.base.frames import Frame, where_of
from rankwatch.probe.background.failures import frames_of
from rankwatch.probe.context import HookContext
from rankwatch.schema.script_facts import ScriptFacts, is_observed

MAX_LINES = 64  # For each fact. The collector can start on any line, and only the costliest matters.
LEAD = 1.5  # A line replaces the one that is named when it has cost this many times more, so two can't alternate.


class ScriptNotes:
    """Noting a fact only stores it, so it is safe anywhere, even inside the garbage collector."""

    def __init__(self, context: HookContext) -> None:
        self._context = context
        self._reset()
        context.on_fork.append(self._reset)

    def _reset(self) -> None:
        self.facts = ScriptFacts()
        self.has_news = False
        self._costs: dict[str, dict[Frame, float]] = {}

    @property
    def is_wanted(self) -> bool:
        info = self._context.info
        return is_observed(info.rank, info.world_size)

    def caller(self) -> Frame | None:
        """The line of the user's code that this thread is running."""
        return where_of(frames_of(walk_stack(sys._getframe())), self._context.info.loop)

    def note(self, **changes: Any) -> None:
        if any(getattr(self.facts, name) != value for name, value in changes.items()):
            self.facts, self.has_news = replace(self.facts, **changes), True

    def charge_caller(self, fact: str, cost: float) -> None:
        """Add a cost to the calling line, and keep the costliest line as this field of `ScriptFacts`."""
        if not self.is_wanted or (line := self.caller()) is None:
            return
        costs = self._costs.setdefault(fact, {})
        if line not in costs and len(costs) == MAX_LINES:
            del costs[min(costs, key=costs.__getitem__)]
        costs[line] = costs.get(line, 0.0) + cost
        if costs[line] >= LEAD * costs.get(getattr(self.facts, fact), 0.0):
            self.note(**{fact: line})

    def publish(self) -> None:
        """Write the facts to the slot. Only the training thread may call this."""
        if self.has_news:
            self.has_news = False
            if self.is_wanted:
                self._context.update_info(script=self.facts)


@lru_cache(maxsize=1)  # A process has one context.
def notes_of(context: HookContext) -> ScriptNotes:
    """The notes that all hooks share. A hook calls this in `install`."""
    return ScriptNotes(context)
