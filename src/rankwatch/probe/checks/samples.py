"""Hashes the samples of a loader's first few hundred batches, so that the hub can find ranks or workers that repeat
each other's.

A copy can come at any later step, so these batches can't be sampled as those of the rounds are. Between torch's own
work this code is out of the CPU's caches, and each call costs microseconds. So once a loader is known to train, a fetch
only copies a few bytes of its batch, and many batches are then hashed together.
"""

import ctypes
import multiprocessing.process
import struct
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any
from weakref import ref
from zlib import crc32

import torch

from rankwatch.probe import cuda
from rankwatch.probe.checks.contents import MAX_FIELDS, MIN_LABELS, tensors_in
from rankwatch.probe.checks.loaders import Loader
from rankwatch.probe.checks.outbox import Outbox, is_readable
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
KNOWN_BATCHES = 4  # After this many, the loader is known to train, and not to give prompts.
MAX_UNWRITTEN = 64  # Batches whose bytes wait to be hashed. Each has at most 20 KB.


_WHOLE, _NOWHERE = object(), object()  # A batch is itself the tensor, or doesn't hold it directly.

_Rows = tuple[bytes, int, int, int]  # Parts of samples, joined. The bytes of a part and of an element, and all samples.


@dataclass
class _Pass:
    """One pass over a loader."""

    first_step: int
    fetched: int = 0
    # Once it is known to train: where a batch has its samples and its labels, the loader, and the rank's group.
    known: tuple[Any, Any, Loader, int] | None = None


class Samples:
    def __init__(self, timeline: Timeline, outbox: Outbox) -> None:
        self._timeline, self._outbox = timeline, outbox
        self.is_open = False
        self._kinds: set[tuple[object, ...]] = set()
        self._passes: dict[int, _Pass] = {MODEL_INPUT: _Pass(1)}  # By source.
        self._written = self._listed = self._fetched = self._opened_at_step = 0
        self._quick, self._listed_at = 0, 0.0
        self._unwritten: list[tuple[int, int, tuple[int, ...], int, _Rows]] = []
        self._producers: int | None = None
        self._last_input: Callable[[], object] = lambda: None

    def open(self) -> None:
        self.is_open, self._listed, self._fetched, self._opened_at_step = True, 0, 0, self._timeline.steps
        self._quick = 0

    def close(self) -> None:
        self.is_open = False
        self._passes.clear()
        self.flush()

    def begin_pass(self, source: int, loader: Loader) -> None:
        if loader.kind not in self._kinds and len(self._kinds) < MAX_KINDS:
            self._kinds.add(loader.kind)
            self.open()
        if self.is_open:
            self._passes.pop(source, None)
            self._passes[source] = _Pass(self._timeline.steps + 1)
            if len(self._passes) > MAX_PASSES:
                del self._passes[next(iter(self._passes))]

    def see_fetch(self, source: int, batch: Any) -> bool:
        """Count a fetch. Returns whether its batch has been listed at once, so that `add` isn't to be called."""
        if (own := self._passes.get(source)) is not None:
            own.fetched += 1
            if own.known is not None:
                place, labels_place, loader, group = own.known
                main = batch if place is _WHOLE else _field(batch, place)
                if is_readable(main) and main.is_cpu and main.is_contiguous() and (rows := _read_rows(main)):
                    labels = 0 if labels_place is _NOWHERE else _hash_labels(_field(batch, labels_place))
                    values = own.first_step, loader.order, (own.fetched - 1) % (loader.workers or 1), loader.workers
                    self._unwritten.append((self._timeline.steps + 1, group, values, labels, rows))
                    self._count_batch()
                    return True
        self._fetched += 1
        if self._fetched > MAX_FETCHES:
            self.close()
        return False

    def flush(self) -> None:
        unwritten, self._unwritten = self._unwritten, []
        for listing in unwritten:
            self._write(*listing)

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
        self.flush()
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
        step, values = timeline.steps + 1, (own.first_step, loader.order, worker, workers)
        write = partial(self._write, step, group, values, _hash_labels(tensors[-1]) if has_labels else 0)
        if cuda.index_of(main) is not None or not main.is_contiguous():
            count = len(main) if main.dim() > 1 else 1
            self._outbox.fetch([_thin_out(main)], lambda copies: write(_read_rows(copies[0].contiguous(), count)))
            return
        write(_read_rows(main))
        if source != MODEL_INPUT and self._listed >= KNOWN_BATCHES and (place := _place(main, batch)) is not _NOWHERE:
            own.known = place, _place(tensors[-1], batch) if has_labels else _NOWHERE, loader, group

    def _count_batch(self) -> None:
        self._listed += 1
        at = self._timeline.clock.at
        self._quick += at - self._listed_at < MIN_BATCH_SECONDS
        self._listed_at = at
        is_quick = 2 * self._quick > self._listed  # Most of them are, whatever pauses came between.
        if self._listed >= LISTED_BATCHES or (self._listed == QUICK_BATCHES and is_quick):
            self.close()
        elif len(self._unwritten) >= MAX_UNWRITTEN:
            self.flush()

    def _count_producers(self) -> int:
        """How many processes, or threads that run the same function, may be making the batches."""
        if self._producers is None:
            targets = ((type(thread), getattr(thread, "_target", None)) for thread in threading.enumerate())
            alike = Counter((kind, id(getattr(target, "__code__", target))) for kind, target in targets)
            self._producers = len(getattr(multiprocessing.process, "_children", ())) or max(alike.values())
        return self._producers

    def _write(self, step: int, group: int, values: tuple[int, ...], labels: int, rows: _Rows | None) -> None:
        if rows is None:
            return
        joined, length, size, count = rows
        parts = struct.unpack(f"{length}s" * (len(joined) // length), joined)
        if parts[0][size:] == parts[0][:-size]:  # Constant samples are placeholders. Most batches have none.
            parts = tuple(part for part in parts if part[size:] != part[:-size])
        self._written += 1
        share, name = min(LISTED_SAMPLES / count, 1.0), pack_hashes([labels, *map(crc32, parts)])
        self._outbox.write(Topic.SAMPLES, step, group, self._written, *values, share, name=name)


def _place(tensor: torch.Tensor, batch: Any) -> Any:
    """The index or key at which a batch holds a tensor."""
    if batch is tensor:
        return _WHOLE
    items = batch.items() if isinstance(batch, Mapping) else enumerate(batch) if type(batch) in (list, tuple) else ()
    return next((key for key, value in islice(items, MAX_FIELDS) if value is tensor), _NOWHERE)


def _field(batch: Any, place: Any) -> Any:
    if type(batch) in (list, tuple):
        return batch[place] if type(place) is int and place < len(batch) else None
    return batch.get(place) if isinstance(batch, Mapping) else None


def _read_rows(tensor: torch.Tensor, of_samples: int = 0) -> _Rows | None:
    """Copy a part of each of the first samples of a contiguous tensor on the host. None if it is empty."""
    shape, dtype, total, first = tensor.shape, tensor.dtype, tensor.nbytes, tensor.data_ptr()
    if not total:
        return None
    count, size = shape[0] if len(shape) > 1 else 1, dtype.itemsize
    row_bytes, listed = total // count, min(count, LISTED_SAMPLES)
    length = FLOAT_BYTES if dtype.is_floating_point else INTEGER_BYTES
    if row_bytes <= INTEGER_BYTES:
        return ctypes.string_at(first, listed * row_bytes), row_bytes, size, of_samples or count
    if dtype.is_floating_point:
        first += (row_bytes - length) // (2 * size) * size
    starts = range(first, first + listed * row_bytes, row_bytes)
    return b"".join([ctypes.string_at(start, length) for start in starts]), length, size, of_samples or count


def _hash_labels(labels: Any) -> int:
    """One hash of a batch's last field. Labels stay the same where each worker augments the samples differently."""
    if not is_readable(labels) or not labels.is_cpu or not labels.is_contiguous() or labels.numel() < MIN_LABELS:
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
