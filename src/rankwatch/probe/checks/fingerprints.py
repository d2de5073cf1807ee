"""Takes the sum and the norm of a sample of each of a few tensors, without waiting for their device."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from rankwatch.probe.checks.outbox import Outbox, is_readable

RUNS, RUN_LENGTH = 16, 256  # A tensor with more elements than these cover is sampled in evenly spread runs.

T = TypeVar("T")
Fingerprint = tuple[float, float]


def local_part(tensor: Any) -> Any:
    """This rank's part of a DTensor, or the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def can_measure(tensor: Any) -> bool:
    """Whether it has values that can be read. A script may free a parameter's memory between steps."""
    local = local_part(tensor)
    return is_readable(local) and bool(local.is_floating_point() and local.numel() and local.untyped_storage().nbytes())


def measure(outbox: Outbox, tensors: Sequence[Any], then: Callable[[list[Fingerprint]], object]) -> None:
    """Call `then` with each tensor's fingerprint. It isn't called if there are no tensors."""
    figures = []
    for tensor in tensors:
        sample = _sample(local_part(tensor))
        figures += [sample.sum(), torch.linalg.vector_norm(sample)]

    def on_copied(copies: list[torch.Tensor]) -> None:
        values = [value for copy in copies for value in copy.tolist()]
        then(list(zip(values[::2], values[1::2], strict=True)))

    if figures:
        one_device = len({figure.device for figure in figures}) == 1
        outbox.fetch([torch.stack(figures)] if one_device else [figure[None] for figure in figures], on_copied)


def spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count` of the items, evenly spread, and among them the last."""
    return list(items[:: -max(-(-len(items) // count), 1)])[::-1]


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if (count := tensor.numel()) > RUNS * RUN_LENGTH:
        # Sample in memory order, which works for any dense layout, such as channels last.
        tensor = tensor.as_strided((RUNS, RUN_LENGTH), ((count - RUN_LENGTH) // (RUNS - 1), 1))
    return tensor.double()
