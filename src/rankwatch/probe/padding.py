"""Measures how much of a batch is padding. It reads only tensors in host memory, so it never waits for a GPU."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import torch

from rankwatch.probe.checks.outbox import is_readable
from rankwatch.schema.script_facts import Padding

# A larger batch is read at evenly spaced rows and positions, which takes about a tenth of a millisecond.
MAX_ROWS, MAX_POSITIONS = 32, 128
MIN_POSITIONS = 16  # A shorter second dimension is more likely to be features than a sequence.
MAX_DEPTH, MAX_ITEMS = 3, 16  # They bound the search in a batch.
STRAY_SHARE = 0.05  # The value that pads may occur this often among the data too, as an end-of-text token does.
_KEYS = ("attention_mask", "input_ids", "tokens")


def sequences_in(batch: Any) -> torch.Tensor | None:
    """The tensor that best shows a batch's lengths: its attention mask, its tokens, or else its first tensor."""
    return next(_tensors(batch, 0), None)


def padding_of(tensor: torch.Tensor) -> Padding | None:
    """The padding of a tensor of rows by positions, with or without features. None if it can't be read as such."""
    if not (is_readable(tensor) and tensor.is_cpu and tensor.dim() in (2, 3) and tensor.numel()):
        return None
    if tensor.shape[1] < MIN_POSITIONS or tensor.is_complex():
        return None
    part = tensor.detach()[:: -(-tensor.shape[0] // MAX_ROWS), :: -(-tensor.shape[1] // MAX_POSITIONS)]
    rows = (part[:, :, 0] if part.dim() == 3 else part).tolist()
    is_float = tensor.is_floating_point()
    lengths = _lengths(rows, is_float) or _lengths([row[::-1] for row in rows], is_float, only_zero=True)
    if not lengths:
        return Padding(padding_ratio=0.0, trimmable_ratio=0.0)
    width = len(rows[0])
    return Padding(padding_ratio=1 - sum(lengths) / len(lengths) / width, trimmable_ratio=1 - max(lengths) / width)


def _lengths(rows: list[list[Any]], is_float: bool, only_zero: bool = False) -> list[int] | None:
    """Each row's length, if one value fills the rows' ends and hardly occurs anywhere else."""
    pad = 0 if is_float or only_zero else Counter(row[-1] for row in rows).most_common(1)[0][0]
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
