"""A stack frame, and whether it is in the user's code or in a library."""

import re
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

_HERE = (sysconfig.get_path("stdlib") + "/", str(Path(__file__).parents[1]) + "/", "<")
_ANYWHERE = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3\.\d+t?/")  # A saved dump is from another machine.


@dataclass(frozen=True)
class Frame:
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.function}, {self.file.rpartition('/')[2]}:{self.line}"


def is_users(file: str) -> bool:
    return not file.startswith(_HERE) and not _ANYWHERE.search(file)


def users_frame(frames: Iterable[Frame]) -> Frame | None:
    """The innermost frame outside the standard library and installed packages."""
    return next((frame for frame in frames if is_users(frame.file)), None)
