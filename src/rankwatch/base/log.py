"""The log of the agent and the hub: the format of its lines, and the thread that writes a file. Ranks keep no log.

Modules log with `logging.getLogger(__name__)`. Logging only appends to a queue in memory, so it never waits for a disk.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from rankwatch.base.redaction import HIDDEN
from rankwatch.base.text import printable

MAX_LINE_CHARACTERS = 2000  # Fits the console's longest block, and cuts an error that quotes a whole tensor.
MAX_TRACEBACK_LINES = 100  # The last lines are kept, since they name the error.
MAX_FILE_BYTES = 16 * 1024 * 1024  # Holds the start and the end of 2,048 agents. One older file is kept as well.
MAX_QUEUED_CHARACTERS = 4 * 1024 * 1024  # Enough for all agents of a large job to start while the disk is slow.
MIN_SECRET_LENGTH = 6  # A shorter part of a URL, such as "/hook", is too likely to occur in other text.

_own_logger = logging.getLogger("rankwatch")
_secrets: tuple[str, ...] = ()


def hide(*secrets: str) -> None:
    """Keep these out of this process's log. For a URL, also its path, query and password, which an error may quote."""
    global _secrets
    parts = {*_secrets, *secrets}
    for secret in secrets:
        with suppress(ValueError):
            if (url := urlsplit(secret)).netloc:
                parts |= {part for part in (url.path, url.query, url.password or "") if len(part) >= MIN_SECRET_LENGTH}
    _secrets = tuple(sorted(filter(None, parts), key=len, reverse=True))


def redact(text: str) -> str:
    """The text without the secrets that `hide` was given."""
    for secret in _secrets:
        text = text.replace(secret, HIDDEN).replace(repr(secret)[1:-1], HIDDEN)
    return text


def clean(text: str) -> str:
    """The text as one line of bounded length, without secrets or control characters."""
    text = redact(text)[:MAX_LINE_CHARACTERS]
    return text if text.isprintable() else printable(text)[:MAX_LINE_CHARACTERS]


def set_level(name: str) -> None:
    """Set the level of rankwatch's own loggers. Libraries stay at `warning`."""
    _own_logger.setLevel(name.upper())


def format_line(level: str, source: str, message: str, at: float) -> str:
    """A line of the log. The time is UTC, so that the lines of different nodes sort together."""
    stamp = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(at))
    return clean(f"{stamp}.{int(at % 1 * 1000):03d}Z {level} {source}: {message}")


def dropped_line(count: int) -> str:
    """The line that stands in the place of lost ones."""
    return format_line("WARNING", "log", f"{count} lines were dropped, as they could not be written", time.time())


class _Handler(logging.Handler):
    def __init__(self, take: Callable[[int, list[str]], None]) -> None:
        super().__init__()
        self._take = take

    def emit(self, record: logging.LogRecord) -> None:
        try:
            message = record.getMessage()
        except Exception as error:  # `logging` would print this on the job's console.
            message = f"{record.msg!r} could not be formatted ({type(error).__name__})"
        lines = [format_line(record.levelname, record.name.removeprefix("rankwatch."), message, record.created)]
        if record.exc_info:
            # Indented, so that a line break in an exception's message can't start what looks like a new entry.
            traceback = logging.Formatter().formatException(record.exc_info).split("\n")
            lines += [clean(f"    {line}") for line in traceback[-MAX_TRACEBACK_LINES:]]
        self._take(record.levelno, lines)


@contextmanager
def capturing(take: Callable[[int, list[str]], None]) -> Iterator[None]:
    """Pass the level and the lines of every log record to `take`, which must not block. Any thread may call it.

    An exception that ends the block, or ends any thread, is logged with its traceback.
    """
    handler, level, thread_hook = _Handler(take), _own_logger.level, threading.excepthook

    def log_thread_failure(failure: threading.ExceptHookArgs) -> None:
        _own_logger.error("the thread %s failed", failure.thread and failure.thread.name, exc_info=failure.exc_value)

    logging.getLogger().addHandler(handler)
    threading.excepthook = log_thread_failure
    try:
        yield
    except Exception:
        _own_logger.critical("exiting on an uncaught exception", exc_info=True)
        raise
    finally:
        threading.excepthook = thread_hook
        logging.getLogger().removeHandler(handler)
        _own_logger.setLevel(level)


class LogFile:
    """Appends lines to a file from its own thread. Lines that are added before `open` wait for it.

    If the disk is stuck or full, lines are dropped, and the log says how many once it can be written again.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queued: list[str] = []
        self._queued_characters = self._dropped = 0
        self._is_open = self._is_writing = False

    def add(self, lines: list[str]) -> None:
        with self._changed:
            if self._queued_characters >= MAX_QUEUED_CHARACTERS:
                self._dropped += len(lines)
                return
            self._queued += lines
            self._queued_characters += sum(map(len, lines))
            self._changed.notify_all()

    def open(self, path: Path) -> None:
        self._is_open = True
        threading.Thread(target=self._work, args=(path,), name=path.name, daemon=True).start()

    def flush(self, timeout_seconds: float) -> bool:
        """Wait for the queue to be written. Returns whether it was, with no lines missing from the file's end."""
        with self._changed:
            done = self._is_open and self._changed.wait_for(
                lambda: not (self._queued or self._is_writing), timeout_seconds
            )
            return done and not self._dropped

    def _work(self, path: Path) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queued)
                lines, dropped = self._queued, self._dropped
                self._queued, self._queued_characters, self._is_writing = [], 0, True
            try:
                _append(path, [*lines, dropped_line(dropped)] if dropped else lines)
                newly_dropped = -dropped
            except OSError:
                newly_dropped = len(lines)
            with self._changed:
                self._dropped, self._is_writing = self._dropped + newly_dropped, False
                self._changed.notify_all()


def _append(path: Path, lines: list[str]) -> None:
    """Append the lines. A file that they would overfill is first renamed to NAME.1."""
    content = "".join(f"{line}\n" for line in lines).encode()
    with suppress(FileNotFoundError):
        if path.stat().st_size + len(content) > MAX_FILE_BYTES:
            path.replace(f"{path}.1")
    with path.open("ab") as file:
        file.write(content)
