"""Takes a digest of a batch from an even sample of it, at a cost that doesn't grow with its size."""

import ctypes
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any, NamedTuple

import torch

from rankwatch.probe.checks.fingerprints import local_part
from rankwatch.probe.checks.outbox import Outbox, digest, is_readable

SAMPLED = 251  # About this many elements are read from each field: enough to tell batches apart, and cheap to copy.
MAX_FIELDS = 8  # With MAX_DEPTH, this bounds the cost of a large or deeply nested batch.
MAX_DEPTH = 4
MIN_LABELS = 8  # With fewer in a batch, binary labels are too often equal by chance, even in three or four batches.

_Field = torch.Tensor | bytes


class BatchDigest(NamedTuple):
    whole: int
    labels: int  # Of the last field, which is usually the labels. 0 if that is no tensor, or is too small.
    samples: list[torch.Tensor]  # What was read of the batch's tensors, on the host.


def digest_batch(outbox: Outbox, batch: Any, then: Callable[[BatchDigest], object]) -> bool:
    """Call `then` with the batch's digest, once a sample of each field is on the host.

    Returns False and never calls it if any field can't be read, since the rest might be a mask that all ranks share.
    """
    fields: list[_Field] = []
    if not (_collect(batch, fields, 0) and fields):
        return False
    has_labels = isinstance(fields[-1], torch.Tensor) and fields[-1].numel() >= MIN_LABELS
    plain = [field if isinstance(field, bytes) else None for field in fields]  # A view would keep the batch alive.

    def on_copied(copies: list[torch.Tensor]) -> None:
        contents = map(bytes_of, copies)
        digests = [digest(next(contents) if field is None else field) for field in plain]
        then(BatchDigest(digest(digests), digests[-1] if has_labels else 0, copies))

    outbox.fetch([field for field in fields if isinstance(field, torch.Tensor)], on_copied)
    return True


def bytes_of(copy: torch.Tensor) -> bytes:
    """The memory of a copy that `Outbox.fetch` has made."""
    return ctypes.string_at(copy.data_ptr(), copy.nbytes)


def tensors_in(item: Any, depth: int = 0) -> list[torch.Tensor]:
    """The tensors of a batch that can be read and may hold samples, with any token ids first."""
    if isinstance(item, torch.Tensor):
        item = local_part(item)
        return [item] if is_readable(item) and item.dim() and item.numel() and item.dtype is not torch.bool else []
    if not isinstance(item, list | tuple):
        if isinstance(item, Mapping):
            item = [item.get("input_ids"), *islice(item.values(), MAX_FIELDS)]
        else:
            item = [getattr(item, name, None) for name in getattr(item, "__dataclass_fields__", ())]
    parts = islice(item, MAX_FIELDS if depth < MAX_DEPTH else 0)
    return [tensor for part in parts for tensor in tensors_in(part, depth + 1)]


def _collect(item: Any, fields: list[_Field], depth: int) -> bool:
    """Append samples of an item's fields. Returns False if one can't be read."""
    if item is None or len(fields) >= MAX_FIELDS:
        return True
    if isinstance(item, torch.Tensor):
        item = local_part(item)
        if not is_readable(item):
            return False
        if item.numel():
            fields.append(_sample(item))
    elif isinstance(item, str | bytes):
        fields.append(repr(item[:: _spacing(len(item))]).encode())
    elif isinstance(item, int | float):
        fields.append(repr(item).encode())
    elif hasattr(item, "__array_interface__") and hasattr(item, "flat") and not item.dtype.hasobject:
        fields.append(item.flat[:: _spacing(item.size)].tobytes())
    else:
        if isinstance(item, Mapping):
            item = item.values()
        elif hasattr(item, "__dataclass_fields__"):
            item = [getattr(item, name, None) for name in item.__dataclass_fields__]
        elif not isinstance(item, list | tuple):
            return False
        return depth < MAX_DEPTH and all(_collect(part, fields, depth + 1) for part in islice(item, MAX_FIELDS))
    return True


def _spacing(length: int) -> int:
    """The distance between samples. It is odd, so that they seldom fall in one column, which may be all padding."""
    return length // SAMPLED | 1


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    tensor, count = tensor.detach(), tensor.numel()
    if tensor.is_contiguous():
        spacing = _spacing(count)
        return tensor.as_strided((count // spacing,), (spacing,))
    # A slice of a larger tensor. Flattening it whole would copy it, so its longest sides are thinned out first.
    while tensor.numel() > 4 * SAMPLED:
        side = max(range(tensor.dim()), key=tensor.size)
        tensor = tensor[(slice(None),) * side + (slice(None, None, max(2, tensor.size(side) // 8)),)]
    return tensor.contiguous()
