"""Finds a loop that trains on one batch again and again, though it has more.

Each round compares two backward passes in a row, by the loader's batch and by the model's input. Only if either is the
same are further passes compared.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import ref

import torch

from rankwatch.probe.checks.contents import BatchDigest, bytes_of, digest_batch, tensors_in
from rankwatch.probe.checks.loaders import Loader
from rankwatch.probe.checks.outbox import Outbox
from rankwatch.probe.checks.symptoms import Symptoms
from rankwatch.schema.symptoms import Cause, Symptom

MIN_STEPS = 100  # Reinforcement learning makes up to about 80 updates on one batch, on purpose.
MIN_CHANGES = 3  # A batch that was new in this many passes shows that there is more data.
MIN_BATCHES = 4  # So does a batch that is a view of a tensor with this many batches for each rank.
MIN_VALUES = 3  # A batch with fewer distinct values is a placeholder or a mask.
# A loop may make several passes for each batch, as a GAN's does. The loader's next batch is awaited for this many.
MAX_AWAITED_PASSES = 64


@dataclass
class _Run:
    """The latest passes that had one digest."""

    in_loader: bool
    digest: int = 0
    since_step: int = 0
    last_step: int = 0
    steps: int = 0  # In which it was seen.
    changes: int = 0  # Since the start: how often a batch was followed at once by another.


class Reuse:
    def __init__(self, outbox: Outbox, symptoms: Symptoms, on_wanted: Callable[[], object]) -> None:
        self._outbox, self._symptoms, self._on_wanted = outbox, symptoms, on_wanted
        self.passes = 0  # How many more backward passes to compare.
        self._batches, self._inputs = _Run(in_loader=True), _Run(in_loader=False)
        self._last_input: Callable[[], object] | None = None

    def see(self, step: int, batch: Any, inputs: list[Any], loader: Loader | None, world_size: int) -> None:
        """`batch` is None unless the training loader gave one for this pass. `loader` is None if there is none."""
        self.passes -= 1
        if batch is not None and loader is not None:
            digest_batch(self._outbox, batch, partial(self._compare, self._batches, step, loader.has_several_batches))
        if inputs:
            has_more = loader.has_several_batches if loader else self._is_drawn(inputs, world_size)
            digest_batch(self._outbox, inputs, partial(self._compare, self._inputs, step, has_more))

    def _is_drawn(self, inputs: list[Any], world_size: int) -> bool:
        """Whether the input is made anew for each pass or cut from more data, as a benchmark's fixed batch isn't."""
        if (tensor := max(tensors_in(inputs), key=torch.Tensor.numel, default=None)) is None:
            return False
        whole = tensor if tensor._base is None else tensor._base
        last, self._last_input = self._last_input, ref(whole)
        return (last is not None and last() is not whole) or whole.numel() >= MIN_BATCHES * world_size * tensor.numel()

    def _compare(self, run: _Run, step: int, has_more: bool, found: BatchDigest) -> None:
        key = Cause.STALE_BATCH, run.in_loader
        if found.whole != run.digest:
            run.changes += run.steps == 1
            run.digest, run.since_step, run.last_step, run.steps = found.whole, step, step, 1
            self._symptoms.remove(key)
            self.passes = min(self.passes, 2) if run.in_loader else self.passes
            return
        run.steps += step != run.last_step
        run.last_step = step
        if not (has_more or run.changes >= MIN_CHANGES) or not any(map(_holds_data, found.samples)):
            return
        if run.steps < MIN_STEPS:
            self.passes = max(self.passes, MAX_AWAITED_PASSES if run.in_loader else 2)
            self._on_wanted()
        else:
            symptom = Symptom(
                cause=Cause.STALE_BATCH, since_step=run.since_step, found_step=step, in_loader=run.in_loader
            )
            self._symptoms.add(key, symptom)


def _holds_data(copy: torch.Tensor) -> bool:
    contents, size = bytes_of(copy), copy.element_size()
    return len({contents[at : at + size] for at in range(0, len(contents), size)}) >= MIN_VALUES
