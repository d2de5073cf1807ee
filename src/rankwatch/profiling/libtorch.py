"""Stops torch's profiler on another thread and without the GIL, by calling libtorch's exported functions.

Stopping the profiler, saving its events and freeing them take about 7 µs for each event. Torch's Python bindings hold
the GIL throughout, and stop the profiler only on the thread that started it. Its C++ interface, in
`torch/csrc/autograd/profiler_kineto.h`, lets one thread leave the profiler and another join it.
"""

import ctypes
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import addressof, c_char, c_char_p, c_int64, c_size_t, c_void_p
from functools import cache

import torch

# A symbol's name fixes its arguments, but not its result or the layout of a class. Before adding a release, compare
# `disableProfiler` and `ProfilerResult` in its header with what is below, and run `make test-torch` with it.
RELEASES = ("2.13.", "2.14.")
MACHINE = "x86_64"  # Here a function that returns a `unique_ptr` takes the result's address as its first argument.
RESULT_BYTES = 64  # `sizeof(ProfilerResult)`: a number, two vectors and a pointer.

_LEAVE = "_ZN5torch8autograd8profiler28disableProfilerInChildThreadEv"
_JOIN = "_ZN5torch8autograd8profiler27enableProfilerInChildThreadEv"
_STOP = "_ZN5torch8autograd8profiler15disableProfilerEv"
_SAVE = "_ZN5torch8autograd8profiler14ProfilerResult4saveERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
_FREE = "_ZN5torch8autograd8profiler14ProfilerResultD1Ev"
_RUN, _LAST_ERROR = "torch_parallel_for", "torch_exception_get_what_without_backtrace"


class _SaveArguments(ctypes.Structure):
    """A `ProfilerResult`, and after it a `std::string` as libstdc++ lays it out."""

    _fields_ = (("result", c_char * RESULT_BYTES), ("path", c_char_p), ("length", c_size_t), ("unused", c_char * 16))


def is_supported() -> bool:
    return (
        torch.__version__.startswith(RELEASES)
        and platform.machine() == MACHINE
        and hasattr(torch._C._profiler._ExperimentalConfig, "trace_only")
        and all(hasattr(_library(), name) for name in (_LEAVE, _JOIN, _STOP, _SAVE, _FREE, _RUN, _LAST_ERROR))
    )


def leave_profiler() -> None:
    """Stop recording this thread. No profiler may start until some thread has been through `stopped_profiler`."""
    _call(_LEAVE)


@contextmanager
def stopped_profiler() -> Iterator[Callable[[str], None]]:
    """Stop the profiler after `leave_profiler`. Yields a function that saves its events, which are freed on exit."""
    pointer, arguments = c_void_p(), _SaveArguments()
    _call(_JOIN)
    _call(_STOP, addressof(pointer))
    # The result is moved, so that it lies before the path as `_call` needs. Its old 64 bytes are never freed, since
    # the job may have replaced the allocator.
    ctypes.memmove(addressof(arguments), pointer, RESULT_BYTES)

    def save(path: str) -> None:
        arguments.path = encoded = os.fsencode(path)
        arguments.length = len(encoded)
        _call(_SAVE, addressof(arguments), RESULT_BYTES)

    try:
        yield save
    finally:
        _call(_FREE, addressof(arguments))


def _call(symbol: str, address: int = 0, offset: int = 1) -> None:
    """Call a C++ function with the arguments `address` and `address + offset`, of which it may take fewer.

    A C++ exception that reached ctypes would abort the rank. So the call goes through `torch_parallel_for` of torch's
    stable C interface, which catches it. Given a range that is no longer than its grain, that calls the function once,
    on this thread, with the two ends of the range.
    """
    library = _library()
    if library[_RUN](c_int64(address), c_int64(address + offset), c_int64(offset), library[symbol], None):
        raise RuntimeError(ctypes.CFUNCTYPE(c_char_p)((_LAST_ERROR, library))().decode(errors="replace"))


@cache
def _library() -> ctypes.CDLL:
    """Torch's extension module, through which the symbols of the libraries that it has loaded are found."""
    return ctypes.CDLL(torch._C.__file__)
