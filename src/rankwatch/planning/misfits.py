"""Repeats the checks of dtypes and embedding indices that real kernels make and fake tensors skip."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

_aten = torch.ops.aten
_TAKE_ONE_TYPE = frozenset({_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm, _aten.convolution})


def check_operands(func: Any, args: tuple[Any, ...]) -> None:
    if func.overloadpacket in _TAKE_ONE_TYPE:
        types = sorted({str(arg.dtype) for arg in args if isinstance(arg, Tensor)})
        if len(types) > 1:
            raise TypeError(f"{' and '.join(types)} can't be mixed")
    elif func.overloadpacket is _aten.embedding:
        table, indices = args[:2]
        if not isinstance(indices, FakeTensor) and indices.numel():
            with _disable_current_modes():
                extremes = int(indices.min()), int(indices.max())
            for index in extremes:
                if not 0 <= index < table.shape[0]:
                    raise IndexError(f"index {index} is outside its {table.shape[0]} rows")
