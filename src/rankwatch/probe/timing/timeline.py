"""Turns what the hooks see into phases and steps.

The hooks call the `begin_*` and `end_*` methods, which switch the clock between buckets (see `buckets.py`). A
phase that interrupts another, such as a wait, returns a `Resume` for going back to it.
"""

import sys
from collections.abc import Callable
from threading import get_ident
from time import monotonic
from traceback import walk_stack
from typing import Any

import torch

from rankwatch.probe import native
from rankwatch.probe.slot import SlotWriter
from rankwatch.probe.timing.batch_size import Size
from rankwatch.probe.timing.batches import MODEL_INPUT, NOTHING, Batches
from rankwatch.probe.timing.buckets import (
    BACKWARD,
    COUNT,
    DATA,
    EVAL,
    EXIT,
    FETCH,
    FORWARD,
    GAP,
    GENERATE,
    MAKING,
    OPTIMIZER,
    OTHER,
    SHOWN_AS,
    STARTUP,
    WAIT,
    WORK,
)
from rankwatch.probe.timing.clock import ELEMENTS, SAMPLES, TOKENS, Clock
from rankwatch.schema.slot import Live

# For each bucket, whether the script's own code is running. Only then does a fetch or a backward pass begin a phase.
# Inside another phase, such as a checkpoint, it is part of that phase.
_IN_SCRIPT = tuple(bucket in (WORK, GAP, STARTUP, MAKING) for bucket in range(COUNT))
# For each bucket, whether a fetch inside it is timed, and then goes back to it.
_AROUND_FETCH = tuple(bucket in (MAKING, DATA, GENERATE) for bucket in range(COUNT))
# For each bucket, the one that a wait inside it fills.
_WAITS_IN = tuple(bucket if bucket in (STARTUP, EXIT) else WAIT for bucket in range(COUNT))

CHORES_EVERY_SECONDS = 0.02  # Chores follow every step, but no more often than this, or they would slow tiny steps.
NEVER = 2**30 - 1  # A step that never comes. It is the largest integer that Python compares by its quickest path.
STEP_WRAPPER = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__

Resume = tuple[int, int]  # The bucket and the shown phase to go back to.


def optimizer_depth() -> int:
    """How many optimizers' steps this thread is inside."""
    return sum(frame.f_code == STEP_WRAPPER for frame, _ in walk_stack(sys._getframe()))


class Timeline(native.TimelineFields):
    def __init__(self, slot: SlotWriter, chores: Callable[[], object]) -> None:
        self.slot = slot
        self.clock = Clock(slot)
        self.batches = Batches(self.clock)
        self.thread = get_ident()
        self.steps = 0
        self.rates: list[Any] = []
        self.ended_by_hand = False  # Whether the script has called `rankwatch.step()`.
        self.exhausted_after: int | None = None  # The step after which a loader ran out, until the next epoch.
        self.wake_at = NEVER  # The step from which on the profiler is called.
        self.on_wake: Callable[[], object] = lambda: None
        self.check: Callable[[], object] = lambda: None
        self.check_at: float = 1  # The step after which `check` is next called.
        self.figures_at = 1  # The next step whose loss goes to `on_loss`, and after which `on_figures` is called.
        self.on_loss: Callable[[Any], object] = lambda _loss: None
        self.on_figures: Callable[[], object] = lambda: None
        self.is_routine = False  # Whether this step may take the short path of `routine.py`, as it has so far.
        self.passes = 0  # Goes up with each fetch, forward pass and backward pass that is seen.
        self.passes_at_update = -1  # Its value during the current update of the model.
        self.expects_gradients = False  # Whether a routine step has had a forward pass that `Traffic` hasn't noted.
        self.wants_input_size = True  # Whether `Inputs` should note the size of the next input of DDP or FSDP.
        self.passed_backward = False  # Whether this step has had a backward pass.
        # Ends the step as the next one begins. It is set while the step may be complete, but more calls may follow.
        self.due_step: Callable[[], object] | None = None
        self.due_after_backward = False  # Whether to call it as soon as the running backward pass returns.
        self.captured_backward = False  # Whether a CUDA graph holds a backward pass, whose replays can't be seen.
        self.on_training: Callable[[], object] | None = None  # Set for as long as the job may be one of inference.
        self.review: Callable[[], object] = lambda: None  # Decides whether to follow the script's lines.
        self.review_at = NEVER
        self._around_fetch: Resume | None = None
        self._work_shown = FORWARD  # The phase that work on the current batch shows.
        self._chores = chores
        self._chores_at = 0.0
        self.stated: list[float | None] | None = None  # The samples and tokens that the script has given for this step.
        self.last_size = NOTHING  # Of the last step, as read from its batches.

    def is_training_flow(self) -> bool:
        """Whether this is the training thread, or autograd's thread at work for it."""
        return get_ident() == self.thread or torch._C._current_graph_task_id() != -1

    def is_in_script(self) -> bool:
        """Whether this is the training thread, and the script's own code is running."""
        return _IN_SCRIPT[self.clock.bucket] and get_ident() == self.thread

    def begin_fetch(self) -> bool:
        """Begin `data`. Returns False if the fetch is on another thread, or is part of another phase."""
        clock = self.clock
        around = self.here() if _AROUND_FETCH[clock.bucket] else None
        if get_ident() != self.thread or not (_IN_SCRIPT[clock.bucket] or around or self._optimizer_raised()):
            return False
        self.begin_pass()
        self._around_fetch = around
        clock.end_gap(FETCH, DATA, OTHER)
        if self.batches.source is not None:
            self.batches.park()
        if clock.device is not None:
            clock.device.read()
        return True

    def end_fetch(self, source: int, size: Size | None) -> None:
        self._work_shown = shown = EVAL if self.batches.take(source, size) else FORWARD
        if self._around_fetch is None:
            self.clock.switch(WORK, shown)
        else:
            self.clock.switch(*self._around_fetch)

    def end_empty_fetch(self, source: int, *, exhausted: bool, is_new: bool = False) -> None:
        """End a call to a loader that gave no batch: it started an epoch, or ran out."""
        self.clock.switch(*self._around_fetch or (GAP, OTHER))
        self.batches.park_overhead(source, exhausted=exhausted, is_new=is_new)
        self.exhausted_after = self.steps if exhausted else None
        if exhausted and self.review_at != NEVER:  # The batches may come from elsewhere after this.
            self.review_at = self.steps + 1

    def lacks_batch(self) -> bool:
        """Whether a model that is called at this point has an input that came from no `DataLoader`."""
        return not self.batches.source and self.is_in_script()

    def begin_forward(self, size: Size | None) -> None:
        self.begin_pass()
        self._work_shown = FORWARD if torch.is_grad_enabled() else EVAL
        self.clock.end_gap(WORK, self._work_shown, OTHER)
        self.batches.park()
        self.batches.take(MODEL_INPUT, size)

    def begin_backward(self) -> bool:
        """Begin `backward`. Returns False if the pass is nested in another, or is part of another phase."""
        clock = self.clock
        if not (_IN_SCRIPT[clock.bucket] or self._optimizer_raised()):
            return False
        self.thread = get_ident()
        self.begin_pass()
        self.passed_backward = True
        if clock.device is not None:
            clock.device.follow_stream()
        clock.end_gap(BACKWARD, BACKWARD, FORWARD)
        self.batches.claim()
        return True

    def end_backward(self) -> None:
        self.return_to_script()
        if self.due_after_backward:
            self.end_due_step()

    def return_to_script(self) -> None:
        if self.batches.source is None:
            self.clock.switch(GAP, OTHER)
        else:
            self.clock.switch(WORK, FORWARD)

    def begin_optimizer(self) -> Resume | None:
        """Begin `optimizer`. Returns the phase to resume, or None if the script's own code called the optimizer."""
        resume = None if _IN_SCRIPT[self.clock.bucket] else self.here()
        self.clock.end_gap(OPTIMIZER, OPTIMIZER, OTHER)
        return resume

    def here(self) -> Resume:
        return self.clock.bucket, self.clock.shown

    def interrupt(self, phase: int) -> Resume | None:
        """Begin a phase, such as `checkpoint`, that lasts until `resume` whatever is fetched or computed meanwhile."""
        if self.clock.bucket == WAIT or get_ident() != self.thread:
            return None
        resume = self.here()
        self.clock.switch(STARTUP if resume[0] == STARTUP else phase, phase)
        return resume

    def resume(self, resume: Resume) -> None:
        self.clock.switch(*resume)

    def resume_script(self, resume: Resume) -> None:
        """Resume after a phase in which a batch may have been fetched, or a step may have ended."""
        bucket = resume[0]
        if bucket in (WORK, GAP, STARTUP) and self.batches.source is not None:
            self.clock.switch(WORK, self._work_shown)
        else:
            self.clock.switch(*((GAP, OTHER) if bucket == WORK else resume))

    def begin_wait(self, operation: int) -> Resume | None:
        """Begin to wait in an operation. Returns None if the rank already waits, or this isn't its training flow.

        The time goes to `wait`, but the rank goes on showing the phase that the wait interrupts.
        """
        live, clock = self.slot.live, self.clock
        if live[Live.OPERATION] or not (get_ident() == self.thread or self.is_training_flow()):
            return None
        bucket, shown = resume = clock.bucket, clock.shown
        clock.switch(_WAITS_IN[bucket], shown)
        live[Live.OPERATION] = operation
        return resume

    def begin_call(self, operation: int) -> Any:
        """Like `begin_wait`, for a wait that is one call into torch's C++. A step may have thousands of those.

        Nothing can begin inside it, so the clock stays in its bucket, and `end_call` takes the time out of that.
        """
        clock, live = self.clock, self.slot.live
        if live[Live.OPERATION] or not (get_ident() == self.thread or self.is_training_flow()):
            return None
        live[Live.MARK_AT] = now = monotonic()
        if clock.device is not None:
            clock.device.mark(clock.bucket, now)
        live[Live.OPERATION] = operation
        return now

    def end_call(self, began_at: Any) -> None:
        clock, live = self.clock, self.slot.live
        live[Live.OPERATION] = 0.0
        live[Live.MARK_AT] = now = monotonic()
        bucket, seconds = _WAITS_IN[clock.bucket], now - began_at
        clock.seconds[bucket] += seconds
        clock.at += seconds
        if clock.device is not None:
            clock.device.mark(bucket, now)

    def begin_launch(self, operation: int) -> bool:
        """Show an operation that returns without waiting, in case it hangs all the same. Its time stays own work.

        Returns False if the rank already waits. Otherwise the caller must set `Live.OPERATION` back to 0.
        """
        live = self.slot.live
        if live[Live.OPERATION]:
            return False
        live[Live.MARK_AT], live[Live.OPERATION] = monotonic(), operation
        return True

    def end_wait(self, resume: Resume) -> None:
        self.slot.live[Live.OPERATION] = 0
        bucket, shown = resume
        self.clock.switch(bucket, shown)

    def abandon_phase(self) -> None:
        """Leave the phase that a failed hook began. It must not raise, so it makes no call to the device."""
        if not _IN_SCRIPT[self.clock.bucket]:
            self.clock.bucket = GAP

    def state_size(self, samples: float | None, tokens: float | None) -> None:
        """Add to the step's size as the script reports it, which overrides the size read from its batches."""
        self.stated = self.stated or [None, None]
        for index, stated in enumerate((samples, tokens)):
            if stated is not None:
                self.stated[index] = (self.stated[index] or 0) + stated

    def end_step(self) -> None:
        """End a step at the last switch."""
        clock = self.clock
        size = self.last_size = self.batches.settle(stepped=True)
        if clock.bucket == WORK:
            clock.switch(GAP, OTHER)
            clock.move(WORK, OTHER)
        clock.move(MAKING, DATA)
        self.add_size(size)
        self.passed_backward = False
        self.steps += 1
        clock.publish(self.steps, self.rates)
        if clock.at >= self._chores_at:
            self._chores_at = clock.at + CHORES_EVERY_SECONDS
            self._chores()
        self.follow_step()

    def follow_step(self) -> None:
        """Do the work that follows only some steps, if it is due."""
        if self.steps >= self.figures_at:
            self.on_figures()
        if self.steps >= self.check_at:
            self.check()
        if self.steps >= self.review_at:
            self.review()
        if self.steps >= self.wake_at:
            self.on_wake()

    def can_repeat(self) -> bool:
        """As a step has ended: whether another like it needs none of the cases that `routine.py` leaves out."""
        is_plain = self.clock.bucket == GAP and self._around_fetch is None and self._work_shown == FORWARD
        return is_plain and not (self.ended_by_hand or self.captured_backward) and self.batches.can_repeat()

    def end_due_step(self) -> None:
        end, self.due_step, self.due_after_backward = self.due_step, None, False
        if end is not None:
            end()

    def end_step_by_hand(self) -> None:
        """End a step for `rankwatch.step()`. From the first call on, optimizers don't end steps."""
        self.end_due_step()
        self.is_routine = False
        first, self.ended_by_hand = not self.ended_by_hand, True
        if first and self.steps and not self.passed_backward and self.batches.source is None:
            # The optimizer has just ended this same step, so only correct its size.
            for index, seen in zip((SAMPLES, TOKENS, ELEMENTS), self.last_size, strict=True):
                self.clock.counts[index] -= seen
            self.add_size(self.last_size)
            return
        self.thread = get_ident()
        if self.clock.device is not None:
            self.clock.device.follow_stream()  # A graph is warmed up on another stream than it is replayed on.
        bucket = GAP if _IN_SCRIPT[self.clock.bucket] else self.clock.bucket
        self.clock.end_gap(bucket, SHOWN_AS[bucket], OTHER)
        self.end_step()

    def forget_steps(self) -> None:
        """Go back to before the first step."""
        self.clock.reset()
        self.batches = Batches(self.clock)
        self.review_at = self.figures_at = 1
        self.steps, self.exhausted_after, self._chores_at, self.stated = 0, None, 0.0, None

    def leave_world(self) -> None:
        """Show `exit` once the script has destroyed its process group, since no rank can be waiting for it."""
        if self.steps and _IN_SCRIPT[self.clock.bucket]:
            self.clock.switch(self.clock.bucket, EXIT)

    def close(self) -> None:
        """Publish what followed the last step, such as a final evaluation."""
        self.clock.switch(EXIT, EXIT)
        self.end_due_step()
        self.batches.settle(stepped=False)
        self.clock.publish(self.steps, self.rates, closing=True)

    def begin_pass(self) -> None:
        """Note that work on a batch begins, which no optimizer call of the previous step can follow."""
        self.passes += 1
        self.is_routine = False
        if self.due_step is not None:
            self.end_due_step()

    def _optimizer_raised(self) -> bool:
        """Whether an optimizer's step ended by raising, as when memory runs out. Torch calls no hook in that case."""
        return self.clock.bucket == OPTIMIZER and get_ident() == self.thread and not optimizer_depth()

    def add_size(self, seen: Size) -> None:
        samples, tokens = self.stated or (None, None)
        counts = self.clock.counts
        counts[SAMPLES] += seen[0] if samples is None else samples
        counts[TOKENS] += seen[1] if tokens is None else tokens
        counts[ELEMENTS] += seen[2] if tokens is None else tokens
        self.stated = None
