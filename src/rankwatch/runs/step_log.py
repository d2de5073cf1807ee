"""Stores the run's steps in rising order. When the file is full, its older half is merged to half the detail."""

import errno
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from rankwatch.base.errors import InputError
from rankwatch.runs.run_folder import read_manifest
from rankwatch.runs.step_columns import Columns, convert
from rankwatch.runs.step_file import Damage, Record, encode, is_cut_off, max_entry_bytes, scan
from rankwatch.schema.measurements import SAVED_COLUMNS
from rankwatch.state.window import COLUMNS, Floats, Row

MAX_BYTES = 64 * 1024 * 1024  # Keeps the folder of a run of any length small enough to copy.
BATCH_BYTES = 256 * 1024  # How much is merged at a time. It bounds memory, and still makes numpy's cost per call small.
_SAVED = np.array(list(COLUMNS.values()))


@dataclass(frozen=True)
class Entry:
    step: int  # The last step that it covers, counted across restarts.
    steps: int
    time: float
    ranks: int
    values: bytes  # Rank by `columns`, little-endian float32, for one mean step. NaN where unknown.
    columns: Columns = SAVED_COLUMNS

    @classmethod
    def of(cls, row: Row, earlier_steps: int, wall_time: float) -> "Entry":
        values = row.values.take(_SAVED, axis=1).astype("<f4")
        return cls(earlier_steps + row.step, row.steps, wall_time, len(values), values.tobytes())

    def table(self, columns: Columns = SAVED_COLUMNS) -> Floats:
        """The values as rank by `columns`, whichever columns they were saved in."""
        return convert(np.frombuffer(self.values, "<f4").reshape(self.ranks, len(self.columns)), self.columns, columns)


class StepLog:
    """Appends to a run folder's log, in the columns that its run.json gives. Another release may have created it."""

    def __init__(self, path: Path, max_bytes: int = MAX_BYTES) -> None:
        self._path = path
        self._max_bytes = max_bytes
        self._columns: Columns = ()  # Empty until the first write, so that only the writing thread reads the disk.
        self._last_step: int | None = None  # None until the file has been read, and after a write has failed.

    def append(self, entries: list[Entry]) -> None:
        """Save the steps that the file doesn't have yet. An entry that overlaps them counts only for its new steps."""
        try:
            self._columns = columns = self._columns or _columns_of(self._path)
        except InputError as error:  # Entries in guessed columns could never be read.
            raise OSError(errno.EINVAL, str(error)) from None
        last_step = self._recover() if self._last_step is None else self._last_step
        self._last_step = None
        with self._path.open("ab") as file:
            for entry in entries:
                if entry.step > last_step:
                    steps = min(entry.steps, entry.step - last_step)
                    values = entry.values if entry.columns == columns else entry.table(columns).tobytes()
                    file.write(encode(entry.step, steps, entry.time, entry.ranks, values))
                    last_step = entry.step
            size = file.tell()
        self._last_step = last_step
        while size > self._max_bytes and (merged_size := self._merge(size)) < size:
            size = merged_size

    def discard_after(self, step: int) -> None:
        """Cut the file after the last entry that ends by this step."""
        self._last_step = None
        with self._path.open("a+b") as file:
            ends = (end for _, end, record in scan(file, _columns_of(self._path)) if record.step <= step)
            file.truncate(max(ends, default=0))

    def _recover(self) -> int:
        """Return the last saved step. Removes an entry that a kill or a full disk cut off, and leaves other damage."""
        last_step = whole_bytes = 0
        with self._path.open("a+b") as file:
            for _, end, record in scan(file, self._columns):
                last_step, whole_bytes = record.step, end
            file.seek(whole_bytes)
            if is_cut_off(file.read(2 * max_entry_bytes(self._columns))):
                file.truncate(whole_bytes)
        return last_step

    def _merge(self, size: int) -> int:
        """Replace the file by one whose older half takes half the room. Returns its size."""
        draft = self._path.with_name(f".{self._path.name}.draft")
        try:
            with self._path.open("rb") as file, draft.open("wb") as merged:
                _merge_older_half(file, self._columns, size, merged)
                size = merged.tell()
            draft.replace(self._path)
        finally:
            draft.unlink(missing_ok=True)
        return size


def read(path: Path, damage: list[Damage] | None = None) -> Iterator[Entry]:
    """Yield every intact entry, with each step once. Damaged ranges are skipped, and added to `damage`."""
    if path.exists():
        columns = _columns_of(path)
        with path.open("rb") as file:
            for _, _, record in scan(file, columns, damage=damage):
                yield Entry(record.step, record.steps, record.time, record.ranks, record.values, columns)


def _columns_of(path: Path) -> Columns:
    """The columns of a log, from the run.json beside it. A log that is in no run folder has this release's."""
    manifest = read_manifest(path.parent)
    return manifest.columns if manifest else SAVED_COLUMNS


def _merge_older_half(file: BinaryIO, columns: Columns, size: int, merged: BinaryIO) -> None:
    """Write the log to `merged`, with its older half averaged into fewer entries and its newer half copied.

    The merged entries cover equal numbers of steps, so that the start of a run keeps as much detail as its middle.
    """
    first = next(scan(file, columns), None)
    if first is None:
        return
    middle = next(scan(file, columns, size // 2), first)[2]
    steps_per_byte = (middle.step - middle.steps - (first[2].step - first[2].steps)) / (size / 4)
    if middle is first[2]:  # The newer half is all damage, so the older one holds every step.
        steps_per_byte = sum(record.steps for _, _, record in scan(file, columns)) / (size / 4)
    groups: list[list[Record]] = []
    batch_bytes = missing_steps = ranks = 0
    copy_from = size
    for start, end, record in scan(file, columns):
        if start >= size // 2:
            copy_from = start
            break
        if groups and (batch_bytes > BATCH_BYTES or record.ranks != ranks):
            *complete, last = _means(groups)
            merged.write(_encoded(complete))
            groups, batch_bytes = [[last]], 0
            if record.ranks != ranks:
                merged.write(_encoded([last]))
                groups = []
        if groups and missing_steps > 0:
            groups[-1].append(record)
        else:
            groups.append([record])
            missing_steps = round(steps_per_byte * (end - start))
        ranks = record.ranks
        missing_steps -= record.steps
        batch_bytes += end - start
    if groups:
        merged.write(_encoded(_means(groups)))
    file.seek(copy_from)
    shutil.copyfileobj(file, merged)


def _encoded(records: Iterable[Record]) -> bytes:
    return b"".join([encode(each.step, each.steps, each.time, each.ranks, each.values) for each in records])


def _means(groups: list[list[Record]]) -> list[Record]:
    """One record for each group, with the mean of the steps in which each value is known."""
    records = [record for group in groups for record in group]
    starts = np.cumsum([0, *map(len, groups[:-1])])
    steps = np.array([record.steps for record in records])
    values = np.frombuffer(b"".join([record.values for record in records]), "<f4").reshape(len(records), -1)
    known = ~np.isnan(values)
    weights = known * steps[:, None].astype(float)
    with np.errstate(invalid="ignore"):  # A value that no step knows is 0 / 0, and stays unknown.
        means = np.add.reduceat(np.where(known, values, 0) * weights, starts) / np.add.reduceat(weights, starts)
    return [
        Record(group[-1].step, total, group[-1].time, group[-1].ranks, mean.tobytes())
        for group, total, mean in zip(groups, np.add.reduceat(steps, starts).tolist(), means.astype("<f4"), strict=True)
    ]
