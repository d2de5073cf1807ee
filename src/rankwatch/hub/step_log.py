"""The run's steps on disk. When the file is full, its older half is merged to half the detail."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from rankwatch.detectors.window import COLUMNS, Floats, Row
from rankwatch.hub.run_folder import replace_file

MAX_BYTES = 64 * 1024 * 1024
_LENGTH = struct.Struct("<I")
_SAVED = np.array(list(COLUMNS.values()))


@dataclass(frozen=True)
class Entry:
    step: int  # The last of its steps, counted over all attempts.
    steps: int
    time: float
    ranks: int
    values: bytes  # Rank by `COLUMNS`, little-endian float32, for one mean step. NaN where unknown.

    @classmethod
    def of(cls, row: Row, earlier_steps: int, wall_time: float) -> "Entry":
        values = row.values.take(_SAVED, axis=1).astype("<f4")
        return cls(earlier_steps + row.step, row.steps, wall_time, len(values), values.tobytes())

    def table(self) -> Floats:
        return np.frombuffer(self.values, "<f4").reshape(self.ranks, len(COLUMNS))


_decode = msgspec.msgpack.Decoder(Entry).decode


class StepLog:
    def __init__(self, path: Path, max_bytes: int = MAX_BYTES) -> None:
        self._path = path
        self._max_bytes = max_bytes
        self._bytes: int | None = None  # Up to the last whole entry.

    def append(self, entries: list[Entry]) -> None:
        if self._bytes is None:
            self._bytes = sum(_LENGTH.size + length for length, _ in _scan(self._path))
        content = b"".join(map(_frame, entries))
        with self._path.open("ab") as file:
            file.truncate(self._bytes)  # Drops an entry that a kill or a full disk cut off.
            file.write(content)
        self._bytes += len(content)
        if self._bytes > self._max_bytes:
            content = b"".join(map(_frame, _coarser(list(read(self._path)))))
            replace_file(self._path, content)
            self._bytes = len(content)


def read(path: Path) -> Iterator[Entry]:
    """Every whole entry. One that was cut off costs only itself."""
    return (entry for _, entry in _scan(path))


def _scan(path: Path) -> Iterator[tuple[int, Entry]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        while len(prefix := file.read(_LENGTH.size)) == _LENGTH.size:
            (length,) = _LENGTH.unpack(prefix)
            try:
                entry = _decode(file.read(min(length, MAX_BYTES)))
            except (msgspec.DecodeError, UnicodeDecodeError):
                return
            if len(entry.values) != 4 * entry.ranks * len(COLUMNS):
                return
            yield length, entry


def _frame(entry: Entry) -> bytes:
    content = msgspec.msgpack.encode(entry)
    return _LENGTH.pack(len(content)) + content


def _coarser(entries: list[Entry]) -> list[Entry]:
    """Merge the older half into even spans, half as many, so that the start keeps as much detail as the middle."""
    older, newer = entries[: len(entries) // 2], entries[len(entries) // 2 :]
    span = sum(entry.steps for entry in older) / max(len(older) // 2, 1)
    merged: list[Entry] = []
    for entry in older:
        if merged and merged[-1].steps < span and merged[-1].ranks == entry.ranks:
            merged[-1] = _merge(merged[-1], entry)
        else:
            merged.append(entry)
    return merged + newer


def _merge(first: Entry, second: Entry) -> Entry:
    steps = first.steps + second.steps
    a, b = first.table(), second.table()
    mean = np.where(np.isnan(a), b, np.where(np.isnan(b), a, (a * first.steps + b * second.steps) / steps))
    return replace(second, steps=steps, values=mean.astype("<f4").tobytes())
