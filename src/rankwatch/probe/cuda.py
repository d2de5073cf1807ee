"""Everything that the probe asks of CUDA. Nothing here creates a context or synchronises."""

import os
from typing import Any

import torch

from rankwatch.schema.rank import AllocatorMemory


def index_of(tensor: torch.Tensor) -> int | None:
    """The index of the GPU that holds a tensor, or None if it isn't on one."""
    return tensor.device.index if tensor.is_cuda else None


def index_in_use() -> int | None:
    """The current GPU, if this process already has a context on it."""
    if not torch.cuda.is_initialized():
        return None
    index = torch.cuda.current_device()
    return index if torch._C._cuda_hasPrimaryContext(index) else None  # type: ignore[attr-defined]


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. No event may be recorded or queried meanwhile."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def select_on_this_thread(index: int | None) -> None:
    """Make a GPU that already has a context current on a new thread: GPU `index`, or any if that is None.

    A new thread's device is 0, and an event's `query` doesn't change that. CUDA's runtime creates a context on the
    current device when a call needs one, which would take about 500 MB of GPU 0 for each rank.
    """
    if index is None:
        index = next((index for index, has_context in enumerate(contexts()) if has_context), None)
    if index is not None:
        torch.cuda.set_device(index)


def has_single_queue() -> bool:
    """Whether all streams share one hardware queue, as Megatron requires for tensor parallelism."""
    return os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS", "").strip() == "1"


def new_event(*, timing: bool = True) -> Any:
    return torch.cuda.Event(enable_timing=timing)


def current_stream(index: int) -> Any:
    return torch.cuda.current_stream(index)


def uuid(index: int) -> str:
    return str(torch.cuda.get_device_properties(index).uuid)


def total_bytes(index: int) -> int | None:
    return getattr(torch.cuda.get_device_properties(index), "total_memory", None)


def contexts() -> list[bool]:
    """For each visible GPU, whether this process has a context on it."""
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [torch._C._cuda_hasPrimaryContext(index) for index in range(count)]  # type: ignore[attr-defined]


def allocator_memory(index: int) -> AllocatorMemory | None:
    """The caching allocator's statistics, or None if it reports none."""
    stats = torch.cuda.memory_stats_as_nested_dict(index)
    if "allocated_bytes" not in stats:
        return None
    allocated = stats["allocated_bytes"]["all"]
    reserved = stats["reserved_bytes"]["all"]["current"]
    return AllocatorMemory(allocated["current"], reserved, allocated["peak"], stats.get("num_alloc_retries", 0))
