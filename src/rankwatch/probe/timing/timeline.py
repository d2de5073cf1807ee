"""Turns what the hooks see into phases and steps."""

import sys
from collections.abc import Callable
from threading import get_ident
from traceback import walk_stack
from typing import Any

import torch

from rankwatch.probe.slot import SlotWriter
from rankwatch.probe.timing.batch_size import Size
from rankwatch.probe.timing.batches import MODEL_INPUT, Batches
from rankwatch.probe.timing.buckets import (
    BACKWARD,
    COUNT,
    DATA,
    EVAL,
    EXIT,
    FETCH,
    FORWARD,
    GAP,
    OPTIMIZER,
    OTHER,
    SHOWN_AS,
    STARTUP,
    WAIT,
    WORK,
)
from rankwatch.probe.timing.clock import ELEMENTS, SAMPLES, TOKENS, Clock
from rankwatch.schema.slot import Live

# By bucket: whether it is the script's own code, where a fetch or a pass begins a phase. Elsewhere it is part of one.
_OPEN = tuple(bucket in (WORK, GAP, STARTUP) for bucket in range(COUNT))

CHORES_EVERY_SECONDS = 0.02  # At the end of every step, unless steps are so short that it would show.
NEVER = 2**30 - 1  # As a step. It is the largest integer that Python compares by its quickest path.
STEP_WRAPPER = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__

Resume = tuple[int, int]  # The bucket and the shown phase to go back to.


def optimizer_depth() -> int:
    """How many optimizers' steps this thread is inside."""
    return sum(frame.f_code == STEP_WRAPPER for frame, _ in walk_stack(sys._getframe()))


class Timeline:
    def __init__(self, slot: SlotWriter, chores: Callable[[], object]) -> None:
        self.slot = slot
        self.clock = Clock(slot)
        self.batches = Batches(self.clock)
        self.thread = get_ident()
        self.steps = 0
        self.rates: list[Any] = []
        self.ended_by_hand = False
        self.exhausted_after: int | None = None  # The step after which a loader ran out, until the next epoch.
        self.wake_at = NEVER  # The step from which on the profiler is called.
        self.on_wake: Callable[[], object] = lambda: None
        self.check: Callable[[], object] = lambda: None
        self.check_at: float = 1  # The step after which `check` is next called.
        self._chores = chores
        self._chores_at = 0.0
        self._stated: list[float | None] | None = None
        self._last_size: Size = (0, 0, 0)
        self._passed_backward = False

    def is_training_flow(self) -> bool:
        """Whether this is the training thread, or autograd's thread at work for it."""
        return get_ident() == self.thread or torch._C._current_graph_task_id() != -1

    def begin_fetch(self) -> bool:
        clock = self.clock
        if get_ident() != self.thread or not (_OPEN[clock.bucket] or self._optimizer_raised()):
            return False
        clock.end_gap(FETCH, DATA, OTHER)
        if self.batches.source is not None:
            self.batches.park()
        if clock.device is not None:
            clock.device.read()
        return True

    def end_fetch(self, source: int, size: Size | None) -> None:
        self.clock.switch(WORK, EVAL if self.batches.take(source, size) else FORWARD)

    def end_empty_fetch(self, source: int, *, exhausted: bool) -> None:
        self.clock.switch(GAP, OTHER)
        self.batches.park_overhead(source, exhausted=exhausted)
        self.exhausted_after = self.steps if exhausted else None

    def lacks_batch(self) -> bool:
        """Whether a model that is called now works on something that no loader was seen to give."""
        return self.batches.source in (None, MODEL_INPUT) and _OPEN[self.clock.bucket] and get_ident() == self.thread

    def begin_forward(self, size: Size | None) -> None:
        self.clock.end_gap(WORK, FORWARD if torch.is_grad_enabled() else EVAL, OTHER)
        self.batches.park()
        self.batches.take(MODEL_INPUT, size)

    def begin_backward(self) -> bool:
        clock = self.clock
        if not (_OPEN[clock.bucket] or self._optimizer_raised()):
            return False
        self.thread = get_ident()
        self._passed_backward = True
        if clock.device is not None:
            clock.device.follow_stream()
        clock.end_gap(BACKWARD, BACKWARD, FORWARD)
        self.batches.claim()
        return True

    def return_to_script(self) -> None:
        if self.batches.source is None:
            self.clock.switch(GAP, OTHER)
        else:
            self.clock.switch(WORK, FORWARD)

    def begin_optimizer(self) -> Resume | None:
        """Returns where to resume, or None if the script itself called the optimizer."""
        resume = None if _OPEN[self.clock.bucket] else self.here()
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

    def begin_wait(self, operation: int) -> Resume | None:
        """The rank goes on showing the phase that the wait interrupts."""
        if self.slot.live[Live.OPERATION] or not self.is_training_flow():
            return None
        resume = self.here()
        self.clock.switch(resume[0] if resume[0] in (STARTUP, EXIT) else WAIT, resume[1])
        self.slot.live[Live.OPERATION] = operation
        return resume

    def end_wait(self, resume: Resume) -> None:
        self.slot.live[Live.OPERATION] = 0
        self.clock.switch(*resume)

    def abandon_phase(self) -> None:
        """After a hook's fault. It must not raise, so it leaves the device alone."""
        if not _OPEN[self.clock.bucket]:
            self.clock.bucket = GAP

    def state_size(self, samples: float | None, tokens: float | None) -> None:
        self._stated = self._stated or [None, None]
        for index, stated in enumerate((samples, tokens)):
            if stated is not None:
                self._stated[index] = (self._stated[index] or 0) + stated

    def end_step(self) -> None:
        """End a step at the last switch."""
        clock = self.clock
        size = self._last_size = self.batches.settle(stepped=True)
        if clock.bucket == WORK:
            clock.switch(GAP, OTHER)
            clock.move(WORK, OTHER)
        self._add_size(size)
        self._passed_backward = False
        self.steps += 1
        clock.publish(self.steps, self.rates)
        if clock.at >= self._chores_at:
            self._chores_at = clock.at + CHORES_EVERY_SECONDS
            self._chores()
        if self.steps >= self.check_at:
            self.check()
        if self.steps >= self.wake_at:
            self.on_wake()

    def end_step_by_hand(self) -> None:
        first, self.ended_by_hand = not self.ended_by_hand, True
        if first and self.steps and not self._passed_backward and self.batches.source is None:
            # The optimizer has just ended this same step, so only its size is news.
            for index, seen in enumerate(self._last_size):
                self.clock.counts[index] -= seen
            self._add_size(self._last_size)
            return
        self.thread = get_ident()
        if self.clock.device is not None:
            self.clock.device.follow_stream()  # A graph is warmed up on another stream than it is replayed on.
        bucket = GAP if _OPEN[self.clock.bucket] else self.clock.bucket
        self.clock.end_gap(bucket, SHOWN_AS[bucket], OTHER)
        self.end_step()

    def leave_world(self) -> None:
        """The script has destroyed its process group, so what it does next keeps no rank waiting."""
        if self.steps and _OPEN[self.clock.bucket]:
            self.clock.switch(self.clock.bucket, EXIT)

    def close(self) -> None:
        """Publish what followed the last step, such as a final evaluation."""
        self.clock.switch(EXIT, EXIT)
        self.batches.settle(stepped=False)
        self.clock.publish(self.steps, self.rates, closing=True)

    def _optimizer_raised(self) -> bool:
        """An optimizer that raises, as when memory runs out, calls no hook on its way out."""
        return self.clock.bucket == OPTIMIZER and get_ident() == self.thread and not optimizer_depth()

    def _add_size(self, seen: Size) -> None:
        samples, tokens = self._stated or (None, None)
        counts = self.clock.counts
        counts[SAMPLES] += seen[0] if samples is None else samples
        counts[TOKENS] += seen[1] if tokens is None else tokens
        counts[ELEMENTS] += seen[2] if tokens is None else tokens
        self._stated = None
