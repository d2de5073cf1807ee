"""Decides which batches trained the model, and which were evaluation.

The current batch is the one that was fetched last. If a backward pass follows, it "claims" that batch as training.
If another fetch follows, the batch is "parked": its time and size are set aside until the step ends. Only then is it
clear whether it was evaluation, was fetched ahead, or was one of two inputs to the step.
"""

from dataclasses import dataclass

import torch

from rankwatch.probe import native
from rankwatch.probe.timing.batch_size import Size
from rankwatch.probe.timing.buckets import (
    DATA,
    EVAL,
    FETCH,
    FORWARD,
    GENERATE,
    MAX_PARKED,
    PARKED,
    PARKED_ROLLOUT,
    ROLLOUT,
    WORK,
)
from rankwatch.probe.timing.clock import Clock
from rankwatch.schema.slot import Live

MODEL_INPUT = 0  # The source of a batch that was first seen as a model's input. Any other source is a loader's id.
_MAX_TRAINING_SOURCES = 64  # Some loops build a new loader for each epoch.
NOTHING: Size = (0, 0, 0)

graph_nodes = torch._C._autograd._get_sequence_nr  # How many nodes this thread has added to autograd's graphs.


@dataclass(slots=True)
class _Parked:
    """The totals of one source's parked batches in this step."""

    bucket: int
    batches: int = 0
    samples: int = 0
    tokens: int = 0
    elements: int = 0
    graph_nodes: int = 0
    exhausted: bool = False
    restarted: bool = False
    generated: bool = False

    @property
    def rollout_bucket(self) -> int:
        return PARKED_ROLLOUT + (self.bucket - PARKED) // 2


class Batches(native.BatchesFields):
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.source: int | None = None  # Where the current batch came from. None if there is no current batch.
        self.step_size = NOTHING  # The size of the batches that have trained the model in this step.
        self.size: Size | None = None
        self.preparing_seconds = 0.0  # The host's time between a loader's batch and the forward pass of DDP or FSDP.
        self._grad_enabled = True
        self._nodes_at_fetch: int | None = None
        self._nodes_of_claimed = 0
        self.backward_passes = self._empty_passes = 0  # In this step. An empty pass had no loader's batch.
        self._ahead = NOTHING  # The size of a batch that was fetched ahead of its step, and isn't counted yet.
        self.last_claimed = MODEL_INPUT  # The last loader whose batch trained, once there is one.
        self._parked: dict[tuple[int, bool], _Parked] = {}
        self._training_sources: set[int] = set()
        self.will_sync = False  # Whether the next backward pass reduces gradients, which it doesn't under `no_sync`.
        self.synced_passes = 0  # Backward passes in this step that reduced gradients.
        self.first_synced_step = 0
        self.steps = self.last_passes = 0
        self.usual_passes = self._usual_unused = 0  # The last step's synced passes and unused batches.
        self._changes = self._changed_at = self._last_change = 0
        self._passes_before = self._unused_before = 0  # The totals of those two, up to their last change.
        self._trains_without_grad = False  # Whether the last loader's batch that trained was fetched under `no_grad`.
        self.has_rollout = False  # Whether the `ROLLOUT` bucket may hold time.
        self.has_generated = False  # Whether this step has trained on generated text.
        self.always_generates = False
        # Prompts and raw text don't show what the model trains on, so there the size is read from its input.
        self.wants_inputs = False  # Whether to set `input_size`.
        self.needs_inputs = False  # Whether such batches have trained the model.
        self.input_size: Size | None = None  # Of the last forward pass with gradients on.
        self._inputs_size = NOTHING  # The sum of those that a backward pass followed in this step.
        self.tokens_per_sample: float | None = None  # Without padding, where a trainer shows that.

    def take(self, source: int, size: Size | None) -> bool:
        """Make a new batch the current one. Returns whether it looks like evaluation so far."""
        self.source = source
        self.size = size
        self._grad_enabled = torch.is_grad_enabled()
        self._nodes_at_fetch = graph_nodes() if self._parked else None  # Only needed to judge parked batches.
        if source != MODEL_INPUT:
            if size is None or not size[2]:
                self.wants_inputs = True
            if self.has_rollout:  # It had no batch, and training goes on with another.
                self._settle_rollout(trained=self.always_generates)
        if not (self._grad_enabled or (self._trains_without_grad and source == self.last_claimed)):
            return True
        if not self._parked or source in self._training_sources:
            return False
        return (parked := self._parked.get((source, True))) is not None and parked.batches > 1

    def park(self) -> None:
        """Set the current batch aside, because something other than a backward pass followed it."""
        if self.source is None:
            return
        parked = self._park_time(self.source, self._grad_enabled)
        parked.batches += 1
        if self._nodes_at_fetch is not None:
            parked.graph_nodes += graph_nodes() - self._nodes_at_fetch
        if self.size is not None and self.source != MODEL_INPUT:
            parked.samples += self.size[0]
            parked.tokens += self.size[1]
            parked.elements += self.size[2]
        if self.has_rollout and self.source != MODEL_INPUT:
            self._clock.move(ROLLOUT, parked.rollout_bucket)
            self.has_rollout, parked.generated = False, True
        self.source = None

    def count_input(self) -> None:
        """Count the model's current input now, because another batch's forward pass comes before the backward pass."""
        if self.source == MODEL_INPUT and self._grad_enabled and self.size and not self._training_sources:
            self._add(self.size)

    def park_overhead(self, source: int, *, exhausted: bool, is_new: bool) -> None:
        """Set aside the time that a loader took to start or to run out, which gave no batch."""
        if is_new and source == self.last_claimed:  # Another trainer's loader has got the id of a freed one.
            self.tokens_per_sample = None
        if self.has_rollout and is_new:  # The script may have built this loader over its rollouts.
            self._settle_rollout(trained=True)
        if source in self._training_sources:
            self._clock.slot.live[Live.PAST_FIRST_EPOCH] = 1
        parked = self._park_time(source, torch.is_grad_enabled())
        parked.exhausted |= exhausted
        parked.restarted = True

    def claim(self) -> None:
        """Count a backward pass, and count the current batch, if there is one, as training."""
        self.backward_passes += 1
        source = self.source
        if not source:  # None, or a model's input.
            self._empty_passes += 1
        if self.wants_inputs:
            self._claim_input()
        if source is None:
            return
        if self._nodes_at_fetch is not None:
            self._nodes_of_claimed = graph_nodes() - self._nodes_at_fetch
        self._clock.move(FETCH, DATA)
        self._clock.move(WORK, FORWARD)
        self.source = None
        if source != MODEL_INPUT:
            self._trains_without_grad = not self._grad_enabled
        if source != self.last_claimed and source != MODEL_INPUT:
            self.last_claimed = source
            if not self.has_generated:  # Another trainer has taken over.
                self.tokens_per_sample = None
            if len(self._training_sources) == _MAX_TRAINING_SOURCES:
                self._training_sources.clear()
            self._training_sources.add(source)
        # Where a loader feeds the loop, a model's input is a batch that was counted when it was fetched.
        if self.size is not None and (source != MODEL_INPUT or not self._training_sources):
            self._add(self.size)

    def settle(self, *, stepped: bool) -> Size:
        """Give all parked time to its phase, and return the step's size."""
        if self.source is not None:
            if stepped and not self.backward_passes:
                self.claim()
            self.park()
        unused = 0
        if self._parked:
            unused = self._count_unused()
            for (source, grad_enabled), parked in self._parked.items():
                if stepped:
                    trained = (grad_enabled or self._may_train(source, parked)) and self._trained(source, parked)
                else:  # A training loader that has run out was no evaluation.
                    trained = source in self._training_sources and not parked.batches
                self._clock.move(parked.bucket, DATA if trained else EVAL)
                self._clock.move(parked.bucket + 1, FORWARD if trained else EVAL)
                if parked.generated:
                    self._clock.move(parked.rollout_bucket, GENERATE if trained else EVAL)
                    self.has_generated |= trained
                if trained:
                    self._add((parked.samples, parked.tokens, parked.elements))
                    if source == self.last_claimed != MODEL_INPUT:
                        self._allow_for_prefetch(parked)
            if self.step_size == NOTHING and self._empty_passes and not self.wants_inputs:
                self._forget_spent_loader()
            self._parked.clear()
        self.steps += 1
        if self.synced_passes != self.usual_passes or unused != self._usual_unused:
            self._note_change(unused)
        size, self.step_size = self.step_size, NOTHING
        if self.wants_inputs:
            size = self._settle_inputs(size, stepped=stepped)
        self.last_passes = self.backward_passes
        self.backward_passes = self._empty_passes = self.synced_passes = 0
        return size

    def can_repeat(self) -> bool:
        """Between steps: whether the last trained on every batch of one loader, whose shapes showed their size.

        If so, it also sets the fields that `take` would set for the next such batch, since `routine.py` skips `take`.
        """
        if not self.last_claimed or self._usual_unused or self._trains_without_grad or self.wants_inputs:
            return False
        self._grad_enabled, self._nodes_at_fetch = True, None
        return True

    def counts(self) -> tuple[int, int, int, int, int]:
        """The counts that ranks compare to find a step mismatch, as of the last step and in the order of `Count`."""
        return *self._totals(self.steps), self._changes, self._changed_at, self.last_passes

    def _forget_spent_loader(self) -> None:
        """Count the model's inputs from here on if training goes on after its loader ran out, as under `cycle()`."""
        parked = self._parked.get((self.last_claimed, True))
        if parked is not None and parked.exhausted and not parked.batches:
            self._training_sources.clear()
            self.last_claimed = MODEL_INPUT

    def _claim_input(self) -> None:
        if self.has_rollout:
            self._settle_rollout(trained=True)
        if self.source and (self.size is None or not self.size[2]):
            self.needs_inputs = True
        if (size := self.input_size) is not None:
            total = self._inputs_size
            self._inputs_size, self.input_size = (total[0] + size[0], total[1] + size[1], total[2] + size[2]), None

    def _settle_rollout(self, *, trained: bool) -> None:
        self._clock.move(ROLLOUT, GENERATE if trained else EVAL)
        self.has_rollout = False
        self.has_generated |= trained

    def _settle_inputs(self, fetched: Size, *, stepped: bool) -> Size:
        """The step's size: that of the model's inputs where the batches that were fetched don't show it."""
        if self.has_rollout:
            self._settle_rollout(trained=stepped)
        generated, self.has_generated = self.has_generated, False
        self.needs_inputs |= generated
        (samples, tokens, elements), self._inputs_size = self._inputs_size, NOTHING
        if not samples or not self._training_sources:
            return fetched
        if self.tokens_per_sample is not None:
            return samples, round(samples * self.tokens_per_sample), elements
        return (samples, tokens, elements) if generated or not fetched[0] or (tokens and not fetched[2]) else fetched

    def _may_train(self, source: int, parked: _Parked) -> bool:
        """Whether a loader's batches that were fetched under `no_grad` may have trained the model."""
        if source == MODEL_INPUT:
            return False
        return self._trains_without_grad or (source in self._training_sources and parked.batches <= self._empty_passes)

    def _add(self, size: Size) -> None:
        samples, tokens, elements = self.step_size
        self.step_size = samples + size[0], tokens + size[1], elements + size[2]

    def _allow_for_prefetch(self, parked: _Parked) -> None:
        """Correct the step's size in a loop that fetches one batch ahead, as Accelerate's does.

        The extra batch at the start of an epoch is held back, and is counted only if the loader runs out.
        """
        extra = parked.batches - self._empty_passes
        if parked.exhausted or (extra > 0 and not parked.restarted):
            self._add(self._ahead)
            self._ahead = NOTHING
        if parked.restarted and extra == 1 and not parked.graph_nodes:
            count = parked.batches
            self._ahead = parked.samples // count, parked.tokens // count, parked.elements // count
            self._add((-self._ahead[0], -self._ahead[1], -self._ahead[2]))

    def _totals(self, step: int) -> tuple[int, int]:
        """The synced backward passes and the unused batches, from the first step to this one."""
        steps = step - self._last_change + 1
        return self._passes_before + steps * self.usual_passes, self._unused_before + steps * self._usual_unused

    def _note_change(self, unused: int) -> None:
        """Record a step whose synced passes or unused batches differ from the previous step's.

        In most loops all steps are alike, so the totals are brought up to date only here.
        """
        step = self.steps
        self._passes_before, self._unused_before = self._totals(step - 1)
        self.usual_passes, self._usual_unused = self.synced_passes, unused
        if self.synced_passes and not self.first_synced_step:
            self.first_synced_step = step
        if step > 2:  # The first step includes the loop's setup, so the second is the first normal one.
            self._changed_at = self._changed_at if self._changes and self._last_change == step - 1 else step
            self._changes += 1
        self._last_change = step

    def _count_unused(self) -> int:
        """How many batches this step fetched from a training loader with no backward pass after them."""
        own = [parked for (source, grad), parked in self._parked.items() if grad and source in self._training_sources]
        # Where a loader starts again, a loop may rightly fetch ahead, look at a batch, or evaluate on the training set.
        if not self.steps or any(parked.restarted for parked in own):
            return self._usual_unused if self._last_change < self.steps else 0
        return sum(parked.batches for parked in own)

    def _trained(self, source: int, parked: _Parked) -> bool:
        """Whether a source's parked batches trained the model. If not, they were evaluation."""
        if source == MODEL_INPUT:
            return True
        if source in self._training_sources:
            # Batches whose losses were summed each built a graph like the claimed one's. Without gradients, only
            # custom functions make nodes.
            built_graphs = 2 * parked.graph_nodes > (parked.batches - 1) * self._nodes_of_claimed
            return parked.batches <= self.backward_passes or built_graphs or parked.generated
        return parked.batches <= self.backward_passes and not parked.exhausted

    def _park_time(self, source: int, grad_enabled: bool) -> _Parked:
        """Move the current fetch and work time to the source's pair of parked buckets."""
        parked = self._parked.get((source, grad_enabled))
        if parked is None:
            if len(self._parked) == MAX_PARKED:
                parked = next(reversed(self._parked.values()))
            else:
                parked = self._parked[source, grad_enabled] = _Parked(PARKED + 2 * len(self._parked))
        self._clock.move(FETCH, parked.bucket)
        self._clock.move(WORK, parked.bucket + 1)
        return parked
