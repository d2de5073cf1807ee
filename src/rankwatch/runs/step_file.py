"""The step log's encoding: how an entry is written, and how the intact ones are found in a damaged file.

An entry is a 32-bit length and a MessagePack map. The map always starts with the key `step`, so after damage the reader
searches for that key. The map ends with a checksum, except in logs of the first release, whose entries are checked by
their content and their neighbours.
"""

import os
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import msgspec
import numpy as np

from rankwatch.runs.step_columns import Columns
from rankwatch.schema.measurements import FORMAT_1_COLUMNS, FORMAT_1_PHASES
from rankwatch.schema.rank import MAX_RANKS

VALUE_BYTES = 4  # A float32.
SEARCH_BYTES = 1 << 16  # Read at a time while looking for the next entry.
MAX_VALUE, MIN_VALUE = 1e15, -1e-3  # No time or count is outside these. Rounding can take a time just below 0.
PHASES_TOLERANCE = 1e-4  # A rank's phases add up to its step's time, but for the rounding of float32.

_UINT32 = struct.Struct("<I")
_FIRST_KEY, _FIRST_KEY_AT = b"\xa4step", 5  # After the length, and the byte that opens the map.
_MAP_WITHOUT_CHECKSUM = 0x85  # MessagePack's byte for a map of five keys.
_ZERO_RANK = bytes(VALUE_BYTES * len(FORMAT_1_COLUMNS))
_CRC_RESIDUE = 0x2144DF1C  # The CRC-32 of any bytes that are followed by their own CRC-32.


class Record(msgspec.Struct, gc=False):
    """An entry as it is stored."""

    step: int
    steps: int
    time: float
    ranks: int
    values: bytes
    crc: bytes = b""


@dataclass(frozen=True)
class Damage:
    """A range of bytes in the file that holds no intact entry."""

    size_bytes: int
    after_step: int  # The last step before it, or 0.
    before_step: int | None  # The first step after it. None at the end of the file.


Found = tuple[int, int, Record]  # An entry's start and end in the file, and the entry.

_decode = msgspec.msgpack.Decoder(Record).decode
_encode = msgspec.msgpack.Encoder().encode


def encode(step: int, steps: int, time: float, ranks: int, values: bytes) -> bytes:
    content = _encode(Record(step, steps, time, ranks, values, b"crc."))[: -_UINT32.size]
    return _UINT32.pack(len(content) + _UINT32.size) + content + _UINT32.pack(zlib.crc32(content))


def max_entry_bytes(columns: Columns) -> int:
    return MAX_RANKS * VALUE_BYTES * len(columns) + 128  # The keys and the other values take under 128.


def scan(file: BinaryIO, columns: Columns, offset: int = 0, damage: list[Damage] | None = None) -> Iterator[Found]:
    """Yield the intact entries from `offset` on, with strictly rising steps. Skipped ranges are added to `damage`."""
    size = os.fstat(file.fileno()).st_size  # What a live hub appends meanwhile is left for the next reader.
    last_step = lost_bytes = 0
    found = _whole_entries(file, columns, offset, size)
    following = next(found, None)
    while following is not None:
        (start, end, record), following = following, next(found, None)
        if start > offset:
            lost_bytes += start - offset
        offset = end
        if record.step - record.steps != last_step:
            if not record.crc and following and _has_wrong_step(record, last_step, following[2]):
                lost_bytes += end - start
                continue
            if record.step <= last_step:
                continue
            record.steps = min(record.steps, record.step - last_step)
        if lost_bytes and damage is not None:
            damage.append(Damage(lost_bytes, last_step, record.step - record.steps + 1))
        last_step, lost_bytes = record.step, 0
        yield start, end, record
    if (lost_bytes := lost_bytes + size - offset) and damage is not None:
        damage.append(Damage(lost_bytes, last_step, None))


def is_cut_off(tail: bytes) -> bool:
    """Whether the bytes after the last whole entry are just the start of one, as an interrupted write leaves."""
    key = tail[_FIRST_KEY_AT : _FIRST_KEY_AT + len(_FIRST_KEY)]
    return _FIRST_KEY.startswith(key) and len(tail) - _UINT32.size < int.from_bytes(tail[: _UINT32.size], "little")


def _whole_entries(file: BinaryIO, columns: Columns, start: int, size: int) -> Iterator[Found]:
    search_from, max_bytes = start + 1, max_entry_bytes(columns)
    file.seek(start)
    while start < size:
        length = int.from_bytes(file.read(_UINT32.size), "little")
        end = start + _UINT32.size + length
        if length <= max_bytes and end <= size and (record := _read_record(file, columns, length)):
            yield start, end, record
            # If bytes were cut out of this entry unnoticed, the next one starts inside it.
            start, search_from = end, start + 1
        else:
            start = _next_start(file, search_from, size)
            search_from = start + 1
            file.seek(start)


def _next_start(file: BinaryIO, offset: int, size: int) -> int:
    """Where the next entry may start, or the file's size."""
    for position in range(offset, size, SEARCH_BYTES):
        file.seek(position + _FIRST_KEY_AT)
        if (index := file.read(SEARCH_BYTES + len(_FIRST_KEY) - 1).find(_FIRST_KEY)) >= 0:
            return position + index
    return size


def _read_record(file: BinaryIO, columns: Columns, length: int) -> Record | None:
    content = file.read(length)
    try:
        record = _decode(content)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    if len(record.values) != record.ranks * VALUE_BYTES * len(columns):
        return None
    if content[0] != _MAP_WITHOUT_CHECKSUM:
        return record if zlib.crc32(content) == _CRC_RESIDUE else None
    if columns != FORMAT_1_COLUMNS:  # Only the first release wrote entries without a checksum.
        return None
    after = file.read(_FIRST_KEY_AT + len(_FIRST_KEY))
    file.seek(-len(after), os.SEEK_CUR)
    # Damage that starts in the values leaves the entry decodable. So if damage follows it, its phases must add up.
    return record if _is_plausible(record) and (_ends_cleanly(content, after) or _adds_up(record)) else None


def _is_plausible(record: Record) -> bool:
    """Whether an entry without a checksum has values that a real job could have written."""
    values = record.values
    if record.steps < 1 or not 0 <= record.time < 1e11 or _ZERO_RANK in values or _FIRST_KEY in values:
        return False  # A rank's row of zeros would be a step that took no time. 1e11 is about the year 5000.
    # The high bytes show that all values are positive and small, without the cost of numpy.
    if max(values[3::4], default=0) < 0x58:
        return True
    numbers = np.frombuffer(values, "<f4")
    return not ((numbers >= MAX_VALUE) | (numbers < MIN_VALUE)).any()


def _ends_cleanly(content: bytes, after: bytes) -> bool:
    """Whether an entry is followed by the start of another, by the file's end, or by zeros that don't reach into it."""
    length = after[: _UINT32.size]
    like_own = abs(int.from_bytes(length, "little") - len(content) % 256 ** len(length)) <= 8  # Numbers vary in width.
    return after[_FIRST_KEY_AT:] == _FIRST_KEY or like_own or (not any(length) and content[-1] != 0)


def _adds_up(record: Record) -> bool:
    """Whether each rank's phases add up to its step time, in an entry of format 1."""
    table = np.frombuffer(record.values, "<f4").reshape(record.ranks, len(FORMAT_1_COLUMNS))
    with np.errstate(invalid="ignore"):  # Damage can make signalling NaNs.
        seconds, phases = table[:, 0], table[:, -len(FORMAT_1_PHASES) :].sum(axis=1)
        untimed = np.isnan(table[:, -len(FORMAT_1_PHASES) :]).all(axis=1)
        return bool((untimed | (np.abs(phases - seconds) < PHASES_TOLERANCE * seconds)).all())


def _has_wrong_step(record: Record, last_step: int, following: Record) -> bool:
    """Whether an entry's neighbours contradict its step number. One that is too high would hide all later entries."""
    neighbours_agree = following.step - following.steps - record.steps == last_step
    return neighbours_agree or last_step < following.step < record.step
