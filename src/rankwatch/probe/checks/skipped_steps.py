"""Finds that every update is skipped because its gradients aren't finite.

A `GradScaler` says whether it skipped one, with a fused optimizer too. Without one, a skip shows only as backward
passes that lead to no step, so the gradients themselves are then read.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.autograd import Variable

from rankwatch.probe import cuda
from rankwatch.probe.checks.fingerprints import can_measure, local_part
from rankwatch.probe.checks.outbox import Outbox, is_readable
from rankwatch.probe.checks.parameter_index import Built
from rankwatch.probe.checks.symptoms import Symptoms
from rankwatch.probe.guard import Hook
from rankwatch.probe.timing.timeline import Timeline
from rankwatch.schema.symptoms import Cause, Symptom

# Skips in a row. A scaler halves its scale at each, so by then any usual first scale is far below 1.
MIN_SKIPS = 64
MAX_SEARCH_SKIPS = 512  # A scaler whose scale is above 1 and still falling gets this many to find one that fits.
LOOK_CALLS = 16  # While updates go through, the scaler's verdict is read in one call of this many.
RETIRED_STEPS = 512  # An optimizer that no scaler has been asked to step for this long is no longer in use.
MAX_OPTIMIZERS = 16  # Some scripts build an optimizer for each task.
SPARE_PASSES, SPARE_STEPS = 16, 4  # Gradients are read after these passes, and these steps' worth, with no step.


@dataclass
class _Skips:
    calls: int = 0
    look_at: int = 1
    looked_at_step: int = 0
    in_a_row: int = 0
    since_step: int = 0
    scale: float = 0.0  # At the last look.

    def count(self, step: int, *, skipped: bool) -> None:
        self.since_step = self.since_step if self.in_a_row else step
        self.in_a_row = self.in_a_row + 1 if skipped else 0


class SkippedSteps:
    def __init__(self, timeline: Timeline, outbox: Outbox, symptoms: Symptoms, built: Built, hook: Hook) -> None:
        self._timeline, self._outbox, self._symptoms, self._built = timeline, outbox, symptoms, built
        self._scaled: dict[int, _Skips] = {}  # By the id of the optimizer.
        self._has_scaler = False
        self._unscaled = _Skips(looked_at_step=-1)  # Its calls are the backward passes since the last step.
        self._largest_gradient: torch.Tensor | None = None
        self._node_hook: Any = None
        read = hook.guarded(self._read_gradients)
        self._on_first_node = hook.guarded(lambda _gradients: Variable._execution_engine.queue_callback(read))

    def is_due(self, optimizer: Any) -> bool:
        """Count a call of `GradScaler.step`. Returns whether to call `see_scaler` after it."""
        if (skips := self._scaled.get(id(optimizer))) is None:
            if len(self._scaled) == MAX_OPTIMIZERS:
                self._retire(min(self._scaled, key=lambda key: self._scaled[key].looked_at_step))
            skips = self._scaled[id(optimizer)] = _Skips()
        skips.calls += 1
        return skips.calls >= skips.look_at

    def see_scaler(self, scaler: Any, optimizer: Any) -> None:
        """Read whether the scaler has just skipped this optimizer's update."""
        if (skips := self._scaled.get(id(optimizer))) is None:
            return
        skips.looked_at_step = self._timeline.steps
        skips.look_at = skips.calls + (1 if 0 < skips.in_a_row < MIN_SKIPS else LOOK_CALLS)
        state = getattr(scaler, "_per_optimizer_states", {}).get(id(optimizer), {})
        tensors: list[Any] = [getattr(scaler, "_scale", None), *state.get("found_inf_per_device", {}).values()]
        if len(tensors) > 1 and all(map(is_readable, tensors)) and not cuda.is_capturing():
            self._has_scaler = True
            judge = partial(self._judge_scaled, id(optimizer), type(optimizer).__name__, skips, self._timeline.steps)
            self._outbox.fetch(tensors, judge)

    def see_pass(self, loss: Any) -> None:
        """As a backward pass begins: have its gradients read, if too many passes have led to no step."""
        skips, timeline = self._unscaled, self._timeline
        if timeline.steps != skips.looked_at_step:
            self._begin_step()
        skips.calls += 1
        if skips.calls < skips.look_at or self._has_scaler or cuda.is_capturing():
            return
        largest, self._largest_gradient = self._largest_gradient, None
        self._remove_node_hook()
        if largest is not None:
            self._outbox.fetch([largest], partial(self._judge_unscaled, timeline.steps))
        if not skips.in_a_row and (largest is not None or not self._may_begin_update()):
            skips.look_at = 2 * skips.calls - 1
        elif self._may_begin_update() and (node := getattr(loss, "grad_fn", None)) is not None:
            is_sure = skips.in_a_row >= MIN_SKIPS
            skips.look_at = skips.calls + max(timeline.batches.last_passes, 1) * (LOOK_CALLS if is_sure else 1)
            self._node_hook = node.register_prehook(self._on_first_node)

    def tidy(self) -> None:
        """After a step: drop what no longer holds."""
        self._begin_step()
        for key, skips in list(self._scaled.items()):
            if self._timeline.steps - skips.looked_at_step > RETIRED_STEPS:
                self._retire(key)

    def _begin_step(self) -> None:
        skips, timeline = self._unscaled, self._timeline
        if skips.in_a_row or self._node_hook is not None:
            self._symptoms.remove(Cause.SKIPPED_STEPS)
            self._remove_node_hook()
            self._largest_gradient = None
        skips.calls, skips.in_a_row, skips.looked_at_step = 0, 0, timeline.steps
        skips.look_at = 1 + SPARE_PASSES + SPARE_STEPS * timeline.batches.last_passes

    def _remove_node_hook(self) -> None:
        if self._node_hook is not None:
            self._node_hook.remove()
            self._node_hook = None

    def _retire(self, key: int) -> None:
        del self._scaled[key]
        self._symptoms.remove((Cause.SKIPPED_STEPS, key))

    def _may_begin_update(self) -> bool:
        """Before the first step, only cleared gradients tell a new update from a further pass of a long one."""
        return self._timeline.steps > 0 or next(self._gradients(), None) is None

    def _gradients(self) -> Iterator[Any]:
        for root in self._built.roots():
            for parameter in torch.nn.Module.parameters(root):
                if parameter.is_leaf and parameter.grad is not None:
                    yield parameter.grad

    def _read_gradients(self) -> None:
        """It may run on autograd's thread, so the result is left on the device for the next pass to fetch."""
        gradients = [local_part(gradient).detach() for gradient in self._gradients() if can_measure(gradient)]
        if gradients := [gradient for gradient in gradients if gradient.device == gradients[0].device]:
            self._largest_gradient = torch.stack(torch._foreach_norm(gradients, math.inf)).max()

    def _judge_scaled(self, key: int, name: str, skips: _Skips, step: int, copies: list[torch.Tensor]) -> None:
        scale, *found = (copy.item() for copy in copies)
        skips.count(step, skipped=any(found))
        is_searching, skips.scale = 1 < scale < skips.scale and skips.in_a_row < MAX_SEARCH_SKIPS, scale
        if not skips.in_a_row:
            self._symptoms.remove((Cause.SKIPPED_STEPS, key))
        elif skips.in_a_row < MIN_SKIPS or is_searching:
            skips.look_at = 0
        elif key in self._scaled:
            symptom = _symptom(skips, step, name, scale if math.isfinite(scale) else 0.0)
            self._symptoms.add((Cause.SKIPPED_STEPS, key), symptom)

    def _judge_unscaled(self, step: int, copies: list[torch.Tensor]) -> None:
        skips = self._unscaled
        if step != skips.looked_at_step:
            return
        skips.count(step, skipped=not math.isfinite(copies[0].item()))
        if not skips.in_a_row:
            self._symptoms.remove(Cause.SKIPPED_STEPS)
        elif skips.in_a_row == 1:
            skips.look_at = 0
        elif skips.in_a_row >= MIN_SKIPS:
            self._symptoms.add(Cause.SKIPPED_STEPS, _symptom(skips, step, "", None))


def _symptom(skips: _Skips, step: int, optimizer: str, loss_scale: float | None) -> Symptom:
    return Symptom(
        cause=Cause.SKIPPED_STEPS,
        since_step=skips.since_step,
        found_step=step,
        optimizer=optimizer,
        count=skips.in_a_row,
        loss_scale=loss_scale,
    )
