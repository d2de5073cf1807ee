"""Reads and parses the source files that a rank's stack passes through. Any thread may call these functions."""

import ast
import functools
import linecache
import threading
import warnings
from collections.abc import Iterable

READ_SECONDS = 1.0  # The source may be on the file server that the job is stuck on.

# Python 3.11 keeps one recursion counter for all parses, and raises SystemError if two of them overlap.
_parsing = threading.Lock()


@functools.lru_cache(maxsize=64)
def source_lines(file: str) -> list[str]:
    """The lines of a source file. If it can't be read in time, there are none until that read has ended."""
    lines: list[str] = []
    reader = threading.Thread(target=lambda: lines.extend(linecache.getlines(file)), daemon=True)
    reader.start()
    reader.join(READ_SECONDS)
    return lines


def source_line(file: str, line: int) -> str:
    """One line without its indentation. It is empty if the file has no such line, or can't be read in time."""
    lines = source_lines(file)
    return lines[line - 1].strip() if 0 < line <= len(lines) else ""


def syntax_tree(lines: Iterable[str]) -> ast.Module | None:
    """The syntax tree of a file's lines, or None if they are not valid Python. Use it in place of `ast.parse`."""
    # The parser's warnings, as of an invalid escape in a string, would be printed on the job's console.
    with _parsing, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return ast.parse("".join(lines))
        except (SyntaxError, ValueError, RecursionError):
            return None
