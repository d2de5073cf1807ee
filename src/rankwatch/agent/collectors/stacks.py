"""Reads a process's Python stacks from outside, with py-spy. It never pauses the process."""

import functools
import os
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from rankwatch.base.frames import Frame, TrainingLoop, users_frame
from rankwatch.schema.stack_request import Stack

T = TypeVar("T")
Frames = tuple[Frame, ...]  # Innermost first.

DUMP_WITHIN_SECONDS = 5.0  # A dump takes a fraction of a second, so one that takes this long is stuck.
# Native code has no frame. So while a native function that the probe wraps runs, the innermost frame is in these files.
_WRAPPER_FILES = ("/rankwatch/probe/guard.py", "/rankwatch/probe/hooks/collective_calls.py")
# The wrapped functions that these call do the rank's own work: the autograd engine, the profiler and file writers.
_OWN_WORK_CALLERS = ("/torch/autograd/", "/safetensors/")


@dataclass(frozen=True)
class _SpyFrame:
    name: str
    filename: str
    line: int


@dataclass(frozen=True)
class _SpyThread:
    thread_name: str | None
    os_thread_id: int | None
    frames: list[_SpyFrame]
    owns_gil: bool = False


@functools.cache
def py_spy() -> str | None:
    """The path of py-spy, or None. Looks in the virtual environment first, which need not be on the PATH."""
    return shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")


def is_denied(pid: int) -> bool:
    """Whether the kernel forbids this process, and so its py-spy, to read another's memory."""
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def run_dump(pid: int, threads_type: type[list[T]], *options: str) -> list[T]:
    """Run `py-spy dump`, and decode its list of threads. It is empty if py-spy is missing, denied or stuck."""
    if (program := py_spy()) is None:
        return []
    try:
        command = [program, "dump", "--nonblocking", *options, "--json", "--pid", str(pid)]
        output = subprocess.run(command, capture_output=True, timeout=DUMP_WITHIN_SECONDS, check=True).stdout
        return msgspec.json.decode(output, type=threads_type)
    except (OSError, subprocess.SubprocessError, msgspec.DecodeError):
        return []


def dump(pid: int) -> list[Stack]:
    """Every thread's stack, or none if py-spy is missing or denied."""
    return [
        Stack(
            thread.thread_name,
            thread.os_thread_id == pid or thread.thread_name == "MainThread",
            tuple(frame_of(frame.filename, frame.line, frame.name) for frame in thread.frames),
            thread.os_thread_id,
            thread.owns_gil,
        )
        for thread in run_dump(pid, list[_SpyThread])
    ]


def frame_of(file: str, line: int, name: str) -> Frame:
    """A frame with the function's bare name. py-spy adds the class on some versions of Python only."""
    return Frame(file, line, name.rpartition(".")[2])


def main_frames(stacks: list[Stack]) -> Frames:
    return next((stack.frames for stack in stacks if stack.is_main), ())


def training_stack(stacks: list[Stack], loop: TrainingLoop | None = None) -> Stack | None:
    """The stack that best shows what the process is doing.

    That is the training thread's. If that is the main thread and it only joins another that is in the user's code,
    it is the other's.
    """
    for stack in stacks:
        if loop is not None and stack.thread == loop.thread and not stack.is_main:
            return stack
    main = next((stack for stack in stacks if stack.is_main), None)
    frames = main.frames[:4] if main else ()
    if not frames or any(f.function in ("join", "_shutdown") and f.file.endswith("/threading.py") for f in frames):
        return next((stack for stack in stacks if not stack.is_main and users_frame(stack.frames)), main)
    return main


def other_gil_holder(stacks: list[Stack], loop: TrainingLoop | None = None) -> Stack | None:
    """The thread in the user's code that holds the GIL, unless that is the training thread."""
    training = training_stack(stacks, loop)
    return next((each for each in stacks if each.holds_gil and each is not training and users_frame(each.frames)), None)


def waits_for_loader(frames: Frames) -> bool:
    return any(frame.file.endswith("/torch/utils/data/dataloader.py") for frame in frames)


def waits_for_ranks(frames: Frames) -> bool:
    """Whether a stack is in one of torch's collectives, or in a native call that the probe wraps because it waits.

    A stack doesn't show which native function a wrapper has called. It is taken to be one that waits, unless the
    wrapper's caller shows otherwise.
    """
    if frames[0].file.endswith("/torch/distributed/distributed_c10d.py"):
        return True
    caller = next((frame for frame in frames if "/rankwatch/probe/" not in frame.file), frames[-1])
    is_own_work = starts_backward(caller) or any(part in caller.file for part in _OWN_WORK_CALLERS)
    return frames[0].file.endswith(_WRAPPER_FILES) and not is_own_work


def starts_backward(frame: Frame) -> bool:
    return frame.function in ("_engine_run_backward", "custom_backward")  # Megatron calls the engine from the second.


def is_in_worker_loop(frames: Frames) -> bool:
    return any(frame.function == "_worker_loop" for frame in frames)


def in_worker(frames: Frames) -> Frames:
    """A loader worker's own frames, without those that it inherited from its rank at the fork."""
    names = [frame.function for frame in frames]
    return frames[: names.index("_worker_loop") + 1] if "_worker_loop" in names else frames
