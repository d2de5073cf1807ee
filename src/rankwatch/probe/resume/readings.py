"""Reads an optimizer, its weights and a checkpoint's file, cheaply and without waiting for a device."""

import math
import os
import stat
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from rankwatch.base.text import encodable
from rankwatch.probe.checks.outbox import is_readable
from rankwatch.schema.checkpoints import FileMark, OptimizerState

SAMPLED_PARAMETERS = 8  # Spread over the model, since some never change, as an embedding's padding row doesn't.
SAMPLED_ELEMENTS = 32
MAX_NAME_CHARACTERS = 100
INDEX_FILE = ".metadata"  # Of `torch.distributed.checkpoint`.


def local_parameters(optimizer: Any) -> list[torch.Tensor]:
    """This rank's part of each parameter that the optimizer trains."""
    trained = (each for group in optimizer.param_groups for each in group["params"] if each.requires_grad)
    return [local for each in trained if (local := getattr(each, "_local_tensor", each)).numel()]


def sample_weights(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    """The first elements of a few parameters. Rank 0 has the same ones however many ranks share the model."""
    spacing = max(len(parameters) // SAMPLED_PARAMETERS, 1)
    samples = []
    for parameter in parameters[::-spacing][:SAMPLED_PARAMETERS]:
        # FSDP frees the storage of a parameter that isn't in use.
        if is_readable(parameter) and parameter.untyped_storage().size():
            row = parameter.detach()[(0,) * max(parameter.dim() - 1, 0)]
            samples.append(row.reshape(-1)[:SAMPLED_ELEMENTS].contiguous())
    return samples


def read_optimizer(name: str, optimizer: Any) -> OptimizerState:
    entries = [entry for entry in islice(optimizer.state.values(), SAMPLED_PARAMETERS) if isinstance(entry, dict)]
    has_state = any(isinstance(value, torch.Tensor) for entry in entries for value in entry.values())
    # Apex and Transformer Engine count steps in the group.
    counts = [_number(entry.get("step")) for entry in (*entries, *optimizer.param_groups[:1])]
    steps = max((int(count) for count in counts if count is not None), default=None)
    return OptimizerState(name=name, has_state=has_state, steps=steps, rates=highest_rate(optimizer))


def highest_rate(optimizer: Any) -> tuple[float, ...]:
    """The optimizer's highest learning rate, or nothing if that can't be read."""
    rates = [rate for group in optimizer.param_groups if (rate := _number(group.get("lr"))) is not None]
    return (max(rates),) if rates else ()


def mark_file(target: Any) -> FileMark | None:
    """Identify a file from its path, or from an open file. None for a buffer, a pipe or an object store."""
    try:
        name = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
        if not isinstance(name, str | os.PathLike):
            return None
        path = Path(name).absolute()
        found = path.stat()
    except (OSError, ValueError, TypeError):
        return None
    if not stat.S_ISREG(found.st_mode):
        return None
    return FileMark(
        name=encodable("/".join(path.parts[-2:]))[-MAX_NAME_CHARACTERS:],
        size_bytes=found.st_size,
        modified_ns=found.st_mtime_ns,
        is_index=path.name == INDEX_FILE,
    )


def _number(value: Any) -> float | None:
    """A finite number, unless reading it would wait for a GPU."""
    if isinstance(value, torch.Tensor):
        value = (
            value.detach().reshape(()).tolist() if is_readable(value) and value.is_cpu and value.numel() == 1 else None
        )
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None
