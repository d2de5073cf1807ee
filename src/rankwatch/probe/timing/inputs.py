"""Times what makes a model's inputs, apart from a `DataLoader`: the script's own statements, and generation."""

from collections.abc import Callable
from threading import get_ident

import torch

from rankwatch.probe.timing.batch_size import batch_size
from rankwatch.probe.timing.batches import MODEL_INPUT
from rankwatch.probe.timing.buckets import (
    DATA,
    EVAL,
    FETCH,
    FORWARD,
    GAP,
    GENERATE,
    MAKING,
    OTHER,
    ROLLOUT,
    STARTUP,
    WORK,
)
from rankwatch.probe.timing.timeline import Resume, Timeline

HABIT_STEPS = 3  # Generation in this many steps in a row is part of training, whatever becomes of its result.


class Inputs:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self._before_making: Resume = (GAP, OTHER)
        self.is_wrapped = False  # Whether DDP or FSDP shows where forward passes begin.
        self.elements = 0  # Of the wrapper's input, as last noted.
        self.generations = 0
        self._generated_at = self._generating_steps = 0  # The last step that generated, and how many did in a row.
        # The hook that follows the script's lines sets these.
        self.feeds_forward: Callable[[], bool | None] = lambda: True
        self.on_first_rollout: Callable[[], object] = lambda: None
        self.on_forward: Callable[[], object] | None = None
        self.repeats_batch = False  # Whether the model's next input is the batch that it was last given.

    def begin_making(self) -> None:
        """Begin a statement that makes an input of the forward pass."""
        timeline = self._timeline
        if timeline.clock.bucket in (WORK, GAP) and get_ident() == timeline.thread:
            self._begin_pass()
            self.repeats_batch = False
            self._before_making = timeline.here()
            timeline.clock.switch(MAKING, DATA)

    def end_making(self, *, was_forward: bool = False) -> None:
        timeline = self._timeline
        if timeline.clock.bucket == MAKING:
            timeline.resume_script(self._before_making)
        if was_forward:
            timeline.clock.move(MAKING, FORWARD)

    def begin_computing(self) -> None:
        """Begin a statement that runs a model to make an input. That is `forward`, even with gradients off."""
        timeline = self._timeline
        if timeline.batches.source is None and timeline.lacks_batch():
            with torch.enable_grad():
                timeline.begin_forward(None)

    def see_wrapper(self, inputs: object) -> None:
        """Begin the forward pass of DDP or FSDP."""
        timeline = self._timeline
        self.is_wrapped = True
        if timeline.wants_input_size and torch.is_grad_enabled():
            self.note_size(inputs)
        clock = timeline.clock
        if clock.bucket == WORK and timeline.batches.source and not timeline.batches.wants_inputs:
            timeline.batches.preparing_seconds += clock.since_switch() if clock.shown == FORWARD else 0.0
        elif timeline.is_in_script():
            self._take(inputs)
        if self.on_forward is not None:
            self.on_forward()

    def note_size(self, inputs: object) -> None:
        self._timeline.wants_input_size, self.elements = False, (batch_size(inputs) or (0, 0, 0))[2]

    def see_model(self, inputs: object, *, is_new: bool) -> None:
        """Begin the forward pass that the followed statements feed. `is_new` says that one has run since the last."""
        timeline = self._timeline
        if timeline.is_in_script():
            if is_new:
                timeline.batches.count_input()
            self._take(inputs)
            if not torch.is_grad_enabled():  # It becomes `eval`, unless a backward pass follows on this batch.
                timeline.clock.move(MAKING, FETCH)
                self.repeats_batch = True  # So that a wrapper's hook doesn't set it aside at once.

    def _take(self, inputs: object) -> None:
        timeline, batches = self._timeline, self._timeline.batches
        self.end_making()
        size = batch_size(inputs)
        if timeline.lacks_batch() and not self.repeats_batch:
            timeline.begin_forward(size)
        if batches.wants_inputs and torch.is_grad_enabled():
            batches.input_size = size

    def begin_generating(self) -> Resume | None:
        """Begin to generate text. Returns None if that is part of another phase."""
        timeline = self._timeline
        if not timeline.is_in_script():
            return None
        self._begin_pass()
        batches, resume = timeline.batches, timeline.here()
        self.generations += 1
        if self._generated_at != (step := timeline.steps + 1):
            self._generating_steps = self._generating_steps + 1 if self._generated_at == step - 1 else 1
            self._generated_at = step
        batches.wants_inputs = True
        batches.always_generates = self._generating_steps >= HABIT_STEPS
        has_batch = batches.source not in (None, MODEL_INPUT)
        if resume[0] == STARTUP and timeline.on_training is None:  # With no optimizer, it may be the first step.
            return resume
        if has_batch or batches.always_generates or self.feeds_forward() is not False:
            batches.has_rollout = True
            timeline.clock.switch(ROLLOUT, EVAL if has_batch and resume[1] == EVAL else GENERATE)
        else:
            timeline.clock.switch(EVAL, EVAL)
        return resume

    def end_generating(self, resume: Resume) -> None:
        self._timeline.resume_script(resume)
        if not self._timeline.steps:
            self.on_first_rollout()

    def enter_section(self, phase: int) -> Resume | None:
        """Begin the phase that a section names. The work of a step doesn't interrupt an evaluation."""
        timeline = self._timeline
        if phase not in (DATA, GENERATE):
            return timeline.interrupt(phase)
        if timeline.clock.bucket == EVAL:
            return None
        self._begin_pass()
        resume = timeline.interrupt(phase)
        if phase == GENERATE:
            self.generations += 1
            timeline.batches.wants_inputs = timeline.batches.has_generated = True
        elif resume is not None and resume[0] == GAP:
            timeline.clock.move(GAP, OTHER)  # What came before a fetch wasn't its forward pass.
        return resume

    def _begin_pass(self) -> None:
        self._timeline.is_routine = False
        if not self._timeline.batches.source:  # A loader's batch began its pass as it was fetched.
            self._timeline.begin_pass()
