"""Reads the loss of every backward pass, since a NaN is one rank's for a single step and then everyone's."""

from typing import Any

import torch

from rankwatch.probe import cuda
from rankwatch.probe.checks.outbox import Outbox, is_readable
from rankwatch.probe.timeline import Timeline
from rankwatch.schema.checks import CheckLive

LASTING_STEPS = 3  # Weights that hold a NaN never give a finite loss again, so one that passes sooner did no harm.
# Steps under a loss scaler, or passes with no step. Halving a scale of 2**32 for this long leaves none.
LASTING_TRIES = 32

_TENSOR = torch.Tensor


class Losses:
    def __init__(self, timeline: Timeline, outbox: Outbox) -> None:
        self._timeline, self._outbox = timeline, outbox
        self._first_step = self._last_step = 0  # Of the run of steps that had a bad loss.
        self._bad_passes = 0  # In a row.

    def note_scaler(self) -> None:
        self._timeline.slot.live[CheckLive.SCALED] = 1

    def see(self, loss: Any) -> None:
        timeline = self._timeline
        if type(loss) is _TENSOR and timeline.clock.device is None and loss.is_cpu:
            value = loss.item() if loss.numel() == 1 else 0.0  # A pipeline's early stage has no loss.
            if value - value or self._first_step:  # The difference is 0 only for a finite value.
                self._take(timeline.steps + 1, value)
            return
        loss = getattr(loss, "_local_tensor", loss)
        if is_readable(loss) and loss.numel() == 1 and not cuda.is_capturing():
            step = timeline.steps + 1
            # It is copied at once, because scripts all-reduce the loss in place to log it.
            self._outbox.fetch([loss.detach()], lambda copies: self._take(step, copies[0].item()))

    def _take(self, step: int, value: complex) -> None:
        live = self._timeline.slot.live
        if self._first_step and step > self._last_step + 1:
            self._first_step = live[CheckLive.NONFINITE_STEP] = live[CheckLive.NONFINITE_LASTS] = 0
        if not value - value:
            self._bad_passes = 0
            return
        self._first_step, self._last_step = self._first_step or step, step
        self._bad_passes += 1
        live[CheckLive.NONFINITE_STEP] = self._first_step
        patience = LASTING_TRIES if live[CheckLive.SCALED] else LASTING_STEPS
        if step - self._first_step + 1 >= patience or self._bad_passes >= LASTING_TRIES:
            live[CheckLive.NONFINITE_LASTS] = 1
