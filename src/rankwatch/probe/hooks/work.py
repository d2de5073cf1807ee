"""Notes how much work a step holds, so that the hub can tell a job that does more from one that has slowed down.

It runs with the probe's chores and not in every step. So each figure is a latest value, and not a running total.
"""

from operator import attrgetter
from typing import Any
from weakref import WeakSet

import torch

from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook
from rankwatch.probe.timing.batches import graph_nodes
from rankwatch.probe.timing.strides import next_multiple, stride_for
from rankwatch.schema.measurements import measurement_index

PARAMETERS, PASSES, OPERATIONS, INPUT_ELEMENTS = map(
    measurement_index, ("trainable_parameters", "backward_passes", "graph_operations", "input_elements")
)
# Parameters are counted at intervals of one to two of these. That is soon enough for the hub, which waits 5 seconds
# before it reports a slowdown, and rare enough for a model of thousands of tensors.
COUNT_SECONDS = 1.5

_is_trainable = attrgetter("requires_grad")


def install(context: HookContext, hook: Hook) -> None:
    work = _Work(context)
    context.on_optimizer.append(hook.guarded(work.see_optimizer))
    context.light_chores.append(hook.guarded(work.look))
    context.on_fork.append(work.reset)


class _Work:
    def __init__(self, context: HookContext) -> None:
        self._context = context
        self.reset()

    def reset(self) -> None:
        self._optimizers: WeakSet[Any] = WeakSet()
        self._flags: list[list[bool]] | None = None  # Each parameter's `requires_grad`, as of the last count.
        self._parameters = 0
        self._step = self._operations = 0  # As of the last look.
        self._counted_step, self._counted_at, self._count_due = 0, 0.0, 0

    def see_optimizer(self, optimizer: Any) -> None:
        self._optimizers.add(optimizer)
        self._flags = None

    def look(self) -> None:
        timeline, inputs = self._context.timeline, self._context.inputs
        counts, step, operations = timeline.clock.counts, timeline.steps, graph_nodes()
        if step > self._step:
            counts[OPERATIONS] = max(operations - self._operations, 0) / (step - self._step)
        self._step, self._operations = step, operations
        counts[PASSES], counts[INPUT_ELEMENTS] = timeline.batches.last_passes, inputs.elements
        timeline.wants_input_size = True
        if not self._counted_step <= step < self._count_due:
            counts[PARAMETERS] = self._count_parameters()
            self._plan_count(step, timeline.clock.at)

    def _count_parameters(self) -> int:
        """The trainable elements. Their sizes are read again only if a flag has changed, since that costs most."""
        groups = [group["params"] for optimizer in self._optimizers for group in optimizer.param_groups]
        with torch._C.DisableTorchFunction():  # Neither a tensor subclass nor a mode may see the probe's calls.
            if (flags := [list(map(_is_trainable, group)) for group in groups]) != self._flags:
                self._flags = flags
                self._parameters = sum(sum(map(torch.Tensor.numel, filter(_is_trainable, group))) for group in groups)
        return self._parameters

    def _plan_count(self, step: int, at: float) -> None:
        """Count again at a multiple of a power of two, so that all ranks pause in the same step."""
        stride = stride_for(COUNT_SECONDS, (at - self._counted_at) / max(step - self._counted_step, 1), most=step)
        self._counted_step, self._counted_at, self._count_due = step, at, next_multiple(step, stride)
