"""Times optimizers, reads their learning rates, and ends a step when the main one returns."""

import functools
import inspect
import math
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from rankwatch.probe import cuda
from rankwatch.probe.context import HookContext
from rankwatch.probe.dynamo import run_uncompiled
from rankwatch.probe.guard import Hook
from rankwatch.probe.timing.buckets import EVAL, OPTIMIZER
from rankwatch.probe.timing.timeline import STEP_WRAPPER, Resume, Timeline, optimizer_depth
from rankwatch.schema.slot import MAX_RATES

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def install(context: HookContext, hook: Hook) -> None:
    hooks = _Optimizers(context, hook)
    register_optimizer_step_pre_hook(hook.guarded(hooks.before))
    register_optimizer_step_post_hook(hook.guarded(hooks.after))
    hook.bracket(
        Optimizer, "_patch_step_function", lambda args, _: type(args[0]), lambda kind, _: _keep_hooks_eager(kind)
    )
    _keep_hooks_eager(Optimizer)


def _keep_hooks_eager(kind: Any) -> None:
    """Keep the step hooks of torch's own optimizers out of `torch.compile`. Traced by Dynamo, they would do nothing.

    Those optimizers break the graph anyway, so their `step` wrapper gets its own copy of its code, which isn't
    compiled. A custom optimizer is left alone, since it may be compiled with `fullgraph`.
    """
    step = kind.step
    if getattr(step, "__code__", None) is STEP_WRAPPER and inspect.unwrap(step).__module__.startswith("torch.optim."):
        step.__code__ = STEP_WRAPPER.replace()
        run_uncompiled(step.__code__)
    for subclass in kind.__subclasses__():
        _keep_hooks_eager(subclass)


@dataclass(slots=True)
class _KnownOptimizer:
    name: str
    optimizer: ref[Optimizer]
    positions: list[int] = field(default_factory=list)  # Where each parameter group's rate goes in a step record.
    last_step: int = -1  # The job's step in which it last ran.


class _Closure:
    """Wraps the closure given to `step`, so that its forward and backward passes aren't timed as optimizer."""

    def __init__(self, closure: Callable[..., Any], enter: Callable[[], object], leave: Callable[[], object]) -> None:
        self._closure, self._enter, self._leave = closure, enter, leave

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._enter()
        try:
            return self._closure(*args, **kwargs)
        finally:
            self._leave()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._closure, name)


class _Optimizers:
    """Follows every optimizer's `step`. Only the main optimizer ends a training step.

    The main one is the first to step. Another takes over if it steps twice while the main one doesn't.
    """

    def __init__(self, context: HookContext, hook: Hook) -> None:
        self._context = context
        self._enter_closure = hook.guarded(lambda: context.timeline.return_to_script())
        self._leave_closure = hook.guarded(lambda: context.timeline.begin_optimizer())
        self._start(context.timeline)

    def _start(self, timeline: Timeline) -> None:
        """Forget all optimizers. It is called again after a fork, which replaces the timeline."""
        self._timeline = timeline
        self._known: WeakKeyDictionary[Optimizer, _KnownOptimizer] = WeakKeyDictionary()
        self._main: _KnownOptimizer | None = None
        self._depth = 0  # ZeRO and subclasses nest one step in another.
        self._resume: Resume | None = None

    def before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        context = self._context
        if context.timeline is not self._timeline:
            self._start(context.timeline)
        timeline, main = self._timeline, self._main
        clock = timeline.clock
        if clock.bucket == EVAL or cuda.is_capturing():  # CUDA graph capture only records the step.
            return None
        if clock.bucket == OPTIMIZER:
            self._depth = optimizer_depth()
            if self._depth > 1:
                return None
            timeline.return_to_script()  # The previous call of `step` raised, so its `after` never ran.
        if not context.joined:
            context.join()
        if (main is None or main.optimizer() is not optimizer) and context.info.world_size > 1:
            context.checks.see_optimizer(optimizer)
        self._depth = 1
        self._resume = timeline.begin_optimizer()
        if kwargs and callable(closure := kwargs.get("closure")):
            return args, kwargs | {"closure": _Closure(closure, self._enter_closure, self._leave_closure)}
        if len(args) > 1 and isinstance(args[1], types.FunctionType | types.MethodType | functools.partial):
            return (args[0], _Closure(args[1], self._enter_closure, self._leave_closure), *args[2:]), kwargs
        return None

    def after(self, optimizer: Optimizer, _args: object, _kwargs: object) -> None:
        if self._depth != 1:
            self._depth = max(self._depth - 1, 0)
            return
        self._depth = 0
        timeline = self._timeline
        known = self._known.get(optimizer) or self._register(optimizer)
        self._read_rates(optimizer, known)
        if self._resume is None:
            timeline.return_to_script()
        else:
            timeline.resume(self._resume)
        if known is not self._main and (self._main is None or known.last_step == timeline.steps):
            self._make_main(optimizer, known)
        known.last_step = timeline.steps
        if known is self._main and not timeline.ended_by_hand:
            timeline.end_step()

    def _register(self, optimizer: Optimizer) -> _KnownOptimizer:
        """Name a new optimizer after its class. If the main one has been discarded, this one can become the main."""
        taken = {known.name for known in self._known.values()}
        name = base = type(optimizer).__name__
        number = 1
        while name in taken:
            number += 1
            name = f"{base}-{number}"
        if self._main is not None and self._main.name not in taken:
            self._main = None
        self._known[optimizer] = _KnownOptimizer(name, ref(optimizer))
        return self._known[optimizer]

    def _make_main(self, optimizer: Optimizer, known: _KnownOptimizer) -> None:
        self._main = known
        context = self._context
        context.checks.see_main_optimizer(known.name, optimizer)
        for group in optimizer.param_groups[:1]:
            for parameter in group["params"][:1]:
                context.note_device(parameter)
        if not context.timeline.steps:
            context.topology.see_parameters(optimizer)

    def _read_rates(self, optimizer: Optimizer, known: _KnownOptimizer) -> None:
        groups = optimizer.param_groups
        if len(groups) > len(known.positions):
            self._place_rates(known, len(groups))
        rates = self._timeline.rates
        for group, position in zip(groups, known.positions, strict=False):
            if position < MAX_RATES:
                rate = group.get("lr")
                rates[position] = rate if type(rate) is float else self._unusual_rate(rate)

    def _unusual_rate(self, rate: Any) -> Any:
        """Read a learning rate that isn't a float, without waiting for the GPU. It is NaN if it can't be read."""
        if not isinstance(rate, torch.Tensor):
            return float(rate) if hasattr(rate, "__float__") else math.nan
        if rate.numel() != 1:
            return math.nan
        if rate.device.type == "cpu":
            return float(rate.detach())
        # The device clock reads the copy once it has completed.
        return rate.detach().to("cpu", non_blocking=True) if self._timeline.clock.device else math.nan

    def _place_rates(self, known: _KnownOptimizer, groups: int) -> None:
        """Give each new parameter group a position in the step record, or `MAX_RATES` if there is no room."""
        context = self._context
        labels = list(context.info.rate_labels)
        for group in range(len(known.positions), groups):
            label = (known.name, group)
            if label not in labels and len(labels) < MAX_RATES:
                labels.append(label)
                self._timeline.rates.append(math.nan)
            known.positions.append(labels.index(label) if label in labels else MAX_RATES)
        if known.positions[-1] == MAX_RATES:
            context.say_once("many-rates", f"only the first {MAX_RATES} parameter groups' learning rates are watched.")
        if len(labels) > len(context.info.rate_labels):
            context.update_info(rate_labels=tuple(labels))
