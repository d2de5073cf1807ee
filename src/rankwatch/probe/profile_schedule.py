"""Decides after which steps a profile begins: on the hub's order, or every `profile_every` steps."""

import json

from rankwatch.probe.context import HookContext
from rankwatch.probe.timing.strides import next_multiple
from rankwatch.probe.timing.timeline import NEVER
from rankwatch.schema.profile import DEFAULT_STEPS, SKIPPED_STEPS, ProfileOrder, spread_ranks

PERIODIC_SHARE = 4  # `profile_every` records at most one step in this many.


class ProfileSchedule:
    """The background thread calls `receive`, and the training thread the rest."""

    def __init__(self, context: HookContext) -> None:
        self._context = context
        self.every_steps = 0  # 0 for no periodic profiles.
        self._asked: ProfileOrder | None = None
        self._served_id = 0
        self._again: ProfileOrder | None = None

    def receive(self, text: bytes) -> bool:
        """Read the hub's order. Returns whether this rank has yet to begin it."""
        fields = json.loads(text)
        order = ProfileOrder(**fields | {"ranks": tuple(fields["ranks"])})
        is_waiting = order.id != self._served_id and self._context.info.rank in order.ranks
        if is_waiting:
            self._asked = order
        return is_waiting

    def repeat(self, order: ProfileOrder) -> None:
        """Make an order that was interrupted the next one that is due."""
        self._again = order

    def next_step(self, step: int) -> int:
        """The step from which on the hub's order or a periodic one may be due. It may have passed already."""
        asked, info = self._asked, self._context.info
        steps = [NEVER]
        if asked is not None and asked.id != self._served_id:
            steps.append(asked.after_step)
        if self.every_steps and info.rank in spread_ranks(info.world_size):
            steps.append(next_multiple(step, self.every_steps))
        return min(steps)

    def take_due(self, step: int) -> ProfileOrder | None:
        """The order to begin after this step, if there is one. The hub's order holds the periodic ones back."""
        asked, info, every = self._asked, self._context.info, self.every_steps
        if self._again is not None:
            again, self._again = self._again, None
            return again
        if asked is not None and asked.id != self._served_id:
            if step >= max(asked.after_step, SKIPPED_STEPS):
                self._served_id = asked.id
                return asked
        elif every and step % every == 0 and info.rank in (ranks := spread_ranks(info.world_size)):
            return ProfileOrder(id=0, after_step=step, steps=min(every // PERIODIC_SHARE, DEFAULT_STEPS), ranks=ranks)
        return None
