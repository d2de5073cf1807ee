"""Measures how much of a batch is padding. It reads only tensors in host memory, so it never waits for a GPU."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch

from rankwatch.probe.checks.outbox import is_readable
from rankwatch.schema.script_facts import Padding

# A larger batch is read at evenly spaced rows and positions, which takes about 0.3 ms.
MAX_ROWS, MAX_POSITIONS = 32, 128
MIN_POSITIONS = 16  # A shorter second dimension is more likely to be features than a sequence.
MAX_DEPTH, MAX_ITEMS = 3, 16  # They bound the search in a batch.
MAX_MASKS = 2  # Tensors that are tried as the mask. One may be the labels, which have the same shape.
STRAY_SHARE = 0.05  # The value that pads may occur this often among the data too, as an end-of-text token does.
_KEYS = ("attention_mask", "input_ids", "tokens")


def sequences_in(batch: Any) -> list[torch.Tensor]:
    """The tensor that best shows a batch's lengths, followed by those that have the shape of a mask for it.

    The best is the attention mask, the tokens, or else the first tensor.
    """
    tensors = [tensor for tensor in islice(_tensors(batch, 0), MAX_ITEMS) if not tensor.is_nested]
    masks = (other for other in tensors[1:] if other.shape == tensors[0].shape[:2] and other is not tensors[0])
    return [*tensors[:1], *islice(masks, MAX_MASKS)]


def padding_of(tensors: list[torch.Tensor]) -> Padding | None:
    """The padding of the tensors that `sequences_in` found. None if the first can't be read as rows by positions."""
    if not (rows := _rows(tensors[0])):
        return None
    width, is_float = len(rows[0]), tensors[0].is_floating_point()
    lengths = _lengths(rows, only_zero=is_float) or _lengths([row[::-1] for row in rows], only_zero=True)
    for mask in map(_rows, () if lengths else tensors[1:]):
        if mask and all(set(row) <= {0, 1} for row in mask):
            lengths = lengths or _lengths(mask, only_zero=True)
    lengths = lengths or [width]
    return Padding(padding_ratio=1 - sum(lengths) / len(lengths) / width, trimmable_ratio=1 - max(lengths) / width)


def _rows(tensor: torch.Tensor) -> list[list[Any]]:
    """A sample of a tensor of rows by positions. If it has features too, the first one stands for them."""
    if not (is_readable(tensor) and tensor.is_cpu and tensor.dim() in (2, 3) and tensor.numel()):
        return []
    if tensor.shape[1] < MIN_POSITIONS or tensor.is_complex():
        return []
    part = tensor.detach()[:: -(-tensor.shape[0] // MAX_ROWS), :: -(-tensor.shape[1] // MAX_POSITIONS)]
    return (part[:, :, 0] if part.dim() == 3 else part).tolist()


def _lengths(rows: list[list[Any]], *, only_zero: bool) -> list[int] | None:
    """Each row's length, if one value fills the rows' ends and hardly occurs anywhere else."""
    pad = 0 if only_zero else Counter(row[-1] for row in rows).most_common(1)[0][0]
    # In a mask of ones and zeros, the ones are the data even if most rows end in them.
    if pad == 1 and all(set(row) <= {0, 1} for row in rows):
        pad = 0
    lengths, strays = [], 0
    for row in rows:
        length = len(row)
        while length and row[length - 1] == pad:
            length -= 1
        lengths.append(length)
        strays += row.count(pad) - (len(row) - length)
    has_padding = min(lengths) < len(rows[0]) - 1  # One last token that all rows share is no padding.
    return lengths if has_padding and min(lengths) and strays <= STRAY_SHARE * sum(lengths) else None


def _tensors(batch: Any, depth: int) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        yield batch
    elif depth < MAX_DEPTH and isinstance(batch, Mapping | list | tuple):
        items = (
            [*(batch[key] for key in _KEYS if key in batch), *batch.values()] if isinstance(batch, Mapping) else batch
        )
        for item in islice(items, MAX_ITEMS):
            yield from _tensors(item, depth + 1)
