"""Hashes the samples of a loader's first few hundred batches, so that the hub can find ranks or workers that repeat
each other's.

A copy can come at any later step, so these batches can't be sampled as those of the rounds are.
"""

import ctypes
import multiprocessing.process
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import ref
from zlib import crc32

import torch

from rankwatch.probe import cuda
from rankwatch.probe.checks.contents import tensors_in
from rankwatch.probe.checks.loaders import Loader
from rankwatch.probe.checks.outbox import Outbox
from rankwatch.probe.timing.batches import MODEL_INPUT
from rankwatch.probe.timing.timeline import Timeline
from rankwatch.schema.checks import LISTED_BATCHES, LISTED_SAMPLES, UNKNOWN_WORKER, Order, Topic, pack_hashes

# If batches come faster than this, hashing them would take over 1% of the time, so only the first few are hashed.
MIN_BATCH_SECONDS, QUICK_BATCHES, SETTLED_BATCHES = 0.003, 96, 32
MAX_FETCHES = 4 * LISTED_BATCHES  # The batches of evaluation and of inference are fetched too, and never listed.
MAX_KINDS = 8  # Of loaders, each of which has its first batches listed.
MAX_PASSES = 16  # Some loops build a new loader for each epoch.
# Token ids may begin with a prompt that all samples share. Other values are read from the middle, past any border.
INTEGER_BYTES, FLOAT_BYTES = 1024, 256
MIN_LABELS = 8  # Fewer are too often equal by chance.


@dataclass
class _Pass:
    """One pass over a loader."""

    first_step: int
    fetched: int = 0


class Samples:
    def __init__(self, timeline: Timeline, outbox: Outbox) -> None:
        self._timeline, self._outbox = timeline, outbox
        self.is_open = False
        self._kinds: set[tuple[object, ...]] = set()
        self._passes: dict[int, _Pass] = {MODEL_INPUT: _Pass(1)}  # By source.
        self._written = self._listed = self._fetched = self._opened_at_step = 0
        self._settled_at = 0.0
        self._producers: int | None = None
        self._last_input: Callable[[], object] = lambda: None

    def open(self) -> None:
        self.is_open, self._listed, self._fetched, self._opened_at_step = True, 0, 0, self._timeline.steps

    def close(self) -> None:
        self.is_open = False
        self._passes.clear()

    def begin_pass(self, source: int, loader: Loader) -> None:
        if loader.kind not in self._kinds and len(self._kinds) < MAX_KINDS:
            self._kinds.add(loader.kind)
            self.open()
        if self.is_open:
            self._passes.pop(source, None)
            self._passes[source] = _Pass(self._timeline.steps + 1)
            if len(self._passes) > MAX_PASSES:
                del self._passes[next(iter(self._passes))]

    def see_fetch(self, source: int) -> None:
        if (own := self._passes.get(source)) is not None:
            own.fetched += 1
        self._fetched += 1
        if self._fetched > MAX_FETCHES:
            self.close()

    def see_round(self) -> None:
        """Stop waiting for batches if the loader that trains isn't one whose pass was seen to begin."""
        timeline = self._timeline
        patience = LISTED_BATCHES if self._listed else SETTLED_BATCHES
        if self.is_open and timeline.steps - self._opened_at_step > patience:
            self.close()

    def add(self, source: int, loader: Loader, batch: Any, group: int) -> None:
        """List a batch that trains the model. If no loader gave it, it is the model's input."""
        timeline, own = self._timeline, self._passes.get(source)
        if own is None or timeline.batches.needs_inputs:  # Prompts are repeated on purpose, for several rollouts.
            return
        self._count_batch()
        tensors = tensors_in(batch)
        if (main := max(tensors, key=torch.Tensor.numel, default=None)) is None:
            return
        workers, worker = loader.workers, (own.fetched - 1) % max(loader.workers, 1)
        if source == MODEL_INPUT:
            if self._last_input() is main:  # The script makes several passes over each batch.
                return
            self._last_input = ref(main)
            workers, worker = self._count_producers() if main._base is None else 0, UNKNOWN_WORKER
        has_labels = workers > 1 and source != MODEL_INPUT and loader.order is Order.STREAM and tensors[-1] is not main
        rows = len(main) if main.dim() > 1 else 1
        values = own.first_step, loader.order, worker, workers, min(LISTED_SAMPLES / rows, 1.0)
        write = partial(self._write, timeline.steps + 1, group, values, _hash_labels(tensors[-1]) if has_labels else 0)
        if cuda.index_of(main) is None and main.is_contiguous():
            write(_hash_rows(main))
        else:
            self._outbox.fetch([_thin_out(main)], lambda copies: write(_hash_rows(copies[0].contiguous())))

    def _count_batch(self) -> None:
        self._listed += 1
        at = self._timeline.clock.at
        if self._listed == SETTLED_BATCHES:
            self._settled_at = at
        is_quick = at - self._settled_at < MIN_BATCH_SECONDS * (QUICK_BATCHES - SETTLED_BATCHES)
        if self._listed >= LISTED_BATCHES or (self._listed == QUICK_BATCHES and is_quick):
            self.close()

    def _count_producers(self) -> int:
        """How many processes, or threads that run the same function, may be making the batches."""
        if self._producers is None:
            targets = ((type(thread), getattr(thread, "_target", None)) for thread in threading.enumerate())
            alike = Counter((kind, id(getattr(target, "__code__", target))) for kind, target in targets)
            self._producers = len(getattr(multiprocessing.process, "_children", ())) or max(alike.values())
        return self._producers

    def _write(self, step: int, group: int, values: tuple[float, ...], labels: int, hashes: list[int]) -> None:
        self._written += 1
        self._outbox.write(Topic.SAMPLES, step, group, self._written, *values, name=pack_hashes([labels, *hashes]))


def _hash_rows(tensor: torch.Tensor) -> list[int]:
    """Hash a part of each of the first samples of a contiguous tensor on the host. Constant ones are left out."""
    rows, size = len(tensor) if tensor.dim() > 1 else 1, tensor.element_size()
    row_bytes, first = tensor.nbytes // rows, tensor.data_ptr()
    length = min(row_bytes, FLOAT_BYTES if tensor.is_floating_point() else INTEGER_BYTES)
    if tensor.is_floating_point():
        first += (row_bytes - length) // (2 * size) * size
    parts = [ctypes.string_at(first + row * row_bytes, length) for row in range(min(rows, LISTED_SAMPLES))]
    return [crc32(part) for part in parts if part[size:] != part[:-size]]


def _hash_labels(labels: torch.Tensor) -> int:
    """One hash of a batch's last field. Labels stay the same where each worker augments the samples differently."""
    if not labels.is_cpu or not labels.is_contiguous() or labels.numel() < MIN_LABELS:
        return 0
    part, size = ctypes.string_at(labels.data_ptr(), min(labels.nbytes, INTEGER_BYTES)), labels.element_size()
    return crc32(part) if part[size:] != part[:-size] else 0


def _thin_out(tensor: torch.Tensor) -> torch.Tensor:
    """A small view of each of the first samples, such as the middle line of an image."""
    tensor = tensor.detach()[:LISTED_SAMPLES] if tensor.dim() > 1 else tensor.detach()[None]
    while tensor.dim() > 2:
        side = min(range(1, tensor.dim()), key=tensor.size)
        tensor = tensor.select(side, tensor.size(side) // 2)
    return tensor[:, : INTEGER_BYTES // tensor.element_size()]
