"""Turns an exception into a `Failure`: its message, its root cause and its stack frames."""

import re
import traceback
from collections.abc import Iterable
from types import FrameType

from rankwatch.base.frames import Frame, where_of
from rankwatch.base.text import encodable
from rankwatch.schema.ending import Failure

MAX_ERROR_LENGTH = 1000  # Characters, which is room for CUDA's long out-of-memory message.
MAX_FRAMES = 30  # With the two texts, this stays far inside the slot.
_MAX_NAME_LENGTH = 300
_MAX_CHAIN = 10  # A chain of causes can be a loop.
_TRACEBACK_LINE = re.compile(r'^  File "(.+)", line (\d+), in (.+)$', re.M)


def frames_of(walk: Iterable[tuple[FrameType, int]]) -> list[Frame]:
    """The frames as records. It reads no source file, since the disk may be what is stuck."""
    return [Frame(_text(frame.f_code.co_filename), line or 0, _text(frame.f_code.co_name)) for frame, line in walk]


def describe(error: BaseException) -> Failure:
    frames = frames_of(traceback.walk_tb(error.__traceback__))[::-1]
    text = _words(error)
    if "Original Traceback" in text:  # A loader worker's exception, which torch raises again with this text.
        rows = list(_TRACEBACK_LINE.finditer(text))
        frames[:0] = [Frame(_text(row[1]), int(row[2]), _text(row[3])) for row in reversed(rows)]
        said = re.search(r"^\S.*", text[rows[-1].end() :] if rows else text, re.M | re.S)
        text = f"{said[0].strip()} (in a loader worker)" if said else text
    origin = error
    for _ in range(_MAX_CHAIN):
        origin = origin.__cause__ or (None if origin.__suppress_context__ else origin.__context__) or origin
    return Failure(
        error=_text(text, MAX_ERROR_LENGTH),
        origin=None if origin is error else _text(_words(origin), MAX_ERROR_LENGTH),
        where=where_of(frames),
        frames=tuple(frames[:MAX_FRAMES]),
    )


def _words(error: BaseException) -> str:
    """The exception's type and message, by Python's own formatting, which copes with a `__str__` that raises."""
    lines = traceback.TracebackException(type(error), error, None, lookup_lines=False).format_exception_only()
    return "".join(lines).strip()


def _text(text: str, limit: int = _MAX_NAME_LENGTH) -> str:
    return encodable(text[:limit])
