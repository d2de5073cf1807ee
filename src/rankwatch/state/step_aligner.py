"""Lines up the ranks' step records, so that each row holds the same steps of every rank."""

import struct
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from rankwatch.schema.report import StepRecord
from rankwatch.schema.rows import MAX_STRIDE
from rankwatch.schema.slot import LEVEL_COLUMNS, Column
from rankwatch.state.window import BATCH_CELLS, Floats, Row

LATE_SECONDS = 10.0  # A row waits this long for a rank, and then goes without it.
# The ranks of an inference job drift apart, so a row waits for one that is behind for as long as it makes steps. It
# stops waiting for a rank that has made none for this long.
STEPLESS_SECONDS = 120.0
MAX_PENDING = 2048
# Ranks times rows, or about 150 MB. In a larger backlog some rows are merged into later ones.
MAX_PENDING_CELLS = 1 << 19
_TOTALS = struct.Struct(f"{Column.SIZE}d")


@dataclass
class _Pending:
    first_seen_at: float
    totals: Floats
    bytes: memoryview  # A view of `totals`. Packing a record into it is three times as fast as numpy's assignment.
    rates: list[tuple[float, ...]]
    records: int = 0  # A record that is sent again counts again.


class StepAligner:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._most_pending = min(MAX_PENDING, MAX_PENDING_CELLS // max(world_size, 1))
        self._pending: dict[int, _Pending] = {}
        self._reached = [0] * world_size
        self._totals: Floats = np.zeros((world_size, Column.SIZE))
        self._unknown: Floats = np.full((world_size, Column.SIZE), np.nan)
        self._step = 0
        self.on_its_way = np.zeros(world_size, bool)  # By rank: whether it is expected to make more steps.

    def resume_after(self, step: int, totals: Floats) -> None:
        """Continue from the last row that an earlier hub completed."""
        self._step, self._totals = step, totals

    @property
    def totals(self) -> Floats:
        """Each rank's running totals, as of the last completed row."""
        return self._totals

    @property
    def step(self) -> int:
        return self._step

    def add(self, rank: int, record: StepRecord, now: float) -> None:
        step = int(record.totals[Column.STEP])
        self._reached[rank] = max(self._reached[rank], step)
        if step <= self._step:
            return
        if (pending := self._pending.get(step)) is None:
            if len(self._pending) >= self._most_pending:
                return
            totals = self._unknown.copy()
            pending = self._pending[step] = _Pending(now, totals, totals.data.cast("B"), [()] * self._world_size)
        _TOTALS.pack_into(pending.bytes, rank * _TOTALS.size, *record.totals)
        pending.rates[rank] = record.rates
        pending.records += 1

    def advance(self, now: float, *, final: bool = False, drifting: bool = False) -> list[Row]:
        """Complete the rows that every rank has passed, or that have waited long enough.

        With `drifting`, the ranks may be at very different steps, so a row also waits for any that is `on_its_way`.
        """
        rows = self._complete_whole()
        reached = np.array(self._reached if self._pending else ())
        for step in sorted(self._pending):
            pending = self._pending[step]
            passed = reached >= step
            is_overdue = now - pending.first_seen_at > LATE_SECONDS
            if not (passed.all() or final or (is_overdue and not (drifting and self.on_its_way[~passed].any()))):
                break
            del self._pending[step]
            present = ~np.isnan(pending.totals[:, Column.STEP])
            # When steps are short, agents forward only some, and not all the same ones. A step that some ranks lack is
            # merged into the next row. After more than `MAX_STRIDE` steps, the row is completed without those ranks.
            if (present == passed).all() or step - self._step > MAX_STRIDE:
                rows += self._complete([step], [pending], pending.totals[None])
        return rows

    def _complete_whole(self) -> list[Row]:
        """Complete the first rows together, as far as they have every rank. In a healthy job nearly all do."""
        steps = sorted(self._pending)[: BATCH_CELLS // max(self._world_size, 1)]
        steps = list(takewhile(lambda step: self._pending[step].records >= self._world_size, steps))
        if len(steps) < 2:
            return []
        totals = np.array([self._pending[step].totals for step in steps])
        if np.isnan(totals[:, :, Column.STEP]).any():
            return []
        return self._complete(steps, [self._pending.pop(step) for step in steps], totals)

    def _complete(self, steps: list[int], pending: list[_Pending], totals: Floats) -> list[Row]:
        """`totals` is row by rank by `Column`. Only its last row may lack ranks."""
        change = totals - self._totals
        change[1:] = totals[1:] - totals[:-1]
        values = change / change[:, :, [Column.STEP]]
        values[:, :, LEVEL_COLUMNS] = totals[:, :, LEVEL_COLUMNS]
        untimed = change[:, :, Column.TIMED_STEPS] != change[:, :, Column.STEP]
        values[untimed, Column.PHASES :] = np.nan
        present = ~np.isnan(totals[-1, :, Column.STEP])
        self._totals[present] = totals[-1, present]
        earlier, self._step = [self._step, *steps[:-1]], steps[-1]
        rows = zip(steps, earlier, values.astype(np.float32), pending, strict=True)
        return [Row(step, step - before, own, tuple(each.rates)) for step, before, own, each in rows]
