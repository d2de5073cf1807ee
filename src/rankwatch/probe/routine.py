"""A short path through the hooks, for a short step that repeats the one before it. It needs the C extension.

Most of what the hooks do is to find out what kind of step this is. Between torch's own work their code is out of the
CPU's caches, so each Python call costs over a microsecond, and a step makes a hundred. Once a step has been seen to be
batches of one `DataLoader`, each with a backward pass, and then one optimizer call, the next steps are routine: the
wrappers here stand in front of the hooks, and `native/routine.c` makes only the changes that the hooks would make.

Nothing is estimated, on a CPU or a GPU. The timeline is in the same state on either path, so any call that isn't as
expected goes to the hooks, even in the middle of a step. They then clear `Timeline.is_routine`, and end that step.

The wrappers are in Python because Dynamo must be able to trace them.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any
from weakref import ref

import torch
from torch.autograd import Variable
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import dataloader

from rankwatch.probe import native
from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import RAISED, without_brackets
from rankwatch.probe.timing.batch_size import Size, batch_size, deciding_tensor
from rankwatch.probe.timing.buckets import FORWARD, WORK
from rankwatch.probe.timing.learning_rates import LearningRates
from rankwatch.probe.timing.strides import next_multiple, stride_for
from rankwatch.probe.timing.updates import Updates
from rankwatch.probe.traffic import SETTLING_PASSES

MAX_STEP_SECONDS = 0.25  # The hooks take about a millisecond when they are cold, which is under 0.5% of a longer step.
# A step goes through the hooks anyway, for the chores that follow it, at intervals of one to two of these. Most rounds
# of checks are as far apart, and so fall on the same steps.
FULL_STEP_SECONDS = 1.0
# Light chores follow every this many steps, if other work does. The hub judges 8 rows at a time, and they must hold
# more than one reading of a step's work.
LIGHT_CHORE_STEPS = 4
_NO_LENGTH = -1

Function = Callable[..., Any]


class Routine(native.RoutineFields):
    def __init__(self, context: HookContext) -> None:
        self._context, self._hook = context, context.new_hook("routine")
        self._native: Any = self._hook.guarded(native.extension)()
        self._last_full = (0, 0.0)  # The last step that went through the hooks, and when it ended.
        self._in_backward = self._is_stepping = False

    def install(self) -> None:
        """Call this after every hook is installed, so that a routine step skips them all."""
        if self._native is not None:
            self._hook.guarded(self._wrap)()

    def consider(self, optimizer: Any, updates: Updates, rates: LearningRates) -> None:
        """After the hooks have seen the main optimizer end a step: make the next steps routine, if they may be."""
        context = self._context
        timeline = context.timeline
        clock, batches, step = timeline.clock, timeline.batches, timeline.steps
        (last, at), self._last_full = self._last_full, (step, clock.at)
        step_seconds = (clock.at - at) / (step - last) if 0 < last < step else MAX_STEP_SECONDS
        if step_seconds >= MAX_STEP_SECONDS or self._native is None or not (self._hook.on and updates.is_single):
            return
        if not timeline.can_repeat() or context.traffic.expected:  # The latter is a forward pass with no backward pass.
            return
        stride = stride_for(FULL_STEP_SECONDS, step_seconds, most=step)
        self._full_step = min(next_multiple(step, stride), *(next_step() for next_step in context.full_steps))
        self._deadline = clock.at + 2 * FULL_STEP_SECONDS
        if not self._plan():
            return
        self._source, self._batch_length = batches.last_claimed, _NO_LENGTH
        self._optimizer, self._rates, self._waits = ref(optimizer), rates, context.info.world_size > 1
        self._note_rate_layout()
        gradients, self._model = context.traffic.last, None
        if gradients is not None and gradients.passes == SETTLING_PASSES:
            self._model, self._group, self._has_replicas = gradients.model, gradients.group, gradients.ranks > 1
            self._gradient_bytes, self._gradient_bus_bytes = gradients.size, gradients.bus_bytes
            self._gradient_measurement = gradients.measurement
        timeline.is_routine = True

    def _plan(self) -> bool:
        """Between steps: note the next one that other work follows, and return whether the very next may be routine."""
        context = self._context
        timeline, data = context.timeline, context.checks.data
        self._full_step = min(self._full_step, timeline.wake_at)
        self._due_step = min(self._full_step - 1, timeline.check_at, timeline.figures_at, timeline.review_at)
        if timeline.steps + 1 >= self._full_step or timeline.clock.at >= self._deadline:
            return False
        if data.needs_hooks or data.epoch_source == timeline.batches.last_claimed:
            return False
        return not (context.checks.losses.first_step or context.info.broken_hooks) and context.profile_ranges is None

    def _follow_step(self) -> None:
        timeline = self._context.timeline
        if timeline.steps % LIGHT_CHORE_STEPS == 0:
            for chore in self._context.light_chores:
                chore()
        timeline.follow_step()
        timeline.is_routine &= self._plan()

    def around_optimizer(self, before: Function, after: Function) -> tuple[Function, Function]:
        """The step hooks to give torch, in place of these."""
        if self._native is None:
            return before, after
        begin_update, end_update = self._native.begin_update, self._native.end_update

        def before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if is_dynamo_compiling() or begin_update(self, optimizer, args, kwargs):
                return None
            return before(optimizer, args, kwargs)

        def after_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if not (is_dynamo_compiling() or end_update(self, optimizer)):
                after(optimizer, args, kwargs)

        return before_step, after_step

    def _wrap(self) -> None:
        for owner, name, shorten in (
            (dataloader._BaseDataLoaderIter, "__next__", self._around_fetch),
            (DistributedDataParallel, "_pre_forward", self._around_ddp),
            (Variable._execution_engine, "run_backward", self._around_backward),
        ):
            hooked = getattr(owner, name)
            self._hook.replace(owner, name, shorten(hooked, without_brackets(hooked)))

    def _around_fetch(self, hooked: Function, original: Function) -> Function:
        begin_fetch, end_fetch = self._native.begin_fetch, self._native.end_fetch

        def fetch(iterator: Any) -> Any:
            if is_dynamo_compiling() or not begin_fetch(self, iterator):
                return hooked(iterator)
            batch = RAISED
            try:
                batch = original(iterator)
                return batch
            finally:
                try:
                    if not end_fetch(self, batch):
                        self._end_new_fetch(iterator._index_sampler, batch)
                except Exception as error:
                    self._hook.fail(error)

        return fetch

    def _end_new_fetch(self, sampler: Any, batch: Any) -> None:
        """End a fetch whose batch may be unlike the last, or is one that the checks hash.

        If they don't, note its shape, so that the extension can end the fetches of batches like it.
        """
        timeline, expected = self._context.timeline, getattr(sampler, "batch_size", None)
        expected = expected if type(expected) is int else None
        size = batch_size(batch, expected)
        if size and size[2] and timeline.is_routine:
            timeline.batches.source, timeline.batches.size = timeline.batches.last_claimed, size
            timeline.clock.switch(WORK, FORWARD)
        elif batch is RAISED:
            timeline.is_routine = False
            timeline.end_empty_fetch(id(sampler), exhausted=True)
            return
        else:
            timeline.is_routine = False
            timeline.end_fetch(id(sampler), size)
        if (data := self._context.checks.data).wanted:
            data.hold_batch(id(sampler), batch)
            timeline.is_routine &= not data.needs_hooks
        elif size and timeline.is_routine and (tensor := deciding_tensor(batch, expected)) is not None:
            self._batch_size: Size = size
            self._batch_length, self._batch_shape, self._batch_dtype = len(batch), (*tensor.shape,), tensor.dtype

    def _around_ddp(self, hooked: Function, original: Function) -> Function:
        begin_forward = self._native.begin_forward

        def pre_forward(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not begin_forward(self, args, kwargs):
                return hooked(*args, **kwargs)
            return original(*args, **kwargs)

        return pre_forward

    def _around_backward(self, hooked: Function, original: Function) -> Function:
        begin_backward, end_backward = self._native.begin_backward, self._native.end_backward
        queue_callback = Variable._execution_engine.queue_callback
        begin_reduction = partial(self._native.begin_reduction, self)

        def at_first_node(_gradient: object) -> None:
            if not is_dynamo_compiling() and self._in_backward:
                queue_callback(begin_reduction)

        # `register_prehook` builds a handle in Python, which costs more than all the rest of a pass. So the hook is put
        # on this empty tensor, and each root node is given that tensor's hooks. It drops them when its graph is freed.
        self._carrier = torch.empty(0, device="cpu")
        self._carrier._backward_hooks = {0: at_first_node}

        def run_backward(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not begin_backward(self, args, kwargs):
                return hooked(*args, **kwargs)
            try:
                return original(*args, **kwargs)
            finally:
                end_backward(self)

        return run_backward

    def _read_input(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._context.inputs.note_size(args[1:] or kwargs)

    def _read_rates(self, groups: list[dict[str, Any]]) -> None:
        """Read learning rates that aren't all floats, or whose groups have changed."""
        self._rates.read(groups, True)
        self._note_rate_layout()

    def _note_rate_layout(self) -> None:
        self._first_group, self._group_count, self._first_rate = self._rates.layout() or (0, _NO_LENGTH, 0)

    def _check_loss(self, loss: torch.Tensor) -> None:
        """Show the checks a loss that is on a GPU or isn't finite. They may then need to see whole steps."""
        timeline, checks = self._context.timeline, self._context.checks
        checks.see_backward(loss)
        timeline.is_routine &= not (checks.losses.first_step or checks.data.needs_hooks)


@lru_cache(maxsize=1)  # A process has one context.
def routine_of(context: HookContext) -> Routine:
    return Routine(context)
