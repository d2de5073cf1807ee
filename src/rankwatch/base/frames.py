"""A stack frame, and whether it is in the user's code or in a library."""

import re
import sysconfig
from collections.abc import Iterable, Sequence
from pathlib import Path

from rankwatch.base.records import Record

_SOURCE = Path(__file__).parents[2]
_LOCAL_LIBRARIES = (sysconfig.get_path("stdlib") + "/", f"{_SOURCE}/rankwatch/", f"{_SOURCE}/_rankwatch_auto.py", "<")
# Library paths on any machine, since a saved stack dump may come from another.
_LIBRARY_PATH = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3\.\d+t?/")
_INSTALLED_PATH = re.compile(r"/(site|dist)-packages/(?!(torch|functorch|rankwatch)/|_rankwatch_auto\.py)")

Lines = tuple[str, int, int]


class Frame(Record):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.function}, {self.file.rpartition('/')[2]}:{self.line}"


class TrainingLoop(Record):
    """Where a rank's training loop runs."""

    thread: str = "MainThread"
    # The user's line that hands the whole loop to an installed package, such as `trainer.train()`. Every step is
    # inside it, so it doesn't explain why one is slow or stuck.
    trainer_call: Frame | None = None
    # The statements that make the batches, apart from a `DataLoader`: the file, first line and last line of each.
    data_lines: tuple[Lines, ...] = ()

    def makes_batches(self, frame: Frame) -> bool:
        return any(file == frame.file and first <= frame.line <= last for file, first, last in self.data_lines)


def is_installed(file: str) -> bool:
    """Whether the file is in an installed package other than torch and rankwatch."""
    return bool(_INSTALLED_PATH.search(file))


def is_users(file: str) -> bool:
    """Whether the file is the user's code, and not the standard library, an installed package or rankwatch."""
    return not file.startswith(_LOCAL_LIBRARIES) and not _LIBRARY_PATH.search(file)


def users_frame(frames: Iterable[Frame]) -> Frame | None:
    """The innermost frame outside the standard library and installed packages."""
    return next((frame for frame in frames if is_users(frame.file)), None)


def where_of(frames: Sequence[Frame], loop: TrainingLoop | None = None) -> Frame | None:
    """The line to show for a stack, which is given innermost first.

    It is the user's innermost line. If there is none, or that line only calls a trainer, it is the innermost line
    outside torch and the standard library.
    """
    own, call = users_frame(frames), loop.trainer_call if loop else None
    if own is not None and (call is None or (own.file, own.line) != (call.file, call.line)):
        return own
    return next((frame for frame in frames if frame is own or is_installed(frame.file)), None)
