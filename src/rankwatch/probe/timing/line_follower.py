"""Follows the lines of the script's training loop, and counts the time in the statements that make a batch as `data`.

It first searches for the step's first call of a model with gradients on. The stack at that call, and the source of
its functions, show which statements make the model's inputs. From then on it follows the lines of those functions.
Nothing is attached to the model, and no other function is slowed. `hooks/batch_sources.py` decides when it runs.
"""

import sys
from traceback import walk_stack
from types import CodeType, FrameType
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from rankwatch.base.frames import Lines
from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook
from rankwatch.probe.timing.batch_size import batch_size, is_traced
from rankwatch.probe.timing.batches import graph_nodes
from rankwatch.probe.timing.call_path import UNRELATED, CallPath, Place, Role, Statement
from rankwatch.probe.timing.line_events import line_events

# Between two forward passes, allow this many events for each second of a step, and at least the minimum. An event costs
# one to three microseconds.
EVENTS_PER_SECOND, MIN_EVENTS = 10_000, 300
# Without DDP or FSDP, only the lines show where forward begins. So the allowance is this many times larger.
UNWRAPPED_FACTOR = 300
# A forward pass is costly if the events before it exceed both this many times the usual allowance, and this number.
COSTLY_FACTOR, COSTLY_EVENTS = 1.5, 1000
IDLE_LINES = 32  # More lines in a row that give the model nothing are a loop, as over collectives or parameters.
STACK_WALK_EVENTS = 100  # What it costs to walk the stack.

_MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
# A run of lines that give the model nothing: the statement before it, and the step's backward passes until then.
_Stretch = tuple[Statement, int]


class LineFollower:
    def __init__(self, context: HookContext, hook: Hook) -> None:
        self._context, self._hook = context, hook
        self.lines = line_events(hook.guarded(self._on_line), hook.guarded(self._on_entry), hook.guarded(self._overrun))
        self.lines.entries = {_MODULE_CALL}
        self.reset()

    def reset(self) -> None:
        self.lines.stop()
        self._timeline, self._inputs = self._context.timeline, self._context.inputs
        self._inputs.feeds_forward = self._hook.guarded(self._feeds_forward)
        self.path: CallPath | None = None  # None until a search has found the model.
        self.costly_passes = 0  # In a row.
        self._computing: set[Place] = set()
        self._data_lines: list[Lines] = []
        self._model = 0  # The id of the module that was last called.
        self._statement = UNRELATED
        self._last_call = UNRELATED  # The statement that last called the model in this step.
        self._owner = 0  # The id of the frame that is running a `FETCH` statement.
        self._work_before = (0, 0)  # Graph nodes and generations when the statement began.
        self._has_fetched = self._has_called = False
        self._allowance = self._allowance_given = MIN_EVENTS
        self._idle_lines, self._last_active = 0, UNRELATED  # The lines since the last statement that has a role.
        self._stretch: _Stretch | None = None  # The one under way, once it is `IDLE_LINES` long.
        self._ends_step: dict[_Stretch, int | None] = {}  # The step's backward passes, or None if it doesn't always.

    def see_dynamo(self, eval_frame: Any) -> None:
        """Treat a compiled function as a model. Whatever runs inside it is never followed."""
        inner = eval_frame._TorchDynamoContext.__call__.__code__.co_consts
        wrappers = {code for code in inner if isinstance(code, CodeType) and code.co_name in ("compile_wrapper", "_fn")}
        self.lines.entries = {_MODULE_CALL, *wrappers}

    def search(self, allowance: int) -> None:
        """Forget the path, and look for the model's call among at most this many calls."""
        self.path, self.lines.allowance = None, allowance
        self._ends_step.clear()
        self.lines.start(())

    def follow(self) -> None:
        """Start following, or go on after a pause."""
        self._inputs.on_forward = None
        self._statement, self._owner = UNRELATED, 0
        self._renew_allowance()
        if self.path is not None:
            self.path.locate(sys._getframe(1))
            self.lines.start(self.path.callers)

    def end_step(self, step_seconds: float | None) -> bool:
        """Report any new lines that make batches. Returns whether the model's call was seen since the last time."""
        self._allowance = max(MIN_EVENTS, int((step_seconds or 0) * EVENTS_PER_SECOND))
        self._inputs.repeats_batch, self._last_call = False, UNRELATED
        if self.path is not None and self.path.has_changed:
            before, self._data_lines = self._data_lines, self.path.data_lines()
            self._context.report_data_lines(self._data_lines, before)
        self._end_stretch(self._timeline.batches.last_passes)
        has_called, self._has_called = self._has_called, False
        return has_called

    def _renew_allowance(self) -> None:
        self.lines.allowance = self._allowance * (1 if self._inputs.is_wrapped else UNWRAPPED_FACTOR)
        self._allowance_given = self.lines.allowance

    def _overrun(self) -> None:
        """Too many lines ran. Under a wrapper, a fetch goes on unfollowed until the forward pass begins."""
        if self.path is None:
            return
        if self._inputs.is_wrapped:
            self._inputs.on_forward = self._hook.guarded(self._follow_from_forward)
        else:
            self.costly_passes += 1
            self._inputs.end_making()

    def _follow_from_forward(self) -> None:
        self._has_called = True
        self.follow()

    def _on_entry(self, frame: FrameType) -> None:
        """A module or a compiled function is being called."""
        if is_traced():
            return
        names = frame.f_locals
        inputs = names["args"] or names["kwargs"]
        if frame.f_code is _MODULE_CALL:
            module = names["self"]
            if id(module) != self._model and next(torch.nn.Module.parameters(module), None) is None:
                return  # A transform, or a loss.
            self._model = id(module)
        elif batch_size(inputs) is None:
            return
        if self.path is None and not self._learn(frame):
            return
        self.lines.await_entry(False)
        last, self._last_call = self._last_call, self._statement
        self._inputs.repeats_batch = not self._has_fetched and last not in (UNRELATED, self._statement)
        is_new, self._has_fetched = self._has_fetched and not self._statement.is_recurrent, False
        self._statement, self._has_called = UNRELATED, True
        # If the script calls DDP's `forward` directly, the first module comes after DDP's hook has seen the batch.
        if DistributedDataParallel._active_ddp_module is None:
            self._inputs.see_model(inputs, is_new=is_new)
        is_costly = self._allowance_given - self.lines.allowance > max(COSTLY_FACTOR * self._allowance, COSTLY_EVENTS)
        self.costly_passes = self.costly_passes + 1 if is_costly else 0
        self._renew_allowance()

    def _learn(self, frame: FrameType) -> bool:
        """In a search: begin to follow if this call is the forward pass, or else note the lines that led to it."""
        if not (torch.is_grad_enabled() and self._timeline.is_in_script()):
            self.lines.allowance -= STACK_WALK_EVENTS
            self._computing.update((outer.f_code, line) for outer, line in walk_stack(frame))
            return False
        caller = frame.f_back
        while caller is not None and caller.f_code.co_name == "__call__" and _is_module_method(caller):
            caller = caller.f_back
        if caller is None:
            return False
        self.path = path = CallPath(caller, self._computing)
        innermost = path.callers[caller.f_code]
        path.read(innermost)
        if innermost.needs is None and not self._timeline.batches.last_claimed:
            self._context.say_once(
                "no-source",
                f"can't read the source of {caller.f_code.co_filename}, so making the batches counts as other. "
                'Wrap it in rankwatch.section("data").',
            )
        self.follow()
        self._statement = path.read(innermost).get(caller.f_lineno, UNRELATED)
        return True

    def _on_line(self, frame: FrameType) -> None:
        path, owner = self.path, self._owner
        caller = path.callers.get(frame.f_code) if path else None
        if path is None or caller is None:
            return
        if owner and owner != id(frame) and any(id(outer) == owner for outer, _ in walk_stack(frame)):
            return  # A fetch is running a function that is on the path too, such as a decorator.
        statements, line, instruction = caller.statements or path.read(caller), frame.f_lineno, frame.f_lasti
        statement = statements.get(line, UNRELATED)
        continues = statement is statements.get(caller.line) and instruction > caller.instruction
        caller.line, caller.instruction = line, instruction
        if statement is self._statement is UNRELATED:
            self._idle_lines += 1
            if self._idle_lines == IDLE_LINES:
                self._begin_stretch()
        elif not continues:
            self._enter(statement)
            self._owner = id(frame) if statement.role is Role.FETCH else 0

    def _begin_stretch(self) -> None:
        """Skip the rest of the step's lines, if the last time that the loop got here none of them mattered."""
        self._stretch = self._last_active, self._timeline.batches.backward_passes
        if self._has_called and self._ends_step.get(self._stretch) is not None:
            self.lines.stop()

    def _end_stretch(self, passes: int | None) -> None:
        """At the step's end, with its number of backward passes, or with None at a statement that has a role."""
        stretch, self._stretch, self._idle_lines = self._stretch, None, 0
        if stretch is not None and self._ends_step.setdefault(stretch, passes) != passes:
            self._ends_step[stretch] = None

    def _enter(self, statement: Statement) -> None:
        previous, self._statement = self._statement, statement
        if statement is not UNRELATED:
            self._end_stretch(None)
            self._last_active = statement
        if previous.fetches:
            if self._work_before != (graph_nodes(), self._inputs.generations):  # It ran a model after all.
                previous.fetches = False
                previous.role = Role.COMPUTE if previous.role is Role.FETCH else previous.role
                self._inputs.end_making(was_forward=True)
                if self.path is not None:
                    self.path.has_changed = True
            elif not statement.fetches:
                self._inputs.end_making()
        if statement.fetches:
            self._has_fetched = True
            self._work_before = graph_nodes(), self._inputs.generations
            self._inputs.begin_making()
        elif statement.role is Role.COMPUTE:
            self._inputs.begin_computing()
        self.lines.await_entry(statement.calls_model)

    def _feeds_forward(self) -> bool:
        """Whether the code that is running may give the forward pass an input. True if that isn't known."""
        path = self.path
        if path is None or not self.lines.running:
            return True
        callers = ((path.callers.get(frame.f_code), line) for frame, line in walk_stack(sys._getframe(1)))
        running = (caller.statements.get(line, UNRELATED) for caller, line in callers if caller and caller.statements)
        return any(each.calls_model or each.role in (Role.FETCH, Role.COMPUTE) for each in running)


def _is_module_method(frame: FrameType) -> bool:
    """Whether this `__call__` only passes its arguments on, as that of a compiled module does."""
    code = frame.f_code
    return code.co_varnames[:3] == ("self", "args", "kwargs") and code.co_argcount == 1
