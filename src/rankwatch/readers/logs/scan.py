"""Picks the lines of a log that are worth parsing, so that a gigabyte of it takes seconds.

Python can parse about 100,000 lines a second, but it can search for a fixed string at gigabytes a second. So only these
lines are parsed: the first ones, those with a mark, a few before each of those, and the rest of an open traceback.
"""

import math
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Protocol

from rankwatch.readers.files import BLOCK_BYTES, as_text

# The messages that the parsers know have one of these, or are next to a line that has. Each costs 0.5 s a gigabyte.
# So a shell's `Segmentation fault` without `core dumped` has none: it is found only near a mark or an end of the log.
MARKS = (
    b"most recent call",
    b'", line ',
    b"Error: ",
    b"what():",
    b"ProcessGroupNCCL",
    b"WorkNCCL(",
    b"timed out after",
    b"due to timeout",
    b"terminated with",
    b"exitcode",
    b" signal",
    b"Killing subprocess",
    b"return code",
    b"Worker PID",
    b"srun: error",
    b"CANCELLED AT",
    b"kill event",
    b"Killed",
    b"core dumped",
    b"Xid (",
    b"NVRM: GPU at",
    b"off the bus",
)
# Once the allowance is spent, a block is still parsed if it says that a process ended, timed out or lost its GPU.
_DECISIVE = (b"exitcode", b"Watchdog caught", b"srun: error", b"CANCELLED AT", b"Killed process")
_RARE_XID = re.compile(rb"Xid \([^)]{1,40}\): (?!13,|31,|43,|45,)")
FIRST_LINES = 2000  # A job says at its start how many ranks it has.
LINES_BEFORE = 6  # They say who prints a traceback and why, and show whether training went on since the last mark.
MAX_LINE_BYTES = 4096  # Of a longer line, the start and the end are kept.
BYTES_AS_ONE_LINE = 128  # A long line takes longer to parse, and is charged to the allowance as several.


class Parser(Protocol):
    @property
    def wants_next_line(self) -> bool: ...

    def feed(self, text: str, number: int) -> None: ...

    def note_skipped(self) -> None:
        """Decisive lines before the next one were skipped."""


class Scanner:
    """Feeds a log to a parser. `allowance` is about how many lines it may parse before it skips ahead."""

    def __init__(self, parser: Parser, allowance: int) -> None:
        self.lines = 0
        self.skipped_bytes = 0
        self._skipped_decisive = False
        self._parser, self._allowance, self._spent = parser, allowance, 0
        self._first_lines = min(FIRST_LINES, allowance // 2)

    def scan(self, blocks: Iterable[bytes]) -> None:
        # Past the allowance, keep the decisive blocks and the log's end for later, within a limit for each.
        late_bytes = self._allowance * BYTES_AS_ONE_LINE // 8
        decisive: deque[tuple[int, bytes]] = deque()
        last: deque[tuple[int, bytes]] = deque()
        for block in _whole_lines(blocks):
            first_line, self.lines = self.lines + 1, self.lines + block.count(b"\n")
            if self._spent < self._allowance:
                done = self._parse(block, first_line, self._allowance)
                first_line, block = first_line + block.count(b"\n", 0, done), block[done:]
            if not block:
                continue
            self.skipped_bytes += len(block)
            last.append((first_line, block))
            if len(last) > 2 + late_bytes // BLOCK_BYTES:
                leaving = last.popleft()
                if _is_decisive(leaving[1]) or _is_decisive(last[0][1]):  # The traceback may be in the block before.
                    decisive.append(leaving)
                if len(decisive) > 2 + late_bytes // BLOCK_BYTES:
                    self._skipped_decisive |= _is_decisive(decisive.popleft()[1])
        self._parse_end(decisive, late_bytes)
        self._parse_end(last, late_bytes)

    def _parse_end(self, blocks: deque[tuple[int, bytes]], limit_bytes: int) -> None:
        """Parses the end of these blocks, up to the limit. Very short lines count for more than their bytes."""
        chosen, left = [], limit_bytes * 2
        for first_line, block in reversed(blocks):
            cost = len(block) + (block.count(b"\n") + block.count(b"\r")) * BYTES_AS_ONE_LINE // 2
            start = 0 if cost <= left else len(block) - len(block) * max(left, 0) // cost
            self._skipped_decisive |= _is_decisive(block[:start])
            chosen.append((first_line + block.count(b"\n", 0, start), block[start:]))
            left -= cost
        if self._skipped_decisive:
            self._parser.note_skipped()
        for first_line, block in reversed(chosen):
            self.skipped_bytes -= len(block)
            self._parse(block, first_line, math.inf)

    def _parse(self, block: bytes, number: int, allowance: float) -> int:
        """Returns how many bytes were read before the allowance was spent. `number` is that of the first line."""
        flat = block.replace(b"\r", b"\n")  # A progress bar redraws itself after a carriage return.
        position = counted = 0
        for marked in (*_marked_lines(flat), len(flat)):
            context = _lines_before(flat, position, marked)
            while position <= marked and position < len(flat):
                if self._spent >= allowance:
                    return position
                if position < context and self._spent >= self._first_lines and not self._parser.wants_next_line:
                    position = context
                end = flat.find(b"\n", position) + 1 or len(flat)
                number += block.count(b"\n", counted, position)
                line, counted, position = flat[position:end], position, end + flat.startswith(b"\n", end)
                if len(line) > MAX_LINE_BYTES:
                    line = line[: MAX_LINE_BYTES // 2] + b" ... " + line[-MAX_LINE_BYTES // 2 :]
                self._spent += 1 + len(line) // BYTES_AS_ONE_LINE
                self._parser.feed(as_text(line).rstrip(), number)
        return len(flat)


def _whole_lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    """The same bytes without zeros, cut at the ends of lines. A line of many blocks loses its middle."""
    rest = b""
    for raw in blocks:
        block = raw.translate(None, b"\0") if b"\0" in raw else raw
        if cut := max(block.rfind(b"\n"), block.rfind(b"\r")) + 1:
            yield rest + block[:cut]
            rest = block[cut:]
        else:
            rest += block
        if len(rest) > 2 * MAX_LINE_BYTES:
            rest = rest[:MAX_LINE_BYTES] + rest[-MAX_LINE_BYTES:]
    if rest:
        yield rest + b"\n"


def _marked_lines(flat: bytes) -> list[int]:
    """Where each line with a mark starts."""
    starts = set()
    for mark in MARKS:
        found = flat.find(mark)
        while found >= 0:
            starts.add(flat.rfind(b"\n", 0, found) + 1)
            found = flat.find(mark, flat.find(b"\n", found) + 1 or len(flat))
    return sorted(starts)


def _lines_before(flat: bytes, earliest: int, start: int) -> int:
    """Where the last few lines before `start` begin. Two line ends in a row, as in CRLF, count as one."""
    for _ in range(LINES_BEFORE):
        if start - 2 <= earliest:
            return earliest
        start = flat.rfind(b"\n", earliest, start - 2) + 1
    return max(start, earliest)


def _is_decisive(block: bytes) -> bool:
    return any(mark in block for mark in _DECISIVE) or bool(_RARE_XID.search(block))
