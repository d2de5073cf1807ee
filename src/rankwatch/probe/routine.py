"""A short path through the hooks, for a short step that repeats the one before it.

Most of what the hooks do is to find out what kind of step this is. Between torch's own work their code is out of the
CPU's caches, so each Python call costs over a microsecond, and a step makes a hundred. Once a step has been seen to be
batches of one `DataLoader`, each with a backward pass, and then one optimizer call, the next steps are routine: the
functions here stand in front of the hooks, and make only the changes that the hooks would make for such a step.

Nothing is estimated, on a CPU or a GPU. The timeline is in the same state on either path, so any call that isn't as
expected goes to the hooks, even in the middle of a step. They then clear `Timeline.is_routine`, and end that step.
"""

from collections.abc import Callable
from functools import lru_cache
from threading import get_ident
from typing import Any
from weakref import ref

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import Variable
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import dataloader

from rankwatch.probe import cuda
from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import RAISED, without_brackets
from rankwatch.probe.timing.batch_size import batch_size
from rankwatch.probe.timing.batches import NOTHING
from rankwatch.probe.timing.buckets import BACKWARD, DATA, FETCH, FORWARD, GAP, OPTIMIZER, OTHER, WAIT, WORK
from rankwatch.probe.timing.clock import ELEMENTS, SAMPLES, TOKENS
from rankwatch.probe.timing.strides import SHORT_STEP_SECONDS, next_multiple, stride_for
from rankwatch.probe.timing.updates import Updates
from rankwatch.probe.traffic import SETTLING_PASSES, Gradients
from rankwatch.schema.phases import OPERATIONS
from rankwatch.schema.slot import Live

# A step goes through the hooks anyway, for the chores that follow it, at intervals of one to two of these.
FULL_STEP_SECONDS = 0.25
_REDUCTION = OPERATIONS.index("gradient reduction")

Function = Callable[..., Any]


class Routine:
    __slots__ = (
        "_batches",
        "_carrier",
        "_clock",
        "_context",
        "_deadline",
        "_full_step",
        "_gradients",
        "_groups",
        "_hook",
        "_in_backward",
        "_inputs",
        "_is_stepping",
        "_last_full",
        "_optimizer",
        "_read_rates",
        "_timeline",
        "_traffic",
        "_updates",
        "_waits",
    )

    def __init__(self, context: HookContext) -> None:
        self._context, self._hook, self._timeline = context, context.new_hook("routine"), context.timeline
        self._last_full = (0, 0.0)  # The last step that went through the hooks, and when it ended.
        self._in_backward = self._is_stepping = False

    def install(self) -> None:
        """Call this after every hook is installed, so that a routine step skips them all."""
        self._hook.guarded(self._wrap)()

    def consider(self, optimizer: Any, updates: Updates, read_rates: Callable[[Any], object]) -> None:
        """After the hooks have seen the main optimizer end a step: make the next steps routine, if they may be."""
        context = self._context
        timeline, checks = context.timeline, context.checks
        clock, batches, step = timeline.clock, timeline.batches, timeline.steps
        (last, at), self._last_full = self._last_full, (step, clock.at)
        step_seconds = (clock.at - at) / (step - last) if 0 < last < step else SHORT_STEP_SECONDS
        if step_seconds >= SHORT_STEP_SECONDS or not (self._hook.on and updates.is_single and timeline.can_repeat()):
            return
        data = checks.data
        if data.wanted or data.holding or data.epoch_source == batches.last_claimed or checks.losses.first_step:
            return
        if context.info.broken_hooks or context.profile_ranges is not None:
            return
        due = [timeline.check_at, timeline.figures_at, timeline.review_at, timeline.wake_at]
        due += [next_step() for next_step in context.full_steps]
        self._full_step = min(next_multiple(step, stride_for(FULL_STEP_SECONDS, step_seconds)), *due)
        self._deadline = clock.at + 2 * FULL_STEP_SECONDS
        self._timeline, self._clock, self._batches = timeline, clock, batches
        self._optimizer, self._updates, self._read_rates = ref(optimizer), updates, read_rates
        self._inputs, self._traffic, self._groups = context.inputs, context.traffic, context.groups
        self._waits = context.info.world_size > 1
        gradients = context.traffic.last
        self._gradients: Gradients | None = gradients if gradients and gradients.passes == SETTLING_PASSES else None
        timeline.is_routine = step + 1 < self._full_step

    def around_optimizer(self, before: Function, after: Function) -> tuple[Function, Function]:
        """The step hooks to give torch, in place of these."""

        def before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if is_dynamo_compiling():
                return None
            timeline, self._is_stepping = self._timeline, False
            has_closure = kwargs or (len(args) > 1 and args[1] is not None)
            if timeline.is_routine and optimizer is self._optimizer() and not has_closure:
                clock, batches = self._clock, self._batches
                is_usual = batches.backward_passes and batches.synced_passes == batches.usual_passes
                try:
                    if is_usual and clock.bucket == GAP and (clock.device is None or not cuda.is_capturing()):
                        clock.switch_from(OTHER, OPTIMIZER, OPTIMIZER)
                        self._is_stepping = True
                        return None
                except Exception as error:
                    self._hook.fail(error)
            return before(optimizer, args, kwargs)

        def after_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if is_dynamo_compiling():
                return
            if not self._is_stepping:  # A nested call of `step`, as a subclass makes, clears it too.
                after(optimizer, args, kwargs)
                return
            self._is_stepping = False
            timeline, clock, batches = self._timeline, self._clock, self._batches
            try:
                self._read_rates(optimizer.param_groups)
                clock.switch(GAP, OTHER)
                size = timeline.last_size = batches.step_size
                if timeline.stated is None:
                    counts = clock.counts
                    counts[SAMPLES] += size[0]
                    counts[TOKENS] += size[1]
                    counts[ELEMENTS] += size[2]
                else:
                    timeline.add_size(size)
                batches.step_size, batches.last_passes = NOTHING, batches.backward_passes
                batches.backward_passes = batches.synced_passes = 0
                batches.steps += 1
                self._updates.passes, timeline.passed_backward = timeline.passes, False
                timeline.steps = step = timeline.steps + 1
                clock.publish(step, timeline.rates)
                if step + 1 >= self._full_step or clock.at >= self._deadline:
                    timeline.is_routine = False
            except Exception as error:
                self._hook.fail(error)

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
        def fetch(iterator: Any) -> Any:
            if is_dynamo_compiling() or not self._timeline.is_routine:
                return hooked(iterator)
            timeline, clock, batches = self._timeline, self._clock, self._batches
            try:
                sampler = iterator._index_sampler
                is_usual = (
                    id(sampler) == batches.last_claimed
                    and clock.bucket == GAP
                    and get_ident() == timeline.thread
                    and is_grad_enabled()
                    and getattr(iterator, "_tasks_outstanding", True)  # Advice needs the time that workers take to end.
                )
                if is_usual:
                    timeline.passes += 1
                    clock.switch_from(OTHER, FETCH, DATA)
                    if clock.device is not None:
                        clock.device.read()
            except Exception as error:
                self._hook.fail(error)
                is_usual = False
            if not is_usual:
                return hooked(iterator)
            batch = RAISED
            try:
                batch = original(iterator)
                return batch
            finally:
                try:
                    expected = getattr(sampler, "batch_size", None)
                    size = batch_size(batch, expected if type(expected) is int else None)
                    if size and size[2] and timeline.is_routine:
                        batches.source, batches.size = batches.last_claimed, size
                        clock.switch(WORK, FORWARD)
                    elif batch is RAISED:
                        timeline.is_routine = False
                        timeline.end_empty_fetch(id(sampler), exhausted=True)
                    else:
                        timeline.is_routine = False
                        timeline.end_fetch(id(sampler), size)
                except Exception as error:
                    self._hook.fail(error)

        return fetch

    def _around_ddp(self, hooked: Function, original: Function) -> Function:
        def pre_forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not self._timeline.is_routine:
                return hooked(model, *args, **kwargs)
            gradients, clock, syncs = self._gradients, self._clock, model.require_backward_grad_sync
            if gradients is None or gradients.model() is not model or clock.bucket != WORK or not is_grad_enabled():
                return hooked(model, *args, **kwargs)
            self._inputs.preparing_seconds += clock.since_switch()
            if gradients.ranks > 1:
                self._batches.will_sync = syncs
            if syncs and gradients not in self._traffic.expected:
                self._traffic.expected.append(gradients)
            return original(model, *args, **kwargs)

        return pre_forward

    def _around_backward(self, hooked: Function, original: Function) -> Function:
        queue_callback = Variable._execution_engine.queue_callback

        def at_first_node(_gradient: object) -> None:
            if not is_dynamo_compiling() and self._in_backward:
                queue_callback(at_own_end)

        def at_own_end() -> None:
            clock = self._clock
            try:
                if clock.bucket == BACKWARD:
                    for gradients in self._traffic.expected:
                        if (group := gradients.group()) is not None:
                            self._groups.update(group)
                    clock.switch(WAIT, BACKWARD)
                    clock.slot.live[Live.OPERATION] = _REDUCTION
            except Exception as error:
                self._hook.fail(error)

        # `register_prehook` builds a handle in Python, which costs more than all the rest of a pass. So the hook is put
        # on this empty tensor, and each root node is given that tensor's hooks. It drops them when its graph is freed.
        self._carrier = torch.empty(0, device="cpu")
        self._carrier._backward_hooks = {0: at_first_node}

        def run_backward(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not self._timeline.is_routine:
                return hooked(*args, **kwargs)
            timeline, clock, batches = self._timeline, self._clock, self._batches
            device, size = clock.device, batches.size
            try:
                # The arguments are the roots, their gradients, and whether to keep the graph, as `backward` gives them.
                is_usual = (
                    clock.bucket == WORK
                    and batches.backward_passes < batches.last_passes  # The checks must see skipped updates.
                    and len(args) == 5
                    and not args[2]
                    and kwargs.get("accumulate_grad")
                    and get_ident() == timeline.thread
                    and args[0]
                    and type(loss := args[0][0]) is Tensor
                    and (device is None or not cuda.is_capturing())
                )
                if is_usual and size is not None:
                    if device is not None:
                        device.follow_stream()
                    clock.switch_from(FORWARD, BACKWARD, BACKWARD)
                    clock.move(FETCH, DATA)
                    total = batches.step_size
                    if total is not NOTHING:
                        size = total[0] + size[0], total[1] + size[1], total[2] + size[2]
                    batches.step_size, batches.source, timeline.passed_backward = size, None, True
                    batches.backward_passes += 1
                    if batches.will_sync:
                        batches.will_sync = False
                        batches.synced_passes += 1
                    # The checks have nothing to do for a finite loss. On a GPU only they can read it.
                    if device is not None or not loss.is_cpu or loss.ndim or (value := loss.tolist()) - value:
                        checks = self._context.checks
                        checks.see_backward(loss)
                        timeline.is_routine &= not (checks.losses.first_step or checks.data.wanted)
                    if self._waits and (node := loss.grad_fn) is not None:
                        node._register_hook_dict(self._carrier)
            except Exception as error:
                self._hook.fail(error)
                is_usual = False
            if not is_usual:
                return hooked(*args, **kwargs)
            self._in_backward = True
            try:
                return original(*args, **kwargs)
            finally:
                self._in_backward = False
                try:
                    clock.slot.live[Live.OPERATION] = 0
                    self._traffic.count_gradients()
                    if timeline.is_routine:
                        clock.switch(GAP, OTHER)
                    else:
                        timeline.end_backward()
                except Exception as error:
                    self._hook.fail(error)

        return run_backward


@lru_cache(maxsize=1)  # A process has one context.
def routine_of(context: HookContext) -> Routine:
    return Routine(context)
