"""Reads a process's Python stacks from outside, with py-spy. It never pauses the process."""

import functools
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

import msgspec

from rankwatch.schema.finding import Frame

DUMP_WITHIN_SECONDS = 5.0
_NOT_THE_USERS = (sysconfig.get_path("stdlib") + "/", str(Path(__file__).parents[1]) + "/", "<")


@dataclass(frozen=True)
class Stack:
    thread: str | None
    is_main: bool
    frames: tuple[Frame, ...]  # Innermost first.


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


@functools.cache
def py_spy() -> str | None:
    """A virtual environment's programs need not be on the PATH."""
    return shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")


def dump(pid: int) -> list[Stack]:
    """Every thread's stack, or none if py-spy is missing or denied."""
    if (program := py_spy()) is None:
        return []
    try:
        command = [program, "dump", "--nonblocking", "--json", "--pid", str(pid)]
        output = subprocess.run(command, capture_output=True, timeout=DUMP_WITHIN_SECONDS, check=True).stdout
        threads = msgspec.json.decode(output, type=list[_SpyThread])
    except (OSError, subprocess.SubprocessError, msgspec.DecodeError):
        return []
    return [
        Stack(
            thread.thread_name,
            thread.os_thread_id == pid or thread.thread_name == "MainThread",
            tuple(frame_of(frame.filename, frame.line, frame.name) for frame in thread.frames),
        )
        for thread in threads
    ]


def frame_of(file: str, line: int, name: str) -> Frame:
    """py-spy qualifies a function's name on some versions of Python and not on others."""
    return Frame(file, line, name.rpartition(".")[2])


def is_users(file: str) -> bool:
    return not file.startswith(_NOT_THE_USERS) and "/site-packages/" not in file and "/dist-packages/" not in file


def users_frame(frames: tuple[Frame, ...]) -> Frame | None:
    """The innermost frame outside the standard library and installed packages."""
    return next((frame for frame in frames if is_users(frame.file)), None)


def main_frames(stacks: list[Stack]) -> tuple[Frame, ...]:
    return next((stack.frames for stack in stacks if stack.is_main), ())
