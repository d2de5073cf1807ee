"""Writes a rank's figures to the slot."""

import struct
from threading import RLock
from time import monotonic

from rankwatch.probe.slot import SlotWriter
from rankwatch.schema.figures import (
    BUILT_IN,
    MAX_FIGURES,
    MAX_NAME_BYTES,
    MAX_VALUES,
    POINT_DOUBLES,
    RING_POINTS,
    FigureArea,
)
from rankwatch.schema.slot import FIGURES_AT

_WRITTEN, _KNOWN, _LATEST = (FIGURES_AT + at for at in (FigureArea.WRITTEN, FigureArea.KNOWN, FigureArea.LATEST))
_POINT, _NAME = struct.Struct(f"{POINT_DOUBLES}d"), struct.Struct(f"{MAX_NAME_BYTES}s")


class FigureWriter:
    def __init__(self, slot: SlotWriter) -> None:
        self._slot = slot
        self.indices: dict[str, int] = {}  # Of the logged values, by name.
        self.stride = 1  # The charts get the steps that are multiples of this.
        self._charted_steps = [-1] * MAX_FIGURES  # For each figure, the step of its newest point.
        self._charted_at = [0] * MAX_FIGURES  # And that point's number.
        self._naming = RLock()

    def add_name(self, name: str) -> int | None:
        """Give a logged value its index. Returns None if there is no room for another."""
        with self._naming:
            if name not in self.indices and (number := len(self.indices)) < MAX_VALUES:
                live = self._slot.live
                _NAME.pack_into(live, 8 * (FIGURES_AT + FigureArea.NAMES) + number * MAX_NAME_BYTES, name.encode())
                live[FIGURES_AT + FigureArea.NAMED] = number + 1
                self.indices[name] = len(BUILT_IN) + number
        return self.indices.get(name)

    def write(self, index: int, step: int, value: float) -> None:
        """Make this a figure's latest value, and chart it if its step is one that all ranks chart.

        A figure that is logged only now and then may never fall on such a step, so it is charted too.
        """
        live, charted = self._slot.live, self._charted_steps[index]
        live[_LATEST + index] = value
        live[_KNOWN + index] = 1
        if step % self.stride and 0 <= charted <= step < charted + 2 * self.stride:
            return
        written = int(live[_WRITTEN])
        if step != charted or written - self._charted_at[index] >= RING_POINTS:
            self._charted_steps[index], self._charted_at[index] = step, written
            written += 1
        at = FIGURES_AT + FigureArea.RING + self._charted_at[index] % RING_POINTS * POINT_DOUBLES
        _POINT.pack_into(live, 8 * at, index, step, monotonic(), value)
        live[_WRITTEN] = written
