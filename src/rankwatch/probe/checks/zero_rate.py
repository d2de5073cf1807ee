"""Finds that every learning rate in use is zero, or too small to change a weight, and stays so."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from rankwatch.probe import cuda
from rankwatch.probe.checks.outbox import Outbox, is_readable
from rankwatch.probe.checks.symptoms import Symptoms
from rankwatch.probe.timing.timeline import NEVER, Timeline
from rankwatch.schema.symptoms import Cause, Symptom

# An exponential decay never reaches 0. A rate below both of these changes no float32 weight of a usual size.
NEGLIGIBLE_RATE, NEGLIGIBLE_SHARE = 1e-9, 1e-6
# A decay may end a little before the job does. So the rate must stay at zero for this many steps, this share of the
# steps so far, and this long.
MIN_STEPS, MIN_SHARE, MIN_SECONDS = 64, 0.01, 6.0
# The same for a rate that has never been above zero. A warm-up that is stepped rarely begins so.
WARM_UP_STEPS, WARM_UP_SECONDS = 128, 10.0
LOOK_STEPS = 7  # While the rate is zero. It is odd, so that a cyclic schedule isn't always met at its lowest.


class ZeroRate:
    def __init__(self, timeline: Timeline, outbox: Outbox, symptoms: Symptoms) -> None:
        self._timeline, self._outbox, self._symptoms = timeline, outbox, symptoms
        self.due = NEVER  # The step of the next look, if that is to come before the next round.
        self._highest = 0.0
        self._since: tuple[int, float] | None = None  # The step and the time.

    def look(self, optimizers: Sequence[Any]) -> None:
        """Read the rates of the optimizers that are being stepped."""
        timeline = self._timeline
        self.due = NEVER
        groups = [group for optimizer in optimizers for group in optimizer.param_groups if group["params"]]
        rates = [group.get("lr") for group in groups]
        if not all(type(rate) is float and rate > NEGLIGIBLE_RATE for rate in rates):
            # The rate of a frozen group makes no difference. An optimizer of master weights may have only such groups.
            trained = [group for group in groups if any(each.requires_grad for each in group["params"])]
            rates = [group.get("lr") for group in trained or groups]
            if not all(isinstance(group["params"][0], torch.nn.Parameter) for group in groups):
                # DeepSpeed shows its optimizer one group of flat shards at a time. The step's record has all rates.
                rates += [rate for rate in timeline.rates if type(rate) is float and not math.isnan(rate)]
        on_device = [rate for rate in rates if is_readable(rate) and rate.numel() == 1 and not rate.is_cpu]
        plain = [_magnitude(rate) for rate in rates if not any(rate is each for each in on_device)]
        if not rates:
            return
        judge = partial(self._judge, timeline.steps, timeline.clock.at, type(optimizers[0]).__name__, plain)
        if not on_device:
            judge([])
        elif not cuda.is_capturing():
            self._outbox.fetch([rate.detach() for rate in on_device], judge)

    def _judge(self, step: int, at: float, name: str, rates: list[float], copies: list[torch.Tensor]) -> None:
        rate = max([*rates, *map(_magnitude, copies)])
        if math.isfinite(rate):
            self._highest = max(self._highest, rate)
        has_risen = self._highest > NEGLIGIBLE_RATE
        if rate > (min(NEGLIGIBLE_RATE, NEGLIGIBLE_SHARE * self._highest) if has_risen else 0.0):
            self._since = None
            self._symptoms.remove(Cause.ZERO_RATE)
            return
        since, since_at = self._since = self._since or (step, at)
        steps, seconds = (
            (max(MIN_STEPS, MIN_SHARE * step), MIN_SECONDS) if has_risen else (WARM_UP_STEPS, WARM_UP_SECONDS)
        )
        if step - since >= steps and at - since_at >= seconds:
            found = Symptom(
                cause=Cause.ZERO_RATE,
                since_step=since,
                found_step=step,
                optimizer=name,
                rate=rate,
                highest_rate=self._highest,
            )
            self._symptoms.add(Cause.ZERO_RATE, found)
        elif Cause.ZERO_RATE not in self._symptoms:
            self.due = self._timeline.steps + LOOK_STEPS


def _magnitude(rate: Any) -> float:
    """The size of a rate that is on the host. One that can't be read, such as Adafactor's None, counts as infinite."""
    if isinstance(rate, torch.Tensor):
        rate = rate.detach().item() if is_readable(rate) and rate.is_cpu and rate.numel() == 1 else None
    value = abs(float(rate)) if hasattr(rate, "__float__") and getattr(rate, "size", 1) == 1 else math.nan
    return math.inf if math.isnan(value) else value
