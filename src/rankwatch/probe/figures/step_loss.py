"""Works out the loss that a script would log for a step, from the tensors that it called `backward` on.

Those differ from it in two ways. A loss scaler has multiplied them, and a step may have several backward passes.
"""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

MIN_LOSS_SCALE = 1024  # Scales start at a power of two above this. A smaller factor may well be a batch size.
MAX_FACTORS = 4  # A loss is divided for accumulation and multiplied by a scale, by the script and by its framework.
_OWN_FOLDERS = (str(Path(torch.__file__).parent) + "/", str(Path(__file__).parents[2]) + "/")
_PRODUCTS, _QUOTIENTS = ("MulBackward0", "MulBackward1"), ("DivBackward0", "DivBackward1")


@dataclass(slots=True)
class Pass:
    """One backward pass. On a GPU its value arrives later."""

    site: object  # The line of the script that started it.
    data_seconds: float  # The rank's total time in `data`, which differs between passes on different batches.
    is_share: bool = False  # The script has weighted it, as in `loss / accumulation_steps`.
    scale: float = 1.0
    value: float | None = None


def loss_of(passes: list[Pass]) -> float | None:
    """The step's loss, or None if a pass's value is missing.

    Shares add up to the loss, and so do different losses of one batch, such as a GAN's on real and fake images.
    Otherwise the passes are micro-batches that the script didn't divide, and it would log their mean.
    """
    values = [each.value / each.scale for each in passes if each.value is not None and each.scale]
    if len(values) < len(passes):
        return None
    if len(values) == 1 or all(each.is_share for each in passes):
        return sum(values)
    are_terms = len({each.site for each in passes}) == len(passes) and passes[0].data_seconds == passes[-1].data_seconds
    return sum(values) if are_terms else sum(values) / len(values)


def calling_site() -> object:
    """The innermost call on this thread's stack that is neither torch's nor the probe's."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_OWN_FOLDERS):
        frame = frame.f_back
    return id(frame.f_code), frame.f_lasti


class Factors:
    """Reads the multiplications and divisions at the end of a loss's graph."""

    def __init__(self) -> None:
        self._has_scaled = False  # A dynamic scale may later fall below `MIN_LOSS_SCALE`.

    def read(self, loss: torch.Tensor, into: Pass, *, by_grad_scaler: bool) -> None:
        """Set the pass's `is_share`, and its `scale` if a scaler other than torch's has used a Python number."""
        node: Any = loss.grad_fn
        seeks_scale = True
        for _ in range(MAX_FACTORS):
            name = "" if node is None else node.name()
            if name in _PRODUCTS and seeks_scale and (scale := 1.0 if by_grad_scaler else self._scale_of(node)):
                into.scale, seeks_scale = scale, False
            elif name in _PRODUCTS or name in _QUOTIENTS:
                into.is_share = True
            elif name != "ToCopyBackward0":
                return
            node = next((before for before, _ in node.next_functions if before is not None), None)

    def _scale_of(self, product: Any) -> float | None:
        """The product's constant factor, if it is a loss scale.

        A factor that was saved through hooks is left alone: under activation checkpointing, reading it would run the
        forward pass again. Older releases of torch can't tell, so there no factor is read.
        """
        if getattr(getattr(product, "_raw_saved_other", None), "unpack_hook", True) is not None:
            return None
        try:
            factor = product._saved_other
        except RuntimeError:  # It was freed or overwritten. The script's own backward pass is about to say so.
            return None
        if type(factor) is not torch.Tensor or not factor.is_cpu or factor.dim() or factor.requires_grad:
            return None
        scale: Any = factor.tolist()
        if isinstance(scale, complex) or math.frexp(scale)[0] != 0.5:
            return None
        # Trainers multiply the loss by the number of ranks, to undo DDP's averaging, and log the product.
        world_size = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        self._has_scaled |= scale >= MIN_LOSS_SCALE and scale > world_size
        return float(scale) if self._has_scaled and scale >= 1 else None
