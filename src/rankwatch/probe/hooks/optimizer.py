"""Times optimizers, reads their learning rates, and ends a step when the main one has updated the model."""

import functools
import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, ref

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from rankwatch.probe import cuda
from rankwatch.probe.checks.weights import parameters_of
from rankwatch.probe.context import HookContext
from rankwatch.probe.dynamo import run_uncompiled
from rankwatch.probe.guard import Hook
from rankwatch.probe.routine import routine_of
from rankwatch.probe.timing.buckets import BACKWARD, EVAL, OPTIMIZER
from rankwatch.probe.timing.learning_rates import LearningRates
from rankwatch.probe.timing.timeline import STEP_WRAPPER, Resume, Timeline, optimizer_depth
from rankwatch.probe.timing.updates import Updates

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def install(context: HookContext, hook: Hook) -> None:
    hooks = _Optimizers(context, hook)
    before, after = routine_of(context).around_optimizer(hook.guarded(hooks.before), hook.guarded(hooks.after))
    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)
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
    rates: LearningRates
    last_update: int = -1  # The number of the update in which it last ran.
    main_updates: int = -1  # How many updates the main optimizer had taken part in by then.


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
    """Follows every optimizer's `step`. Only an update that includes the main optimizer ends a training step.

    The main one is the first to step. Another takes over if it makes two updates while the main one makes none.
    """

    def __init__(self, context: HookContext, hook: Hook) -> None:
        self._context, self._routine = context, routine_of(context)
        self._enter_closure = hook.guarded(lambda: context.timeline.return_to_script())
        self._leave_closure = hook.guarded(lambda: context.timeline.begin_optimizer())
        self._start(context.timeline)

    def _start(self, timeline: Timeline) -> None:
        """Forget all optimizers. It is called again after a fork, which replaces the timeline."""
        self._timeline = timeline
        self._known: WeakKeyDictionary[Optimizer, _KnownOptimizer] = WeakKeyDictionary()
        self._main: _KnownOptimizer | None = None
        self._updates = Updates(timeline)
        self._depth = 0  # ZeRO and subclasses nest one step in another.
        self._resume: Resume | None = None

    def before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        context = self._context
        if context.timeline is not self._timeline:
            self._start(context.timeline)
        timeline, main = self._timeline, self._main
        clock, timeline.is_routine = timeline.clock, False
        if clock.bucket == EVAL or cuda.is_capturing():  # CUDA graph capture only records the step.
            return None
        if clock.bucket == OPTIMIZER:
            self._depth = optimizer_depth()
            if self._depth > 1:
                return None
            timeline.return_to_script()  # The previous call of `step` raised, so its `after` never ran.
        if timeline.on_training is not None:
            timeline.on_training()
        if not context.joined:
            context.join()
        if main is None or main.optimizer() is not optimizer:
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
        updates, resume, groups = self._updates, self._resume, optimizer.param_groups
        updates.begin_call(groups)
        is_first_call = known.last_update != updates.number
        known.rates.read(groups, is_first_call)
        if resume is None:
            timeline.return_to_script()
        else:
            timeline.resume(resume)
        if known is not self._main and (
            self._main is None or (is_first_call and known.main_updates == updates.main_updates)
        ):
            self._make_main(optimizer, known)
        updates.end_call(known is self._main, resume is not None and resume[1] == BACKWARD)
        known.last_update, known.main_updates = updates.number, updates.main_updates
        if resume is None and known is self._main:
            self._routine.consider(optimizer, updates, known.rates)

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
        self._known[optimizer] = _KnownOptimizer(name, ref(optimizer), LearningRates(self._context, name))
        for on_optimizer in self._context.on_optimizer:
            on_optimizer(optimizer)
        return self._known[optimizer]

    def _make_main(self, optimizer: Optimizer, known: _KnownOptimizer) -> None:
        self._main = known
        context = self._context
        context.checks.see_main_optimizer(known.name, optimizer)
        for group in optimizer.param_groups[:1]:
            for parameter in group["params"][:1]:
                context.note_device(parameter)
        if not context.timeline.steps:
            context.topology.see_parameters(parameters_of(optimizer))
