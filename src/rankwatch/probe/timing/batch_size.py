"""Reads the samples and tokens of a batch from its shapes. No value is read, so padding counts as tokens."""

import sys
from collections.abc import Mapping
from functools import lru_cache
from itertools import islice
from typing import Any

import torch

_TOKEN_KEYS = ("input_ids", "tokens", "input")
_TOKEN_TYPES = (torch.int64, torch.int32)
_SEQUENCES, _TENSOR = (list, tuple), torch.Tensor
_MAX_DEPTH = 4  # With _MAX_ITEMS, bounds the search in a batch that holds no tensor.
_MAX_ITEMS = 16

Size = tuple[int, int, int]  # Samples, tokens and elements. What is unknown is 0.


def batch_size(batch: Any, expected: int | None = None, depth: int = 0) -> Size | None:
    """The size of a batch, read from its first tensor, or None. `expected` is the loader's `batch_size`."""
    if type(batch) in _SEQUENCES and batch and type(first := batch[0]) is _TENSOR and len(batch) != expected:
        try:  # Most batches are a list of tensors, and their shapes repeat, so the size is cached.
            if size := _known_size(first.shape, first.dtype, expected):
                return size
        except (RuntimeError, TypeError):  # It has no shape, or a symbolic one, which can't be hashed.
            return _tensor_size(first, expected)
    if isinstance(batch, torch.Tensor):
        return _tensor_size(batch, expected)
    if depth == _MAX_DEPTH:
        return None
    if isinstance(batch, list | tuple):
        if expected and len(batch) == expected and _is_list_of_samples(batch, expected):
            return expected, 0, 0
        items: Any = batch
    elif isinstance(batch, Mapping):
        items = next(([batch[key]] for key in _TOKEN_KEYS if key in batch), None) or batch.values()
    elif hasattr(type(batch), "__dataclass_fields__"):
        items = (getattr(batch, name, None) for name in batch.__dataclass_fields__)
    else:
        shape = getattr(batch, "shape", None)  # Such as a NumPy array.
        return (shape[0], 0, 0) if isinstance(shape, tuple) and shape and isinstance(shape[0], int) else None
    for item in islice(items, _MAX_ITEMS):
        if size := batch_size(item, expected, depth + 1):
            return size
    return None


def deciding_tensor(batch: Any, expected: int | None) -> torch.Tensor | None:
    """The first item of a list or a tuple, if its shape and dtype and the batch's length alone give the size."""
    if type(batch) in _SEQUENCES and batch and type(first := batch[0]) is _TENSOR and len(batch) != expected:
        return first if not first.is_nested and first.ndim > 1 else None
    return None


def is_traced() -> bool:
    """Whether `torch.jit.trace` or FX is recording the model. Its inputs are then no batch, and have no real shape."""
    fx = sys.modules.get("torch.fx._symbolic_trace")
    return torch._C._is_tracing() or getattr(fx, "_is_fx_tracing_flag", False)


def _tensor_size(tensor: torch.Tensor, expected: int | None) -> Size | None:
    try:
        return _shape_size(tensor.shape, tensor.dtype, expected)
    except RuntimeError:  # A strided nested tensor has no shape.
        return tensor.size(0), 0, 0


def _shape_size(shape: torch.Size, dtype: torch.dtype, expected: int | None) -> Size | None:
    if not shape:
        return None
    if len(shape) == 1:
        return shape[0], 0, 0
    if type(shape[1]) is not int:  # A jagged nested tensor.
        return shape[0], 0, 0
    time_first = expected is not None and shape[0] > expected and shape[1] == expected
    tokens = shape[0] * shape[1] if len(shape) == 2 and dtype in _TOKEN_TYPES else 0
    return shape[1 if time_first else 0], tokens, shape.numel()


_known_size = lru_cache(_shape_size)


def _is_list_of_samples(batch: list[Any] | tuple[Any, ...], expected: int) -> bool:
    """Whether the items are samples that were never stacked, such as images of many sizes, and not fields."""
    first = batch[0]
    if isinstance(first, torch.Tensor):
        return not first.is_nested and expected not in first.shape[:1] and all(_like(first, item) for item in batch)
    return isinstance(first, str)


def _like(first: torch.Tensor, item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.dim() == first.dim() and item.dtype == first.dtype
