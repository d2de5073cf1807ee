"""Gives steps to a job that has no optimizer, such as batch inference or an evaluation. There a step is a batch.

Every process starts out as such a job. It becomes a training job for good when it builds an optimizer, runs a backward
pass or calls `rankwatch.step()`. Any steps until then were an evaluation before training, and are withdrawn.

Until then, calls of a model are seen through `Module._compiled_call_impl`, which torch calls in place of a module if it
is set. A global forward hook would slow every layer and make Dynamo warn, and Dynamo and FX would keep a patched
`__call__` for good.
"""

import math
import sys
from functools import partial
from threading import get_ident
from typing import Any
from weakref import finalize

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.data import dataloader

from rankwatch.probe import cuda
from rankwatch.probe.checks.parameter_index import instances_of
from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook
from rankwatch.probe.hooks.backward import was_built
from rankwatch.probe.timing.batch_size import batch_size, is_traced
from rankwatch.probe.timing.batches import MODEL_INPUT
from rankwatch.probe.timing.buckets import (
    COUNT,
    DATA,
    EXIT,
    FORWARD,
    GAP,
    GENERATE,
    OTHER,
    PARKED,
    ROLLOUT,
    STARTUP,
    WORK,
)
from rankwatch.schema.slot import Live

STEPS_TO_JOIN = 8  # A process with no launcher or process group is a job after this many. Fewer may be a trial.
_IN_SCRIPT = (WORK, GAP, STARTUP)
_MODULE_CALL = Module._wrapped_call_impl.__code__


def install(context: HookContext, hook: Hook) -> None:
    inference = _Inference(context, hook)
    # Each new optimizer calls this method.
    hook.bracket(Optimizer, "_patch_step_function", lambda *_: inference.stop(rewinds=True))
    hook.bracket(dataloader._BaseDataLoaderIter, "__init__", inference.see_iterator)
    hook.bracket(Module, "compile", lambda args, _: args[0], inference.see_compiled)
    context.on_fork.append(inference.start_in_child)


class _Inference:
    def __init__(self, context: HookContext, hook: Hook) -> None:
        self._context, self._hook = context, hook
        self._before, self._after = hook.guarded(self._begin_call), hook.guarded(self._end_call)
        self._stop, self._end_step = hook.guarded(self.stop), hook.guarded(self._end_batch)
        self._built_before = was_built(Optimizer)
        self._on = True
        self._start()
        Module._compiled_call_impl = self  # type: ignore[assignment]

    def __get__(self, module: Module | None, _owner: type | None = None) -> Any:
        """Give `Module.__call__` a function to call in place of a module. Anyone else reads torch's default, None."""
        if is_dynamo_compiling() or module is None or sys._getframe(1).f_code is not _MODULE_CALL:
            return None
        if not self._in_call:
            return partial(self._call, module, module._call_impl)
        if (kind := type(module)) not in self._root_classes and get_ident() == self._context.timeline.thread:
            type.__setattr__(kind, "_compiled_call_impl", None)  # So that later calls of such layers cost nothing.
        return None

    def _start(self) -> None:
        self._in_call = False
        self._root_classes: set[type] = {torch.nn.Sequential}  # Those whose instances may be a whole model.
        self._called: set[int] = set()  # The ids of the models that this step has called.
        # The timeline's `check_at`. The model's first call saves it here, and it is put back if the job trains.
        self._check_at: float | None = None
        self._context.timeline.on_training = self._stop

    def start_in_child(self) -> None:
        if self._on:
            self._start()

    def stop(self, rewinds: bool = False) -> None:
        """The job trains. Leave torch's modules alone from here on, and withdraw any steps.

        With `rewinds`, a single call of the model was a trial and not the start of the first step.
        """
        if not self._on:
            return
        context, timeline = self._context, self._context.timeline
        self._on = False
        Module._compiled_call_impl = timeline.on_training = None
        if self._check_at is None:
            return
        timeline.check_at, timeline.due_step = self._check_at, None
        steps = timeline.steps
        if steps or (rewinds and timeline.batches.source == MODEL_INPUT):
            timeline.forget_steps()
        if steps:
            context.update_info(infers=False, withdrawn_steps=steps, device=None, profiled_steps=())

    def see_iterator(self, args: tuple[Any, ...], _kwargs: object) -> None:
        if self._on:
            finalize(args[0], self._hook.guarded(self._leave_loop)).atexit = False

    def see_compiled(self, module: Module, _result: object) -> None:
        """`Module.compile` gives the instance a `_compiled_call_impl` of its own, which hides the class's."""
        if self._on and (compiled := vars(module).get("_compiled_call_impl")) is not None:
            module._compiled_call_impl = partial(self._call, module, compiled)

    def _call(self, module: Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not self._on or self._in_call or not self._before(module, args or kwargs):
            return forward(*args, **kwargs)
        self._in_call = True
        try:
            result = forward(*args, **kwargs)
        finally:
            self._in_call = False
        self._after(module)
        return result

    def _begin_call(self, module: Module, inputs: object) -> bool:
        """Returns whether this is the script's call of a whole model."""
        timeline, kind = self._context.timeline, type(module)
        if get_ident() != timeline.thread:
            return False
        clock = timeline.clock
        if not (clock.bucket in _IN_SCRIPT or clock.bucket in (GENERATE, ROLLOUT)) or not _is_model(module):
            return False
        if cuda.is_capturing() or torch.compiler.is_compiling() or is_traced():
            return False
        if self._check_at is None and not self._meet(module):
            return False
        self._root_classes.add(kind)
        # With no loader, a step ends when a model is called again. So an encoder and a decoder make one step.
        if timeline.lacks_batch() and (id(module) in self._called or timeline.due_step is None):
            timeline.begin_forward(batch_size(inputs))
        elif clock.bucket not in _IN_SCRIPT and timeline.batches.source is None:
            timeline.batches.take(MODEL_INPUT, batch_size(inputs))  # A generation's first input is its prompts.
        if clock.bucket == WORK and clock.shown != FORWARD:
            clock.switch(WORK, FORWARD)
        return True

    def _meet(self, model: Module) -> bool:
        """At the first call of a model. Returns False if the script has an optimizer from before `init()`."""
        context = self._context
        if self._built_before and instances_of(Optimizer):
            self.stop()
            return False
        # The checks compare ranks that train the same weights.
        self._check_at, context.timeline.check_at = context.timeline.check_at, math.inf
        parameters = [each for each in model.parameters() if not torch.nn.parameter.is_lazy(each)]
        context.topology.see_parameters(parameters)
        for parameter in parameters[:1]:
            context.note_device(parameter)
        return True

    def _end_call(self, model: Module) -> None:
        timeline = self._context.timeline
        clock = timeline.clock
        if not self._on:  # The model trained inside its own call.
            return
        self._called.add(id(model))
        timeline.due_step = self._end_step
        if clock.bucket == WORK:
            # With no loader, nothing shows whether the script is still in its loop.
            clock.switch(WORK, OTHER if timeline.batches.source == MODEL_INPUT else FORWARD)
            if timeline.steps:
                clock.move(WORK, FORWARD)

    def _end_batch(self) -> None:
        """End the step, as the next batch begins or the process exits."""
        context, timeline = self._context, self._context.timeline
        clock = timeline.clock
        if clock.bucket == EXIT:
            clock.move(WORK, EXIT)  # What followed the last call of the model is in no step.
        else:
            clock.switch(GAP, OTHER)
        for bucket in range(PARKED, COUNT, 2):  # They would count as `eval`, which is a pause in training.
            clock.move(bucket, DATA)
            clock.move(bucket + 1, FORWARD)
        if not timeline.steps:
            context.update_info(infers=True)
        self._called.clear()
        timeline.end_step()
        if timeline.steps == STEPS_TO_JOIN:
            context.join()

    def _leave_loop(self) -> None:
        """A loader's iterator has been freed, as by `break`, so the rank is no longer in the middle of a batch."""
        timeline = self._context.timeline
        if self._on and timeline.steps and timeline.clock.bucket == WORK and get_ident() == timeline.thread:
            timeline.slot.live[Live.PHASE] = timeline.clock.shown = OTHER


def _is_model(module: Module) -> bool:
    """False for a loss, an activation or a transform, which have neither weights nor layers."""
    return bool(module._parameters or module._modules) or isinstance(module, torch.jit.ScriptModule)
