"""Formats text, durations, sizes and lists of ranks, and writes lines to the console."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress

PREFIX = "[rankwatch] "
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
_RATE_UNITS = ("B/s", "kB/s", "MB/s", "GB/s", "TB/s")
LISTED_RANGES = 8  # More ranges of ranks than this don't fit on a line.


def printable(text: str) -> str:
    """Escape whatever a terminal would act on, so that a user's text stays text."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def encodable(text: str) -> str:
    """Replace lone surrogates, which a file's name may contain and UTF-8 can't encode."""
    return text.encode(errors="replace").decode()


def line(message: str) -> str:
    """A console line: the prefix, and the message with control characters escaped."""
    return PREFIX + printable(message)


def block(heading: str, rows: Iterable[tuple[str, str]]) -> str:
    """A console line, followed by one indented row for each label and text."""
    return "\n".join([line(heading), *(f"  {label:<8} {printable(text)}" for label, text in rows)])


def write_stderr(text: str) -> None:
    """Write a line to stderr in one call, so that ranks' lines don't interleave. A closed stderr is ignored."""
    with suppress(OSError):
        data = (text + "\n").encode()
        while data:
            data = data[os.write(2, data) :]


def say(message: str) -> None:
    write_stderr(line(message))


class SayOnce:
    """Passes on only the first message for each event."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._said: set[str] = set()

    def __call__(self, event: str, message: str) -> None:
        if event not in self._said:
            self._said.add(event)
            self._say(message)


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1e3:.0f} ms" if seconds >= 0.00995 else f"{seconds * 1e3:.2g} ms"
    if seconds < 120:
        return f"{seconds:.0f} s" if seconds >= 9.95 else f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def size(count: float) -> str:
    """Format a number of bytes, such as `6 GiB` or `121.8 MiB`."""
    power = min(max(int(abs(count)).bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{count / 1024**power:.{1 if power else 0}f}".removesuffix(".0") + f" {_UNITS[power]}"


def bandwidth(bytes_per_second: float) -> str:
    """Format a rate in powers of 1,000, as nccl-tests does, such as `12.5 MB/s`."""
    power = min((len(f"{bytes_per_second:.0f}") - 1) // 3, len(_RATE_UNITS) - 1)
    return f"{amount(bytes_per_second / 1000**power)} {_RATE_UNITS[power]}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def name_ranks(ranks: Iterable[int]) -> str:
    """Format ranks as ranges, such as `rank 3` or `ranks 0-2, 7`."""
    ordered = sorted(ranks)
    spans: list[list[int]] = []
    for rank in ordered:
        if spans and rank == spans[-1][1] + 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    parts = [str(first) if first == last else f"{first}-{last}" for first, last in spans[:LISTED_RANGES]]
    if rest := sum(last - first + 1 for first, last in spans[LISTED_RANGES:]):
        parts.append(f"and {rest} more")
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(parts)


def amount(value: float) -> str:
    """Format a number with three significant digits, or from 100 up as a whole number."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
