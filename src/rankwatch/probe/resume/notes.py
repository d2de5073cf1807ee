"""Builds the `CheckpointNotes` of rank 0.

The state just before an update of the weights is read in the same way at the first step, and at the step after each
checkpoint. After a right resume the two are the same.
"""

import math
import os
from collections import deque
from dataclasses import dataclass, field, replace
from time import monotonic
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch

from rankwatch.base.process import ProcessId
from rankwatch.probe.checks.contents import BatchDigest, bytes_of, digest_batch
from rankwatch.probe.checks.outbox import Outbox, digest
from rankwatch.probe.context import HookContext
from rankwatch.probe.resume import readings
from rankwatch.probe.resume.batch_tap import BatchTap, has_batches_left
from rankwatch.probe.timing.buckets import CHECKPOINT
from rankwatch.schema.checkpoints import (
    FOLLOWED_STEPS,
    BatchDigests,
    Checkpoint,
    CheckpointNotes,
    FileMark,
    OptimizerState,
    Start,
)

SENT_CHECKPOINTS = 4  # An agent reports once a second, and hardly any script saves more often than this.
MAX_OPTIMIZERS = 4  # Some scripts have one for each parameter.
TAKEOVER_STEPS = 8  # A GAN's critic makes up to five steps for each of the generator's.
MAX_FILES = 8  # The largest are kept.
PUBLISH_SECONDS = 0.25  # For a script that saves in every step. Writing the notes takes about a millisecond.
EPOCH_SECONDS = 0.1  # Of shorter epochs only some are followed, since each costs three digests.


@dataclass
class _Record:
    """A start, a checkpoint or the beginning of an epoch, while the steps after it are being added."""

    step: int
    steps: int = 0  # Those that have been added.
    seen_batches: int = 0
    weights: list[int] = field(default_factory=list)
    optimizers: dict[str, OptimizerState] = field(default_factory=dict)
    whole: list[int] = field(default_factory=list)
    labels: list[int] = field(default_factory=list)
    files: list[FileMark] = field(default_factory=list)
    # Only a checkpoint has these.
    age_seconds: float = 0.0
    seconds: float = 0.0
    epoch: "_Record | None" = None
    is_mid_epoch: bool = False

    @property
    def is_complete(self) -> bool:
        """Whether enough steps were added. It takes one more if a batch was missed, as the first is with no loader."""
        return self.steps >= FOLLOWED_STEPS + (0 < self.seen_batches < FOLLOWED_STEPS)

    @property
    def batches(self) -> BatchDigests:
        return BatchDigests(tuple(self.whole), tuple(self.labels))

    def fields(self) -> dict[str, Any]:
        """Those that `Start` and `Checkpoint` share."""
        parts = {"weights": self.weights, "optimizers": self.optimizers.values(), "files": self.files}
        return {"step": self.step, "batches": self.batches} | {name: tuple(part) for name, part in parts.items()}


class Notes:
    """Only the training thread calls this, except for `add_saved_file`."""

    def __init__(self, context: HookContext, tap: BatchTap) -> None:
        self._context, self._tap = context, tap
        self._outbox = Outbox(context.slot)
        self._names: WeakKeyDictionary[Any, str] = WeakKeyDictionary()
        self._main: ref[Any] | None = None  # The first optimizer to step. Its calls count the steps here.
        self._other_calls: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # Since the main one's last.
        self._loaded: list[FileMark] = []
        self.model_loads = self._start_loads = 0
        self.start: _Record | None = None
        self._checkpoints: deque[_Record] = deque(maxlen=SENT_CHECKPOINTS)
        self._epoch: _Record | None = None
        self._epoch_at = -math.inf
        self._new_epochs: WeakKeyDictionary[Any, None] = WeakKeyDictionary()  # Iterators begun since the last step.
        self._iterator: ref[Any] | None = None  # The one that the job trains on.
        self._open: list[_Record] = []
        self._counted_seconds = 0.0  # Of the clock's `checkpoint` phase.
        self._has_news, self._published_at = False, -math.inf

    @property
    def wants_steps(self) -> bool:
        return self.start is None or (self._main is not None and bool(self._open or self._new_epochs))

    @property
    def has_optimizer(self) -> bool:
        return self._main is not None

    def begin_without_optimizer(self) -> None:
        """Note the start of a script with no torch optimizer. Only the files that it loaded show its checkpoint."""
        self.start, self._start_loads, self._has_news = _Record(0, files=self._loaded), self.model_loads, True

    def add_loaded_file(self, target: Any) -> None:
        if (file := readings.mark_file(target)) is not None:
            self._loaded = _largest([*self._loaded, file])

    def start_again(self) -> None:
        """Forget the start. The steps so far were a warm-up, since a checkpoint is loaded after them."""
        self.start, self._open = None, []

    def begin_epoch(self, iterator: Any) -> None:
        """Note a loader's new iterator. It begins an epoch if the next step trains on it."""
        if self._context.timeline.clock.at - self._epoch_at >= EPOCH_SECONDS:
            self._new_epochs[iterator] = None
        else:
            self._open, self._epoch = [record for record in self._open if record is not self._epoch], None

    def before_update(self, optimizer: Any) -> None:
        name = self._name_of(optimizer)
        if self.start is None:
            self._begin(optimizer)
        main = self._main and self._main()
        if main is None or (optimizer is not main and self._has_replaced_main(optimizer)):
            self._main, main = ref(optimizer), optimizer
        if optimizer is main:
            self._other_calls.clear()
            self._open = [record for record in self._open if not record.is_complete]
            self._add_step(optimizer)
        for record in self._open:
            if record is not self._epoch and name:
                known = record.optimizers.get(name) or readings.read_optimizer(name, optimizer)
                rates = (*known.rates, *readings.highest_rate(optimizer))[: FOLLOWED_STEPS + 1]
                record.optimizers[name] = replace(known, rates=rates)
                self._has_news = True

    def begin_save(self) -> None:
        """Note a save. All those between two steps are one checkpoint."""
        step, main = self._context.timeline.steps, self._main and self._main()
        if self.start is None or (self._checkpoints and self._checkpoints[-1].step == step):
            return
        process = ProcessId.of(os.getpid())
        self._count_seconds()
        record = _Record(
            step,
            optimizers={name: readings.read_optimizer(name, each) for each, name in self._names.items()},
            age_seconds=process.age_seconds() if process else 0.0,
            epoch=self._epoch,
            is_mid_epoch=has_batches_left(self._iterator and self._iterator()),
        )
        if main is not None:
            self._add_weights(record, main)
        if not self._checkpoints or record.age_seconds - self._checkpoints[-1].age_seconds > PUBLISH_SECONDS:
            self._published_at = -math.inf  # The process may be killed as soon as it has saved.
        self._checkpoints.append(record)
        self._open += [record] if self._main is not None else []
        self._has_news = True

    def add_saved_file(self, target: Any) -> None:
        """Add a file to the newest checkpoint. The script may write it on another thread, some steps later."""
        if self._checkpoints and (file := readings.mark_file(target)) is not None:
            record = self._checkpoints[-1]
            record.files, self._has_news = _largest([*record.files, file]), True

    def publish(self, *, at_once: bool = False) -> None:
        """Write the notes to the slot, if they have changed."""
        if self._outbox.in_flight:
            self._outbox.poll()
        self._count_seconds()
        if not self._has_news or self.start is None:
            return
        if at_once or monotonic() - self._published_at >= PUBLISH_SECONDS:
            self._has_news, self._published_at = False, monotonic()
            checkpoints = tuple(
                Checkpoint(
                    **each.fields(),
                    age_seconds=each.age_seconds,
                    seconds=each.seconds,
                    epoch=each.epoch.batches if each.epoch else BatchDigests(),
                    is_mid_epoch=each.is_mid_epoch,
                )
                for each in self._checkpoints
            )
            start = Start(**self.start.fields(), model_loads=self._start_loads)
            self._context.update_info(checkpoints=CheckpointNotes(start, checkpoints))

    def _begin(self, optimizer: Any) -> None:
        # A file with less than a byte for each weight holds something else, such as the random state.
        weights = sum(parameter.numel() for parameter in readings.local_parameters(optimizer))
        files = [file for file in self._loaded if file.is_index or file.size_bytes >= weights]
        self.start = _Record(self._context.timeline.steps, files=files)
        self._open, self._main, self._start_loads = [self.start], ref(optimizer), self.model_loads
        self._published_at = -math.inf

    def _add_step(self, optimizer: Any) -> None:
        batch, iterator = self._tap.take()
        if iterator is not None:
            self._iterator = ref(iterator)
            if iterator in self._new_epochs:
                self._open = [record for record in self._open if record is not self._epoch]
                self._epoch, self._epoch_at = _Record(self._context.timeline.steps), self._context.timeline.clock.at
                self._open.append(self._epoch)
        self._new_epochs.clear()
        for record in self._open:
            if not record.steps and record is not self._epoch:
                self._add_weights(record, optimizer)
            record.steps += 1
        if self._open:
            self._add_batch(list(self._open), batch)

    def _add_weights(self, record: _Record, optimizer: Any) -> None:
        def add(copies: list[torch.Tensor]) -> None:
            found = digest(*map(bytes_of, copies))
            if found not in record.weights:
                record.weights.append(found)
                self._has_news = True

        if samples := readings.sample_weights(readings.local_parameters(optimizer)):
            self._outbox.fetch(samples, add)

    def _add_batch(self, records: list[_Record], batch: Any) -> None:
        def add(found: BatchDigest) -> None:
            for record in records:
                record.whole.append(found.whole)
                record.labels += [found.labels] if found.labels else []
            self._has_news |= any(record is not self._epoch for record in records)

        if digest_batch(self._outbox, batch, add):
            for record in records:
                record.seen_batches += 1

    def _count_seconds(self) -> None:
        """Give the newest checkpoint the time that the clock has charged to saving since the last call."""
        seconds = self._context.timeline.clock.seconds[CHECKPOINT]
        added, self._counted_seconds = seconds - self._counted_seconds, seconds
        if added > 0 and self._checkpoints:
            self._checkpoints[-1].seconds += added
            self._has_news = True

    def _name_of(self, optimizer: Any) -> str | None:
        if optimizer not in self._names and len(self._names) < MAX_OPTIMIZERS:
            kind = type(optimizer).__name__[: readings.MAX_NAME_CHARACTERS]
            names = (kind, *(f"{kind}-{number}" for number in range(2, MAX_OPTIMIZERS + 1)))
            self._names[optimizer] = next(name for name in names if name not in self._names.values())
        return self._names.get(optimizer)

    def _has_replaced_main(self, optimizer: Any) -> bool:
        """Count a call of another optimizer. Once it has taken over, the main one is no part of a checkpoint."""
        calls = self._other_calls[optimizer] = self._other_calls.get(optimizer, 0) + 1
        if calls > TAKEOVER_STEPS and (main := self._main and self._main()) is not None:
            name = self._names.pop(main, "")
            for record in self._open:
                record.optimizers.pop(name, None)
        return calls > TAKEOVER_STEPS


def _largest(files: list[FileMark]) -> list[FileMark]:
    return sorted(dict.fromkeys(files), key=lambda file: (not file.is_index, -file.size_bytes))[:MAX_FILES]
