"""A stack frame, and whether it is in the user's code or in a library."""

import re
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_LOCAL_LIBRARIES = (sysconfig.get_path("stdlib") + "/", str(Path(__file__).parents[1]) + "/", "<")
# Library paths on any machine, since a saved stack dump may come from another.
_LIBRARY_PATH = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3\.\d+t?/")


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.function}, {self.file.rpartition('/')[2]}:{self.line}"


def is_users(file: str) -> bool:
    """Whether the file is the user's code, and not the standard library, an installed package or rankwatch."""
    return not file.startswith(_LOCAL_LIBRARIES) and not _LIBRARY_PATH.search(file)


def users_frame(frames: Iterable[Frame]) -> Frame | None:
    """The innermost frame outside the standard library and installed packages."""
    return next((frame for frame in frames if is_users(frame.file)), None)
