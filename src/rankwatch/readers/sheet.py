"""Reads a CSV of numbers in the encodings, separators and number formats that people and spreadsheets save."""

import codecs
import csv
import io
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from rankwatch.base.errors import InputError

MAX_BYTES = 128 * 1024 * 1024  # A table is held in memory as strings, at many times its size.
HEADER_WITHIN_LINES = 20  # Leaves room for a title and some comments above the header.
HEADER_WITHIN_CHARACTERS = 1 << 16  # Bounds the search for a header in a file with very long lines.
_SEPARATORS = ",;\t|"
_UNKNOWN = frozenset(("", "nan", "na", "n/a", "#n/a", "null", "none", "-"))
_GROUPED = re.compile(r"\+?[1-9]\d{0,2}([.,])\d{3}(?:\1\d{3})*")  # 1,234 or 1.234.567.
_SPACING = str.maketrans("", "", " '\u00a0\u202f\u2019")


@dataclass(frozen=True)
class Sheet:
    path: Path
    lines: list[int]  # Each row's line number in the file.
    columns: dict[str, list[str]]

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {self.lines[row]}: {problem}")

    def whole_numbers(self, name: str) -> list[int]:
        numbers = []
        for row, cell in enumerate(self.columns[name]):
            text = cell if cell.isascii() and cell.isdecimal() else cell.translate(_SPACING)
            text = re.sub(r"[.,]", "", text) if _GROUPED.fullmatch(text) else re.sub(r"[.,]0*$", "", text)
            if not re.fullmatch(r"\+?[0-9]{1,15}", text):
                raise self.error(row, f"{name} must be a whole number of 0 or more, not {cell!r}")
            numbers.append(int(text))
        return numbers

    def numbers(self, names: Sequence[str]) -> dict[str, list[float]]:
        """The numbers of these columns, with NaN for an empty cell. They must all use the same decimal mark."""
        mark = self._decimal_mark(names)
        return {
            name: [self._number(row, name, cell, mark) for row, cell in enumerate(self.columns[name])] for name in names
        }

    def _number(self, row: int, name: str, cell: str, mark: str) -> float:
        if cell.lower() in _UNKNOWN:
            return math.nan
        whole, found, fraction = cell.translate(_SPACING).partition(mark)
        whole = re.sub(r"[.,]", "", whole) if _GROUPED.fullmatch(whole) else whole
        try:
            number = float(whole + "." * len(found) + fraction)
        except ValueError:
            number = math.nan
        if not 0 <= number < 1e15 or "_" in cell:
            raise self.error(row, f"{name} must be a number of 0 or more, not {cell!r}")
        return number

    def _decimal_mark(self, names: Sequence[str]) -> str:
        """The decimal mark of the first unambiguous cell.

        If there is none, `1.234` is a fraction and `1,234` an error.
        """
        doubtful = None
        for name in names:
            for row, cell in enumerate(self.columns[name]):
                if marks := re.findall(r"[.,](?=\d)", cell):
                    if not _GROUPED.fullmatch(cell):
                        return str(marks[-1])
                    doubtful = doubtful or ((row, name, cell) if marks == [","] else None)
        if doubtful is not None:
            row, name, cell = doubtful
            raise self.error(row, f"{name} is {cell!r}, which may be a fraction or thousands. Use a decimal point")
        return "."


def check_header(path: Path, required: Sequence[str]) -> None:
    """Raise `InputError` unless the file has a header with these columns. Reads only the start of the file."""
    start = _read_start(path, 4 * HEADER_WITHIN_CHARACTERS)  # A character takes up to 4 bytes.
    _find_header(path, _decode(path, start, is_whole=len(start) < 4 * HEADER_WITHIN_CHARACTERS), required)


def read_sheet(path: Path, required: Sequence[str], optional: Sequence[str]) -> Sheet:
    content = _read_start(path, MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Keep fewer of its steps")
    text = _decode(path, content, is_whole=True)
    separator, header_line, names = _find_header(path, text, required)
    wanted = {name: names.index(name) for name in (*required, *optional) if name in names}
    for name in wanted:
        if names.count(name) > 1:
            raise InputError(f"{path}, line {header_line}: there are two columns named {name}")
    sheet = Sheet(path, [], {name: [] for name in wanted})
    for line, cells in _rows(path, text, separator):
        if line <= header_line or not any(cells) or cells[0].startswith(("#", "```")) or _names(cells) == names:
            continue
        if any(cells[len(names) :]):
            raise InputError(f"{path}, line {line}: there are more cells than the header's {len(names)}")
        sheet.lines.append(line)
        for name, index in wanted.items():
            sheet.columns[name].append(cells[index] if index < len(cells) else "")
    if not sheet.lines:
        raise InputError(f"{path} has a header and no rows")
    for name in set(wanted) - set(required):
        if all(cell.lower() in _UNKNOWN for cell in sheet.columns[name]):
            del sheet.columns[name]  # An empty column says no more than a missing one.
    return sheet


def _read_start(path: Path, size_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size_bytes)
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}") from None


def _decode(path: Path, content: bytes, *, is_whole: bool) -> str:
    """The text of a file. If `content` is only its start, that may end in the middle of a character."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    if b"\0" in content:
        raise InputError(f"{path} is not text. Save it as CSV")
    try:
        return codecs.getincrementaldecoder("utf-8-sig")().decode(content, final=is_whole).rstrip("\x1a")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def _rows(path: Path, text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from None


def _names(cells: list[str]) -> list[str]:
    return [cell.lower().removeprefix("#").strip() for cell in cells]


def _find_header(path: Path, text: str, required: Sequence[str]) -> tuple[str, int, list[str]]:
    """The separator, the line number and the column names of the line that has the most required columns."""
    head = "\n".join(text[:HEADER_WITHIN_CHARACTERS].splitlines()[:HEADER_WITHIN_LINES])
    candidates = [(mark, line, _names(cells)) for mark in _SEPARATORS for line, cells in _rows(path, head, mark)]
    if not candidates:
        raise InputError(f"{path} is empty")
    best = max(candidates, key=lambda candidate: len(set(required) & set(candidate[2])))
    if missing := [name for name in required if name not in best[2]]:
        raise InputError(f"{path}, line {best[1]}: there is no column named {' or '.join(missing)}")
    return best
