"""Copies an optimizer's learning rates into the step record."""

import math
from typing import Any

import torch

from rankwatch.probe.context import HookContext
from rankwatch.schema.slot import MAX_RATES


class LearningRates:
    """The rates of one optimizer.

    DeepSpeed's ZeRO calls `step` once for each parameter group, with only that group in `param_groups`. So groups are
    numbered in the order in which they appear during one update of the model, and not by their place in that list.
    """

    def __init__(self, context: HookContext, name: str) -> None:
        self._context, self._name = context, name
        self._positions: list[int] = []  # Where each parameter group's rate goes in a step record.
        self._shown: list[int] = []  # The ids of this update's groups. References would keep the parameters alive.

    def read(self, groups: list[dict[str, Any]], is_first_call: bool) -> None:
        """Read the groups of one call of `step`. `is_first_call` says whether it is the first in this update."""
        if is_first_call:
            shown = self._shown = list(map(id, groups))
        else:
            shown = self._shown
            groups = [group for group in groups if id(group) not in shown]
            shown += map(id, groups)
        if len(shown) > len(self._positions):
            self._place(len(shown))
        rates = self._context.timeline.rates
        for number, group in enumerate(groups, len(shown) - len(groups)):
            if (position := self._positions[number]) < MAX_RATES:
                rate = group.get("lr")
                rates[position] = rate if type(rate) is float else self._unusual_rate(rate)

    def layout(self) -> tuple[int, int, int] | None:
        """The last update's first group by its id, its number of groups, and the first one's position in the record.

        It is None unless the groups' positions follow each other.
        """
        count, positions = len(self._shown), self._positions
        if not count or positions[count - 1] != positions[0] + count - 1 or positions[count - 1] == MAX_RATES:
            return None
        return self._shown[0], count, positions[0]

    def _unusual_rate(self, rate: Any) -> Any:
        """Read a learning rate that isn't a float, without waiting for the GPU. It is NaN if it can't be read."""
        if not isinstance(rate, torch.Tensor):
            return float(rate) if hasattr(rate, "__float__") else math.nan
        if rate.numel() != 1:
            return math.nan
        if rate.device.type == "cpu":
            return float(rate.detach())
        # The device clock reads the copy once it has completed.
        return rate.detach().to("cpu", non_blocking=True) if self._context.timeline.clock.device else math.nan

    def _place(self, groups: int) -> None:
        """Give each new parameter group a position in the step record, or `MAX_RATES` if there is no room."""
        context = self._context
        labels = list(context.info.rate_labels)
        for group in range(len(self._positions), groups):
            label = (self._name, group)
            if label not in labels and len(labels) < MAX_RATES:
                labels.append(label)
                context.timeline.rates.append(math.nan)
            self._positions.append(labels.index(label) if label in labels else MAX_RATES)
        if self._positions[-1] == MAX_RATES:
            context.say_once("many-rates", f"only the first {MAX_RATES} parameter groups' learning rates are watched.")
        if len(labels) > len(context.info.rate_labels):
            context.update_info(rate_labels=tuple(labels))
