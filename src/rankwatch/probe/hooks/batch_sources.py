"""Times the code that makes the batches where no `DataLoader` does, and reads their size from the model's input.

It first searches for the step's first call of a model with gradients on. The stack at that call, and the source of
its functions, show which statements make the model's inputs. From then on it follows the lines of those functions,
and counts the time in those statements as `data`. Nothing is attached to the model, and no other function is slowed.
"""

import atexit
import sys
from threading import get_ident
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
from rankwatch.probe.timing.strides import next_multiple, stride_for
from rankwatch.probe.timing.timeline import NEVER

# Between two forward passes, allow this many events for each second of a step, and at least the minimum. An event costs
# one to three microseconds.
EVENTS_PER_SECOND, MIN_EVENTS = 10_000, 300
# Without DDP or FSDP, only the lines show where forward begins. So they are followed far beyond the allowance, and
# given up only after this many forward passes in a row that took more than both the factor and the events here.
UNWRAPPED_FACTOR, COSTLY_FACTOR, COSTLY_EVENTS, MAX_COSTLY_PASSES = 300, 1.5, 1000, 8
IDLE_LINES = 32  # More lines in a row that give the model nothing are a loop, as over collectives or parameters.
# The most calls to search through. The first search begins as the optimizer is built, so it may run into other setup.
FIRST_SEARCH_EVENTS, SEARCH_EVENTS = 100_000, 2_000_000
STACK_WALK_EVENTS = 100  # What it costs to walk the stack.
MAX_MISSES = 3  # Searches that find no model, or steps that don't call it. Each search waits 4 times longer.
MIN_STEP_SECONDS = 0.005  # Following costs some tens of microseconds a step, which is over 1% of a shorter one.
REVIEW_STEPS, REVIEW_SECONDS = 8, 0.25  # The least time between looks at whether to begin following a job.
PREPARING_SHARE = 0.1  # Follow a job with a `DataLoader` if this much of a step lies between the fetch and the model.

_MODULE_CALL = torch.nn.Module._wrapped_call_impl.__code__
# A run of lines that give the model nothing: the statement before it, and the step's backward passes until then.
_Stretch = tuple[Statement, int]


def install(context: HookContext, hook: Hook) -> None:
    follower = _Follower(context, hook)
    hook.bracket(torch.optim.Optimizer, "add_param_group", lambda *_: True, lambda *_: follower.see_optimizer())
    hook.bracket(torch.utils.data.DataLoader, "__init__", lambda *_: follower.see_loader())
    hook.bracket(torch.utils.data.DataLoader, "_get_iterator", lambda *_: follower.see_loader())
    context.when_imported("torch._dynamo.eval_frame", hook, follower.see_dynamo)
    context.full_steps.append(follower.next_step)
    context.on_fork.append(follower.reset)
    context.on_close.append(lambda _failed: follower.lines.stop())
    atexit.register(follower.lines.stop)


class _Follower:
    def __init__(self, context: HookContext, hook: Hook) -> None:
        self._context, self._hook = context, hook
        self.lines = line_events(hook.guarded(self._on_line), hook.guarded(self._on_entry), hook.guarded(self._overrun))
        self.lines.entries = {_MODULE_CALL}
        self.reset()

    def reset(self) -> None:
        self.lines.stop()
        timeline = self._timeline = self._context.timeline
        self._inputs = self._context.inputs
        timeline.review, timeline.review_at = self._hook.guarded(self._review), 1
        self._inputs.feeds_forward = self._hook.guarded(self._feeds_forward)
        self._inputs.on_first_rollout = self._hook.guarded(self._search_early)
        self._path: CallPath | None = None
        self._computing: set[Place] = set()
        self._data_lines: list[Lines] = []
        self._model = 0  # The id of the module that was last called.
        self._statement = UNRELATED
        self._last_call = UNRELATED  # The statement that last called the model in this step.
        self._owner = 0  # The id of the frame that is running a `FETCH` statement.
        self._work_before = (0, 0)  # Graph nodes and generations when the statement began.
        self._has_fetched = self._has_called = self._has_loader = self._prepares = self._follows = False
        self._searches = self._search_at = self._misses = self._costly_passes = 0
        self._reviewed = (0, 0.0)  # The step and the time.
        self._allowance = self._allowance_given = MIN_EVENTS
        self._idle_lines, self._last_active = 0, UNRELATED  # The lines since the last statement that has a role.
        self._stretch: _Stretch | None = None  # The one under way, once it is `IDLE_LINES` long.
        self._ends_step: dict[_Stretch, int | None] = {}  # The step's backward passes, or None if it doesn't always.

    def see_dynamo(self, eval_frame: Any) -> None:
        """Treat a compiled function as a model. Whatever runs inside it is never followed."""
        inner = eval_frame._TorchDynamoContext.__call__.__code__.co_consts
        wrappers = {code for code in inner if isinstance(code, CodeType) and code.co_name in ("compile_wrapper", "_fn")}
        self.lines.entries = {_MODULE_CALL, *wrappers}

    def next_step(self) -> int:
        return self._timeline.steps + 1 if self._follows else NEVER

    def see_optimizer(self) -> None:
        if not self._has_loader:
            self._search_early()

    def see_loader(self) -> None:
        self._has_loader = True
        if self._path is None and not self._timeline.steps and get_ident() == self._timeline.thread:
            self.lines.stop()

    def _search_early(self) -> None:
        """Search before the first step has ended, so that its samples are counted too."""
        if self._path is None and not self._timeline.steps and get_ident() == self._timeline.thread:
            self._search(FIRST_SEARCH_EVENTS)

    def _search(self, allowance: int) -> None:
        self._path, self.lines.allowance = None, allowance
        self._ends_step.clear()
        self.lines.start(())

    def _follow(self) -> None:
        """Start following, or go on after a pause."""
        self._inputs.on_forward = None
        self._statement, self._owner = UNRELATED, 0
        self._renew_allowance()
        if self._path is not None:
            self._path.locate(sys._getframe(1))
            self.lines.start(self._path.callers)

    def _renew_allowance(self) -> None:
        self.lines.allowance = self._allowance * (1 if self._inputs.is_wrapped else UNWRAPPED_FACTOR)
        self._allowance_given = self.lines.allowance

    def _review(self) -> None:
        """After a step: decide whether to follow the next one, and recover if this one was lost."""
        timeline = self._timeline
        if timeline.on_training is not None:  # A search looks for a call with gradients on, which inference lacks.
            timeline.review_at = REVIEW_STEPS
            if timeline.steps >= REVIEW_STEPS:
                self._give_up("in a job with no optimizer")
            return
        (step, at), self._reviewed = self._reviewed, (timeline.steps, timeline.clock.at)
        seconds = timeline.clock.at - at if 0 < step < timeline.steps else None
        step_seconds = seconds and seconds / (timeline.steps - step)
        self._allowance = max(MIN_EVENTS, int((step_seconds or 0) * EVENTS_PER_SECOND))
        if seconds and timeline.batches.preparing_seconds > PREPARING_SHARE * seconds:
            self._prepares = True
        timeline.batches.preparing_seconds, self._inputs.repeats_batch, self._last_call = 0.0, False, UNRELATED
        if self._path is not None and self._path.has_changed:
            before, self._data_lines = self._data_lines, self._path.data_lines()
            self._context.report_data_lines(self._data_lines, before)
        self._end_stretch(timeline.batches.last_passes)
        has_called, self._has_called = self._has_called, False
        is_wanted = self._follows = self._is_wanted(step_seconds)
        timeline.is_routine &= not is_wanted
        stride = max(stride_for(REVIEW_SECONDS, step_seconds or REVIEW_SECONDS), REVIEW_STEPS)
        timeline.review_at = next_multiple(timeline.steps, 1 if is_wanted else stride)
        self._misses = 0 if has_called else self._misses + is_wanted
        is_intact = is_wanted and self.lines.is_intact()
        has_moved = self._misses >= (1 if is_intact else MAX_MISSES)  # The script has gone on to another loop.
        if not is_wanted:
            self.lines.stop()
            self._inputs.on_forward = None
        elif self._costly_passes >= MAX_COSTLY_PASSES:
            self._give_up("following its lines would slow it")
        elif self._path is not None and (not has_moved or timeline.steps < self._search_at):
            if not is_intact:
                self._follow()
        elif self._path is None and self._searches == MAX_MISSES:
            self._give_up("no call of a module was seen, or Python can't be traced here")
        elif timeline.steps >= self._search_at:
            self._search_at = timeline.steps + 4**self._searches
            self._searches += 1
            self._search(SEARCH_EVENTS)
        else:
            self.lines.stop()

    def _is_wanted(self, step_seconds: float | None) -> bool:
        batches = self._timeline.batches
        if not batches.last_passes:
            return False
        if not self._inputs.is_wrapped:  # Then nothing else sees the model's input.
            return not batches.last_claimed or batches.needs_inputs
        is_long = step_seconds is None or step_seconds >= MIN_STEP_SECONDS
        return is_long and (not batches.last_claimed or self._prepares)

    def _give_up(self, reason: str) -> None:
        timeline = self._timeline
        self.lines.stop()
        timeline.review_at, self._follows = NEVER, False
        if not timeline.batches.last_claimed and "data" not in self._context.info.sections:
            has_size = self._inputs.is_wrapped or timeline.on_training is not None
            count = "" if has_size else ", and report its size with rankwatch.count()"
            self._context.say_once(
                "unseen-batches",
                f"can't time the code that makes the batches ({reason}), so it counts as forward or other. "
                f'Wrap it in rankwatch.section("data"){count}.',
            )

    def _overrun(self) -> None:
        """Too many lines ran. Under a wrapper, a fetch goes on unfollowed until the forward pass begins."""
        if self._path is None:
            return
        if self._inputs.is_wrapped:
            self._inputs.on_forward = self._hook.guarded(self._follow_from_forward)
        else:
            self._costly_passes += 1
            self._inputs.end_making()

    def _follow_from_forward(self) -> None:
        self._has_called = True
        self._follow()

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
        if self._path is None and not self._learn(frame):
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
        self._costly_passes = self._costly_passes + 1 if is_costly else 0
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
        self._path = path = CallPath(caller, self._computing)
        innermost = path.callers[caller.f_code]
        path.read(innermost)
        if innermost.needs is None and not self._timeline.batches.last_claimed:
            self._context.say_once(
                "no-source",
                f"can't read the source of {caller.f_code.co_filename}, so making the batches counts as other. "
                'Wrap it in rankwatch.section("data").',
            )
        self._follow()
        self._statement = path.read(innermost).get(caller.f_lineno, UNRELATED)
        return True

    def _on_line(self, frame: FrameType) -> None:
        path, owner = self._path, self._owner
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
                if self._path is not None:
                    self._path.has_changed = True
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
        path = self._path
        if path is None or not self.lines.running:
            return True
        callers = ((path.callers.get(frame.f_code), line) for frame, line in walk_stack(sys._getframe(1)))
        running = (caller.statements.get(line, UNRELATED) for caller, line in callers if caller and caller.statements)
        return any(each.calls_model or each.role in (Role.FETCH, Role.COMPUTE) for each in running)


def _is_module_method(frame: FrameType) -> bool:
    """Whether this `__call__` only passes its arguments on, as that of a compiled module does."""
    code = frame.f_code
    return code.co_varnames[:3] == ("self", "args", "kwargs") and code.co_argcount == 1
