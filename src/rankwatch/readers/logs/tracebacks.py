"""Puts tracebacks together from their lines, which may be interleaved with those of other ranks."""

import re
import signal
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any

from rankwatch.base.frames import Frame, where_of
from rankwatch.readers.logs.prefixes import Line, rank_of
from rankwatch.schema.ending import Failure
from rankwatch.schema.logs import Crashed, Event, Raised, Waited

MAX_ERROR_CHARACTERS = 600  # Enough for the first lines of NCCL's errors, which say whose fault it is.
MAX_FRAMES = 200  # The innermost are kept.
MAX_OPEN = 1024  # Tracebacks that are being printed at once.
PATIENCE_LINES = 200  # After this many lines that add to no traceback, the open ones count as cut short.
MESSAGE_LINES = 4  # After an exception's first line, this many may go on with its message or chain another to it.

_FRAME = re.compile(r'File "([^"]{1,500})", line (\d{1,9}),? in (\S{1,200})|File "([^"]{1,500})", line (\d{1,9})$')
_RICH_FRAME = re.compile(r"(\S{1,500}):(\d{1,9}) ?in ?(\S{1,200})")
_RECORDED_FRAME = re.compile(r"#\d{1,4} (\S{1,200}) from (\S{1,500}):(\d{1,9})$")  # From the Flight Recorder.
_EXCEPTION = re.compile(r"(\s{0,8})((?:[A-Za-z_][\w<>]{0,80}\.){0,12})([A-Za-z_]\w{0,80})(?:\(\w{1,80}\))?(:|$)")
_ERROR_NAME = re.compile(r"(?:Error|Exception|Interrupt|Exit|StopIteration|ExceptionGroup)$")
_CLASS_NAME = re.compile(r"_?[A-Z]\w*[a-z]\w*|timeout|\w*error")
_CHAINED = ("During handling of the above", "The above exception was the direct cause")
_IN_THREAD = re.compile(r"Exception in thread|Process \w{1,40}-\d{1,9}(?::\d+)?:$")
_HARMLESS = re.compile(r"Exception ignored|--- Logging error|Error in atexit|UserWarning: Error detected in")
# The line with which mp.spawn, or Ray Train, introduces a rank's last traceback.
_OF_RANK = re.compile(r"-- Process (\d{1,5}) terminated with the following|\[Rank (\d{1,5})(?: Error Snippet)?\]:?$")
_FATAL = re.compile(r"Fatal Python error: (.{1,40})")
_FATAL_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating point exception": signal.SIGFPE,
    "Floating-point exception": signal.SIGFPE,
}
# Code that the user didn't write, wherever it lies: Inductor's output, a command's stub, Ray's Cython,
# and the standard library on Windows.
_GENERATED = re.compile(r"/torchinductor_|/c[a-z2-7]{51}\.py$|/bin/[\w-]+$|^python/ray/|/Lib/(?!site-packages)")
_LAUNCHER_FILE = re.compile(r"torch/distributed/(?:launcher/api|elastic/agent/|elastic/rendezvous/dynamic)")
# These only report that a rank failed.
_LAUNCHER_ERRORS = frozenset(
    {"ChildFailedError", "ProcessRaisedException", "ProcessExitedException", "SignalException"}
    | {"RayTaskError", "TrainingFailedError", "WorkerGroupError", "ActorDiedError", "RayActorError"}
)
_OUTERMOST = ("<module>", "_run_module_as_main")
_ZEROS = str.maketrans("123456789", "0" * 9)


class _Form(Enum):
    PYTHON = auto()
    HEADLESS = auto()  # Frames whose first line is missing. They may be a stack that someone printed.
    FATAL = auto()  # From `faulthandler`.
    RECORDED = auto()  # Where the collective that timed out was called.


@dataclass
class _Open:
    """A traceback that is being printed."""

    form: _Form
    place: dict[str, Any]  # The fields of `Event`.
    frames: deque[Frame] = field(default_factory=lambda: deque(maxlen=MAX_FRAMES))
    margin: str = ""  # What a logger puts before each line, with zeros for digits.
    is_uncaught: bool = False
    wrapped: str = ""  # The rows so far of a frame that Rich has wrapped.
    is_quoted: bool = False
    is_from_top: bool = False  # It starts at the script's outermost frame.
    in_thread: bool = False
    is_harmless: bool = False
    signal: int | None = None
    earlier: Failure | None = None  # The first exception of its chain.
    failure: Failure | None = None  # Set once its last line has come.
    last_line: int = 0
    lines_since: int = 0


class Tracebacks:
    """`place_of` gives the fields of an event at a line, and `record` takes each finished event."""

    def __init__(self, place_of: Callable[[Line], dict[str, Any]], record: Callable[[Event], None]) -> None:
        self._place_of, self._record = place_of, record
        self._open: dict[object, _Open] = {}
        self._patience = 0

    @property
    def wants_next_line(self) -> bool:
        return self._patience > 0 and bool(self._open)

    def finish(self) -> None:
        for key in list(self._open):
            self._close(key)

    def feed(self, line: Line) -> bool:
        """Returns whether the line was part of a traceback."""
        key = _key_of(line)
        current, text = self._open.get(key), line.text
        if self._add_frame(key, current, line) or self._begin(key, current, line):
            self._patience = PATIENCE_LINES
            return True
        self._patience -= 1
        if self._patience == 0:
            self.finish()
            current = None
        if current is None:
            if line.from_excepthook and _is_exception(text, strictly=True):  # The rest of its traceback is cut off.
                return self._end(self._start(key, _Form.HEADLESS, line), line, text)
            return False
        if current.margin:
            if not text.translate(_ZEROS).startswith(current.margin):
                return False
            text = text[len(current.margin) :]
        if current.failure is not None:
            return self._add_to_message(key, current, line, text)
        if current.form in (_Form.FATAL, _Form.RECORDED):
            if current.frames:
                self._close(key)
            return False
        if current.frames and _is_exception(text, strictly=current.form is _Form.HEADLESS):
            return self._end(current, line, text)
        return text.startswith((" ", "│"))

    def _add_frame(self, key: object, current: _Open | None, line: Line) -> bool:
        """Takes a line that names a frame, in the format of Python, Rich or the Flight Recorder."""
        text = line.text
        if 'File "' in text and (match := _FRAME.search(text)):
            is_in_message = current is not None and current.failure is not None and line.from_excepthook
            if is_in_message or _is_exception(text, strictly=True):  # Some messages quote a stack.
                return False
            file = (match[1] or match[4]).replace("\\", "/")
            frame = Frame(file, int(match[2] or match[5]), match[3] or "<module>")
        elif current is not None and text.startswith("│"):
            # Rich draws a box, in which a long path goes on in the next row, and source code is indented.
            current.wrapped = "" if text.startswith(("│  ", "│ ❱")) else current.wrapped[-500:] + text.strip("│ ")
            if (match := _RICH_FRAME.fullmatch(current.wrapped)) is None:
                return False
            frame, current.wrapped, current.is_from_top = Frame(match[1], int(match[2]), match[3]), "", True
        elif text.startswith("#") and (match := _RECORDED_FRAME.match(text)):
            # Only the line before these frames has a rank's prefix.
            current = next((each for each in reversed(self._open.values()) if each.form is _Form.RECORDED), None)
            if current is not None:
                current.frames.appendleft(Frame(match[2], int(match[3]), match[1]))
            return True
        else:
            return False
        if current is None or current.failure is not None or current.form is _Form.RECORDED:
            current = self._start(key, _Form.HEADLESS, line)
        if not current.frames:
            current.is_from_top |= frame.function in _OUTERMOST
        current.margin = text[: match.start()].rstrip().translate(_ZEROS)
        if current.form is not _Form.FATAL:
            current.frames.append(frame)
        elif len(current.frames) < MAX_FRAMES:
            current.frames.appendleft(frame)
        return True

    def _begin(self, key: object, current: _Open | None, line: Line) -> bool:
        """Takes a traceback's first line, or a line that introduces one."""
        text = line.text
        is_introduced = current is not None and not current.frames and current.form is _Form.PYTHON
        if "Traceback (most recent call last)" in text:
            if current is not None and "Original Traceback" in text:  # A loader worker's, which has the true line.
                current.failure, current.form = None, _Form.PYTHON
            elif not is_introduced:
                self._start(key, _Form.PYTHON, line)
        elif "most recent call first):" in text and ("Current thread" in text or text.startswith("Stack (")):
            fatal = current.signal if current else None
            self._start(key, _Form.FATAL, line, replacing=fatal is not None).signal = fatal
        elif "Fatal Python" in text and (match := _FATAL.search(text)):
            self._start(key, _Form.FATAL, line).signal = _FATAL_SIGNALS.get(match[1], signal.SIGABRT)
        elif "Stack trace of the failed collective:" in text:
            self._start(key, _Form.RECORDED, line)
        elif current is not None and current.failure is not None and any(words in text for words in _CHAINED):
            current.earlier, current.failure, current.form = current.earlier or current.failure, None, _Form.PYTHON
            current.frames.clear()
        elif _IN_THREAD.match(text):
            self._start(key, _Form.PYTHON, line).in_thread = True
        elif _HARMLESS.search(text):
            self._start(key, _Form.PYTHON, line).is_harmless = True
        elif match := _OF_RANK.match(text):
            writer = line.writer._replace(local_rank=rank_of(match[1]), rank=rank_of(match[2]))
            self._start(key, _Form.PYTHON, line._replace(writer=writer)).is_uncaught = True
        else:
            return False
        return True

    def expect(self, line: Line, of_rank: Line) -> None:
        """Notes that the traceback which starts on this line is the one that a rank died of."""
        started = self._start(_key_of(line), _Form.PYTHON, of_rank)
        started.is_uncaught = started.is_quoted = True

    def _start(self, key: object, form: _Form, line: Line, *, replacing: bool = False) -> _Open:
        if key in self._open and not replacing:
            self._close(key)
        if len(self._open) >= MAX_OPEN:
            self._close(next(iter(self._open)))
        started = self._open[key] = _Open(form, self._place_of(line))
        return started

    def _end(self, current: _Open, line: Line, text: str) -> bool:
        """Takes the exception's own line. The traceback stays open, since its message or a chain may go on."""
        current.failure = Failure(error=text.strip()[:MAX_ERROR_CHARACTERS], where=_where(current))
        current.is_uncaught |= line.from_excepthook and not current.margin
        current.last_line, current.lines_since, self._patience = line.number, 0, PATIENCE_LINES
        return False  # The line may also be a launcher's message, or NCCL's.

    def _add_to_message(self, key: object, current: _Open, line: Line, text: str) -> bool:
        """Takes a line after the exception's own. Only under torch's prefix is it certain to be more of the message."""
        assert current.failure is not None
        current.lines_since += 1
        if line.from_excepthook or text.startswith("nccl"):
            error = f"{current.failure.error}\n{text.strip()}"[:MAX_ERROR_CHARACTERS]
            current.failure = replace(current.failure, error=error)
        elif current.lines_since >= MESSAGE_LINES:
            self._close(key)
        return False

    def _close(self, key: object) -> None:
        done = self._open.pop(key)
        if done.form is _Form.RECORDED:
            self._record(Waited(**done.place, where=_where(done)))
        elif done.form is _Form.FATAL:
            if done.signal is not None:
                self._record(Crashed(**done.place, signal=done.signal, where=_where(done)))
        elif (
            (failure := done.failure or done.earlier) and not done.is_harmless and not _is_from_launcher(done, failure)
        ):
            if done.earlier is not None and done.failure is not None:
                failure = replace(failure, origin=done.earlier.error, where=failure.where or done.earlier.where)
            self._record(
                Raised(
                    **done.place,
                    failure=failure,
                    length_lines=done.last_line - done.place["line"],
                    first_where=done.earlier.where if done.earlier else None,
                    is_uncaught=done.is_uncaught,
                    is_from_top=done.is_from_top and not done.margin,
                    is_quoted=done.is_quoted,
                    in_thread=done.in_thread,
                )
            )


def _key_of(line: Line) -> object:
    """Whose traceback a line belongs to: its rank's or, if it names no rank, its writer's."""
    return line.writer if line.writer.rank is None else line.writer.rank


def _is_exception(text: str, *, strictly: bool) -> bool:
    """Whether a line is an exception, and not source code or another rank's `Epoch: 3`."""
    if (match := _EXCEPTION.match(text)) is None:
        return False
    indent, module, name, colon = match.groups()
    if _ERROR_NAME.search(name):
        return bool(colon) or len(indent) < 4
    is_class = bool(_CLASS_NAME.fullmatch(name)) and bool(module or sum(map(str.isupper, name)) > 1)
    return is_class and not strictly and len(indent) < 4


def _is_from_launcher(done: _Open, failure: Failure) -> bool:
    """Whether a traceback is the launcher's own, which only reports that a rank failed."""
    name = re.split(r"[:(\s]", failure.error, maxsplit=1)[0].rpartition(".")[2]
    if name == "CalledProcessError":
        return any("/commands/launch.py" in frame.file or "distributed/launch" in frame.file for frame in done.frames)
    is_rendezvous = name.startswith(("Rendezvous", "Dist"))  # It lost its peers, and no rank will say so.
    in_launcher = any(_LAUNCHER_FILE.search(frame.file) for frame in done.frames)
    return name in _LAUNCHER_ERRORS or (in_launcher and not is_rendezvous and not done.is_from_top)


def _where(done: _Open) -> Frame | None:
    return where_of([frame for frame in reversed(done.frames) if not _GENERATED.search(frame.file)])
