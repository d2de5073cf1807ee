"""Checks the loss of every backward pass for NaN and infinity.

No pass may be skipped: a NaN is on one rank for a single step, and then the gradients spread it to all the others.
"""

from typing import Any

from rankwatch.probe import cuda
from rankwatch.probe.checks.fingerprints import local_part
from rankwatch.probe.checks.outbox import Outbox, is_readable
from rankwatch.probe.timing.timeline import Timeline
from rankwatch.schema.checks import CheckLive

LASTING_STEPS = 3  # Weights that hold a NaN never give a finite loss again, so a shorter run did no harm.
# The limit on bad steps under a loss scaler, and on bad passes in a row. By then a scale of 2**32 is halved to 1.
LASTING_TRIES = 32


class Losses:
    def __init__(self, timeline: Timeline, outbox: Outbox) -> None:
        self._timeline, self._outbox = timeline, outbox
        self.first_step = self._last_step = 0  # The ends of the current run of steps with a non-finite loss.
        self._bad_passes = 0  # Consecutive backward passes with a non-finite loss.

    def note_scaler(self) -> None:
        self._timeline.slot.live[CheckLive.SCALED] = 1

    def see(self, loss: Any) -> None:
        loss = local_part(loss)
        if not is_readable(loss) or loss.numel() != 1:
            return
        step = self._timeline.steps + 1
        if loss.is_cpu and not loss.dim() and not self._outbox.in_flight:
            self._take(step, loss.tolist())  # It needs no copy. Unlike `item`, `tolist` shows in no profile.
        elif not cuda.is_capturing():
            # It is copied at once, because scripts all-reduce the loss in place to log it.
            self._outbox.fetch([loss.detach()], lambda copies: self._take(step, copies[0].item()))

    def _take(self, step: int, value: complex) -> None:
        live = self._timeline.slot.live
        if self.first_step and step > self._last_step + 1:
            self.first_step = live[CheckLive.NONFINITE_STEP] = live[CheckLive.NONFINITE_LASTS] = 0
        if not value - value:  # The difference is 0 only for a finite value.
            self._bad_passes = 0
            return
        self.first_step, self._last_step = self.first_step or step, step
        self._bad_passes += 1
        live[CheckLive.NONFINITE_STEP] = self.first_step
        limit = LASTING_TRIES if live[CheckLive.SCALED] else LASTING_STEPS
        if step - self.first_step + 1 >= limit or self._bad_passes >= LASTING_TRIES:
            live[CheckLive.NONFINITE_LASTS] = 1
