"""Runs operators on fake tensors, and notes the memory and the work that each would take."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException, FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from rankwatch.planning.fakes import stays_real
from rankwatch.planning.misfits import check_operands

NEVER = 1 << 62
NEEDS_VALUES = (DataDependentOutputException, DynamicOutputShapeException)
# The work charged for each byte of output, since norms and activation functions are memory-bound and have almost no
# FLOPs. In the time that it moves a byte, a CPU does about 10 FLOPs and an H100 about 300.
_FLOPS_PER_BYTE = 50


@dataclass(eq=False)
class Storage:
    """The lifetime of one tensor storage. Times are counted in operators run."""

    size: int  # 0 for what existed before the forward pass.
    born: int
    died: int = NEVER
    written: int = -1  # Its last change in place.


class Meter(TorchDispatchMode):
    """A dispatch mode that records each operator's work, and when each storage is allocated and freed."""

    def __init__(self, existing: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.storages: list[Storage] = []
        self.work: list[int] = []  # By operator.
        self.nodes: list[int] = []  # By operator: the number of the autograd node that runs, or that is made next.
        self.live_bytes = self.peak_bytes = 0
        self._living: dict[int, tuple[Storage, object]] = {}
        for tensor in existing:
            self.storage(tensor)

    @property
    def now(self) -> int:
        return len(self.work)

    def storage(self, tensor: Tensor, *, is_new: bool = False) -> Storage:
        if tensor.layout != torch.strided:
            return Storage(0, self.now)
        memory = tensor.untyped_storage()
        key = id(memory)
        if key not in self._living:
            storage = Storage(memory.nbytes() if is_new else 0, self.now)
            self._living[key] = storage, weakref.ref(memory, lambda _: self._free(key))
            self.storages.append(storage)
            self.live_bytes += storage.size
        return self._living[key][0]

    def _free(self, key: int) -> None:
        storage, _ = self._living.pop(key)
        storage.died = self.now
        self.live_bytes -= storage.size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":  # Asks for a tensor's device.
            return func(*args, **kwargs)
        operands = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        check_operands(func, args)
        result = _run(func, args, kwargs, operands)
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
        for tensor in outputs:
            storage = self.storage(tensor, is_new=not func.is_view and not func._schema.is_mutable)
            if func._schema.is_mutable:
                storage.written = self.now
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        node = torch._C._current_autograd_node()
        self.nodes.append(torch.autograd._get_sequence_nr() if node is None else node._sequence_nr())
        work = 0 if func.is_view else _FLOPS_PER_BYTE * sum(t.numel() * t.element_size() for t in outputs)
        if node is None and (count_flops := flop_registry.get(func.overloadpacket)):
            work += count_flops(*args, **kwargs, out_val=result)
        self.work.append(work)
        return result


def _run(func: Any, args: Any, kwargs: Any, operands: list[Tensor]) -> Any:
    """Run an operator. It runs on real values if its operands are real and its results may stay real."""
    if any(isinstance(operand, FakeTensor) for operand in operands) or func.namespace != "aten":
        return func(*args, **kwargs)
    if not func._schema.is_mutable and not func.is_view:
        try:
            result = func(*args, **kwargs)
        except NEEDS_VALUES:
            result = None
        if not all(stays_real(leaf) for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            return result
    with _disable_current_modes():
        return func(*args, **kwargs)
