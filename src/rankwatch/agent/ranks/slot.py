"""Reads one rank's slot: the shared memory in which its probe writes its description and a ring of step records."""

import mmap
import os
from collections import deque
from pathlib import Path

import msgspec

from rankwatch.schema import slot as layout
from rankwatch.schema.report import StepRecord
from rankwatch.schema.rows import stride_of
from rankwatch.schema.slot import Column, Live, SlotInfo

MAX_BACKLOG = 600  # Ten minutes of one-second steps, for a hub that is out of reach.
_MARGIN = 16  # Skip this many of the ring's oldest records, since the rank may overwrite them while they are read.

_decode_info = msgspec.json.Decoder(SlotInfo).decode
_decode_record = msgspec.msgpack.Decoder(StepRecord).decode


class SlotReader:
    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self._memory = mmap.mmap(file.fileno(), layout.SLOT_BYTES, access=mmap.ACCESS_READ)
            self.inode = os.fstat(file.fileno()).st_ino
        self.live = memoryview(self._memory)[: layout.INFO_OFFSET].cast("d")
        self.backlog: deque[StepRecord] = deque(maxlen=MAX_BACKLOG)
        # The hub may die before it saves these. Encoded, they take under a third of the memory.
        self._delivered: deque[bytes] = deque(maxlen=MAX_BACKLOG)
        self.withdrawn_steps = 0
        self._info_version = 0.0
        self._step = 0
        self._world_size = 1
        self._step_seconds = 0.0
        self._last: StepRecord | None = None

    def changed_info(self) -> SlotInfo | None:
        """The rank's description, if it has changed. An odd version means that the rank is writing it."""
        version = self.live[Live.INFO_VERSION]
        if version == self._info_version or version % 2:
            return None
        text = self._memory[layout.INFO_OFFSET : layout.INFO_OFFSET + int(self.live[Live.INFO_BYTES])]
        if self.live[Live.INFO_VERSION] != version:
            return None
        self._info_version = version
        info = _decode_info(text)
        self._world_size = info.rank.world_size
        if info.rank.withdrawn_steps != self.withdrawn_steps:  # The rank counts its steps from 0 again.
            self.withdrawn_steps, self._step, self._last = info.rank.withdrawn_steps, 0, None
            self.backlog.clear()
            self._delivered.clear()
        return info

    def collect(self) -> None:
        """Move new steps from the ring to the backlog."""
        published = int(self.live[Live.PUBLISHED])
        if self._last and published <= self._last.totals[Column.STEP]:  # Below it if the steps have been withdrawn.
            return
        first = max(self._step + 1, published - layout.RING_RECORDS + _MARGIN)
        self._step = published
        if first > published:
            return
        self._time_steps(published)
        stride = stride_of(self._step_seconds, self._world_size)
        steps = range(first + -first % stride, published + 1, stride)
        for step in (1, *steps) if first == 1 < stride else steps:
            if record := self._step_record(step):
                self.backlog.append(record)
                self._last = record

    def mark_delivered(self) -> None:
        self._delivered.extend(map(msgspec.msgpack.encode, self.backlog))
        self.backlog.clear()

    def resend_after(self, step: int) -> None:
        """Put the delivered records of later steps back in the backlog, for a hub that was restarted."""
        while self._delivered and len(self.backlog) < MAX_BACKLOG:
            if (record := _decode_record(self._delivered[-1])).totals[Column.STEP] <= step:
                break
            self._delivered.pop()
            self.backlog.appendleft(record)

    @property
    def is_nearly_full(self) -> bool:
        """Whether the backlog may lose records within a few seconds, at the highest rate at which they come."""
        return len(self.backlog) > MAX_BACKLOG * 2 / 3

    @property
    def ring_seconds(self) -> float:
        """How long a record stays in the ring before it is overwritten, at the latest step time."""
        return self._step_seconds * (layout.RING_RECORDS - _MARGIN)

    def newest(self) -> StepRecord | None:
        """The latest totals, even if their step is one that `collect` skips."""
        if self.live[Live.ENDING] and (closing := self._record(layout.CLOSING_AT)).totals[Column.SECONDS]:
            return closing
        return self._step_record(self._step)

    def _time_steps(self, published: int) -> None:
        if newest := self._step_record(published):
            before = self._last.totals if self._last else (0.0,) * Column.SIZE
            seconds = newest.totals[Column.SECONDS] - before[Column.SECONDS]
            self._step_seconds = seconds / (published - before[Column.STEP])

    def _step_record(self, step: int) -> StepRecord | None:
        record = self._record(layout.record_at(step))
        return record if step and record.totals[Column.STEP] == step else None

    def _record(self, at: int) -> StepRecord:
        rates_at = at + Column.SIZE + 1
        rates = min(int(self.live[rates_at - 1]), layout.MAX_RATES)
        return StepRecord(tuple(self.live[at : at + Column.SIZE]), tuple(self.live[rates_at : rates_at + rates]))
