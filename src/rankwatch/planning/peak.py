"""The peak memory of a stretch of training: the GPU's tensors, or else the process's resident memory."""

import ctypes
import re
from contextlib import suppress
from pathlib import Path

import torch

_RESET_PEAK = "5"  # From proc(5), on clear_refs.


def uses_gpu() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.max_memory_allocated() > 0


def return_free_memory() -> None:
    """Give freed memory back to the system. glibc keeps it resident, which would hide a later, smaller peak."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def reset_peak() -> bool:
    """Reset the peak, and return whether that was possible."""
    if uses_gpu():
        torch.cuda.reset_peak_memory_stats()
        return True
    try:
        Path("/proc/self/clear_refs").write_text(_RESET_PEAK)
    except OSError:
        return False
    return True


def peak_bytes() -> int | None:
    if uses_gpu():
        return torch.cuda.max_memory_allocated()
    found = re.search(rb"^VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_bytes(), re.MULTILINE)
    return int(found[1]) * 1024 if found else None
