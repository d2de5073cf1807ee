"""Turns one log file into records. A file may hold a job's console, the kernel's lines, or both."""

import re
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from rankwatch.base.text import encodable
from rankwatch.readers.files import blocks_of, start_of
from rankwatch.readers.logs import kernel, launchers, watchdog
from rankwatch.readers.logs.prefixes import Line, plain, rank_of, split_line
from rankwatch.readers.logs.scan import Scanner
from rankwatch.readers.logs.tracebacks import MAX_ERROR_CHARACTERS, Tracebacks
from rankwatch.schema.logs import Event, Exited, Log, Raised, Writer
from rankwatch.schema.rank import MAX_RANKS

# A file's first events and its last ones are kept. The limit on each is its allowance of lines, divided by this.
LINES_PER_EVENT = 16
MIN_EVENTS = 16  # A rank's own file has fewer.
ERROR_FILE = "error.json"  # Under --log-dir.
# A line that looks like an error is shown with an exit that the launcher reports within this many lines. The launcher's
# lines about the other ranks come between.
COMPLAINT_WITHIN_LINES = 30
MIN_SIGNS = 2  # One line that looks like training, or like the kernel's, may be chance.

_PROGRESS = re.compile(
    r"(?i)(?<![a-z])(?:(?:step|iter|iteration|epoch|batch)\W{1,10}\d|loss\w{0,9}\W{1,5}\d)|it/s|s/it"
)
_COMPLAINT = re.compile(r"[Ee]rror|ERROR|can't open|Assertion|[Ff]atal|FATAL|invalid pointer|corrupt|No module named")
_STEP = re.compile(r"(?i)(?<![a-z])(?:step|iter|iteration)['\"]?[:= ]{1,10}(\d{1,9})(?![.\d])")
_TORCH = re.compile(
    r"NCCL (?:INFO|WARN|version (?!\S+ compiled))"  # With "compiled", it is the first line of a RAS report.
    r"|torch[./]distributed|\[Gloo\] Rank|OMP_NUM_THREADS|\[rankwatch\] "
)
_FAILED_AT = re.compile(r"\s{0,8}time\s{1,8}: (\d{4}-\d\d-\d\d)_(\d\d:\d\d:\d\d)")  # In torchrun's closing table.
_WORLD_SIZE = re.compile(
    r"\bn[rR]anks (\d{1,5})\b|Starting with (\d{1,5}) processes|is connected to (?P<peers>\d{1,5}) peer ranks"
    r"|(?:^|[,:(\[|] ?|dist_|using |with )(?:world[_ ]size|WORLD_SIZE)(?:: ?|=)(\d{1,5})\b"
)
_RAY_WORKER = re.compile(r"ip=(\S{1,100}), pid=(\d{1,9})\) world_rank=(\d{1,5})")
_LOG_DIR = re.compile(r"(.*)/attempt_(\d{1,6})/(\d{1,3})/[^/]+")
_RANK_IN_NAME = re.compile(r"(?<!node)(?<!node[_-])(?<!local)(?<!local[_-])(?<![a-z])rank[_.-]?(\d{1,5})(?!\d)")
_SLURM_JOB = re.compile(r"slurm[_-]\d+")


def read_log(path: Path, allowance: int, *, is_one_of_many: bool) -> Log:
    """The records of one file. `allowance` is about how many of its lines may be parsed."""
    parser = _Parser(*_named(path, is_one_of_many), allowance)
    scanner = Scanner(parser, allowance)
    recorded = _recorded_traceback(path)
    if recorded is not None:
        parser.expect_traceback()
    scanner.scan(blocks_of(path) if recorded is None else [recorded])
    log = parser.finish()
    log.lines, log.skipped_bytes = scanner.lines, scanner.skipped_bytes
    return log


def _recorded_traceback(path: Path) -> bytes | None:
    """The traceback in the `error.json` that torchrun's `@record` writes."""
    if path.name != ERROR_FILE:
        return None
    try:
        return str(msgspec.json.decode(start_of(path))["message"]["extraInfo"]["py_callstack"]).encode()
    except (msgspec.DecodeError, LookupError, TypeError, RecursionError):
        return None


class _Parser:
    def __init__(self, log: Log, of_file: Writer, allowance: int) -> None:
        self._log, self._of_file = log, of_file
        self._tracebacks = Tracebacks(self._place_of, self._record)
        self._summaries: dict[str, launchers.Summary] = {}
        self._limit = max(allowance // LINES_PER_EVENT, MIN_EVENTS)
        self._last_events: deque[Event] = deque(maxlen=self._limit)
        # Tracebacks that may have been caught. They are kept apart, so that a flood of them pushes out nothing else.
        self._printed: deque[Event] = deque(maxlen=max(self._limit // 16, MIN_EVENTS))
        self._last_progress = ""
        self._complaint: Line | None = None
        self._kernel_lines = self._parsed = 0

    @property
    def wants_next_line(self) -> bool:
        return self._tracebacks.wants_next_line

    def note_skipped(self) -> None:
        self._log.whole_from = self._parsed + 1

    def expect_traceback(self) -> None:
        line = Line("", 1, self._of_file)
        self._tracebacks.expect(line, line)

    def feed(self, text: str, number: int) -> None:
        log = self._log
        if kernel.HINT.search(text) and kernel.parse(plain(text), log):
            log.is_kernel = True
            return
        for line in split_line(text, number, self._of_file):
            if self._kernel_lines < MIN_SIGNS and kernel.is_kernel_line(text, line.text):
                self._kernel_lines += 1
            if line.writer is not self._of_file and len(log.writers) < self._limit:
                log.writers.add(line.writer)
            if line.text:
                self._parse(line)

    def finish(self) -> Log:
        log = self._log
        self._tracebacks.finish()
        log.events = sorted([*log.events, *self._last_events, *self._printed], key=lambda event: event.order)
        log.writers.add(self._of_file)
        log.is_kernel |= self._kernel_lines >= MIN_SIGNS
        log.is_console |= bool(log.events) or log.attempt is not None or log.progress >= MIN_SIGNS
        return log

    def _parse(self, line: Line) -> None:
        text, log = line.text, self._log
        self._parsed += 1
        summary = self._summaries.get(line.writer.stream)
        if summary is not None and text.lstrip().startswith("traceback : Traceback"):
            self._tracebacks.expect(line, line._replace(writer=summary.entry))
        if self._tracebacks.feed(line):
            return
        if " : " in text:
            if failed := _FAILED_AT.match(text):
                log.failed_at = f"{failed[1]} {failed[2]}"
            if summary is None and len(self._summaries) < self._limit:
                summary = self._summaries[line.writer.stream] = launchers.Summary()
            if summary is not None and (fields := summary.feed(text, line.writer)):
                self._record(Exited(**self._place_of(line) | fields))
                return
        if watchdog.HINT.search(text) and (event := watchdog.parse(text, self._place_of(line))):
            self._record(event)
        elif launchers.HINT.search(text) and (events := list(launchers.parse(text, self._place_of(line)))):
            for event in events:
                self._record(event)
        elif not line.from_excepthook and _PROGRESS.search(text, 0, 400):
            log.progress += 1
            self._last_progress, self._complaint = text, None
        elif not line.from_excepthook and _COMPLAINT.search(text, 0, 400) and "arning" not in text:
            self._complaint = line
        if "ank" in text or "orld" in text or "WORLD" in text or "processes" in text:
            self._note_ranks(line)
        log.has_torchrun |= "torch/distributed/run.py" in text or "torch.distributed.run" in text
        if not log.is_console:
            log.is_console = line.writer.rank != self._of_file.rank or bool(_TORCH.search(text))

    def _note_ranks(self, line: Line) -> None:
        log = self._log
        if match := _WORLD_SIZE.search(line.text):
            stated = int(match[match.lastindex or 1]) + bool(match["peers"])
            log.world_size = max(log.world_size, min(stated, MAX_RANKS))
        elif (match := _RAY_WORKER.search(line.text)) and len(log.writers) < self._limit:
            log.writers.add(Writer(line.writer.stream, rank_of(match[3]), host=match[1], pid=int(match[2])))

    def _place_of(self, line: Line) -> dict[str, Any]:
        step = _STEP.search(self._last_progress, 0, 400)
        return {
            "writer": line.writer,
            "file": self._log.file,
            "line": line.number,
            "order": self._parsed,
            "progress": self._log.progress,
            "step": int(step[1]) if step else None,
            "time": line.time,
        }

    def _record(self, event: Event) -> None:
        said, self._log.failed_at = self._complaint, event.time or self._log.failed_at
        if isinstance(event, Exited) and said is not None and event.line - said.number <= COMPLAINT_WITHIN_LINES:
            event = replace(event, complaint=said.text.strip()[:MAX_ERROR_CHARACTERS])
        if isinstance(event, Raised) and not event.is_uncaught:
            self._printed.append(event)
        elif len(self._log.events) < self._limit:
            self._log.events.append(event)
        else:
            if len(self._last_events) == self._limit:
                self._log.whole_from = max(self._log.whole_from, self._last_events[0].order + 1)
            self._last_events.append(event)


def _named(path: Path, is_one_of_many: bool) -> tuple[Log, Writer]:
    """An empty log, and its writer, from what the file's path says.

    A lone file with a rank in its name is often the whole job's console, so that name isn't trusted.
    """
    path = Path(encodable(str(path)))
    if match := _LOG_DIR.fullmatch(path.absolute().as_posix()):
        return Log(file=str(path), job=match[1], attempt=int(match[2])), Writer(match[1], local_rank=int(match[3]))
    stem = str(path.with_name(path.name.removesuffix(".gz").removesuffix(".out").removesuffix(".err") or path.name))
    slurm = _SLURM_JOB.match(path.name)
    named = (_RANK_IN_NAME.search(path.name) or _RANK_IN_NAME.search(path.parent.name)) if is_one_of_many else None
    log = Log(file=str(path), job=slurm[0] if slurm else stem, is_named_by_slurm=bool(slurm))
    log.is_of_one_rank = bool(named) and path.suffix in (".log", ".out", ".err", ".txt")
    return log, Writer(stem, rank_of(named[1]) if named else None)
