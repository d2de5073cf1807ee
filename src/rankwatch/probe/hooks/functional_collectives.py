"""Counts functional collectives, which DTensor, tensor parallelism and compiled code use, and their bytes.

They reach the process group from C++, so the wrappers of its methods don't see them.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook
from rankwatch.probe.hooks.disguises import SameOperator
from rankwatch.probe.traffic import ASYNCHRONOUS, BY_NAME, size_of

# The operators of `torch.ops._c10d_functional` for each collective. Each release of torch has only some of them.
_OPERATORS = {
    "all_gather": ("all_gather_into_tensor", "all_gather_into_tensor_out", "all_gather_into_tensor_coalesced"),
    "all_reduce": ("all_reduce", "all_reduce_", "all_reduce_coalesced", "all_reduce_coalesced_"),
    "all_to_all": ("all_to_all_single",),
    "broadcast": ("broadcast", "broadcast_"),
    "recv": ("irecv",),
    "reduce_scatter": ("reduce_scatter_tensor", "reduce_scatter_tensor_out", "reduce_scatter_tensor_coalesced"),
    "send": ("isend",),
}
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def install(context: HookContext, hook: Hook) -> None:
    if not dist.is_available():
        return

    def counter(name: str) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
        collective = BY_NAME[name]

        def count(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if not (args and _moves_data(args[0])) or (group := _group(kwargs.get("group_name", args[-1]))) is None:
                return None
            ranks = group.size()
            size = size_of(args[0]) * (ranks if name == "all_gather" else 1)
            context.traffic.count(collective, size, ranks, ASYNCHRONOUS)
            return group

        return count

    def update_sequence(group: Any, _result: object) -> None:
        if context.timeline.is_training_flow():
            context.groups.update(group)

    for name, operators in _OPERATORS.items():
        for operator in operators:
            if (packet := getattr(torch.ops._c10d_functional, operator, None)) is not None:
                for entry in (packet, packet.default):  # Eager code calls the first, and compiled code the second.
                    hook.bracket(entry, "_op", counter(name), update_sequence, SameOperator)


def _moves_data(tensors: Any) -> bool:
    """Whether this call is the one that communicates.

    A tensor subclass or a mode takes the call in Python. It then calls the operator again with plain tensors, or, as
    in tracing or for a result that activation checkpointing has kept, not at all.
    """
    tensor = tensors[0] if isinstance(tensors, list | tuple) and tensors else tensors
    if type(tensor) not in _PLAIN or tensor.is_meta:
        return False
    return not (torch._C._len_torch_dispatch_stack() or torch._C._is_torch_function_mode_enabled())


def _group(group: Any) -> Any:
    """The group that is given as itself or by name, or None if there is none. The operator then raises."""
    if isinstance(group, str):
        try:
            group = torch._C._distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
        except RuntimeError:
            return None
    return group if isinstance(group, dist.ProcessGroup) else None
