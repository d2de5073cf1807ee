"""Tells the user's own code from libraries."""

import re
import sysconfig
from collections.abc import Iterable
from pathlib import Path

from rankwatch.schema.finding import Frame

_HERE = (sysconfig.get_path("stdlib") + "/", str(Path(__file__).parents[1]) + "/", "<")
_ANYWHERE = re.compile(r"/(site|dist)-packages/|/lib(64)?/python3\.\d+t?/")  # A saved dump is from another machine.


def is_users(file: str) -> bool:
    return not file.startswith(_HERE) and not _ANYWHERE.search(file)


def users_frame(frames: Iterable[Frame]) -> Frame | None:
    """The innermost frame outside the standard library and installed packages."""
    return next((frame for frame in frames if is_users(frame.file)), None)
