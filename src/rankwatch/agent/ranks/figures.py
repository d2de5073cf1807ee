"""Reads the ranks' losses, gradient norms and logged values from their slots, and passes on updates for trackers."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress

from rankwatch.base.node_folder import NodeFolder
from rankwatch.schema.curves import NodePoint
from rankwatch.schema.figures import (
    BUILT_IN,
    MAX_NAME_BYTES,
    POINT_DOUBLES,
    RING_POINTS,
    TRACKER_FILE,
    VALUE_PREFIX,
    FigureArea,
)
from rankwatch.schema.slot import FIGURES_AT

_MARGIN = 128  # Skip this many of the oldest points, since the rank may overwrite them while they are read.


class FigureReader:
    def __init__(self, live: "memoryview[float]") -> None:
        self.area = live[FIGURES_AT : FIGURES_AT + FigureArea.SIZE]
        self._names = list(BUILT_IN)
        self._read = self._delivered = 0

    def latest(self) -> dict[str, float | None] | None:
        """The latest value of each figure that has one, or None if none has."""
        area, names = self.area, self._read_names()
        known = [(name, index) for index, name in enumerate(names) if area[FigureArea.KNOWN + index]]
        return {name: area[FigureArea.LATEST + index] for name, index in known} or None

    def undelivered(self) -> Iterator[tuple[str, int, float, float]]:
        """The name, step, time and value of each point that the hub has not acknowledged."""
        self._read = int(self.area[FigureArea.WRITTEN])
        names = self._read_names()  # After the count, so that it names every point.
        for number in range(max(self._delivered, self._read - RING_POINTS + _MARGIN), self._read):
            start = FigureArea.RING + number % RING_POINTS * POINT_DOUBLES
            index, step, at, value = self.area[start : start + POINT_DOUBLES]
            if index < len(names):
                yield names[int(index)], int(step), at, value

    def delivered(self) -> None:
        """Note that the hub has all that the last call of `undelivered` gave."""
        self._delivered = self._read

    @property
    def is_half_full(self) -> bool:
        return self.area[FigureArea.WRITTEN] - self._delivered > RING_POINTS / 2

    def _read_names(self) -> list[str]:
        for number in range(len(self._names) - len(BUILT_IN), int(self.area[FigureArea.NAMED])):
            start = FigureArea.NAMES + number * MAX_NAME_BYTES // 8
            text = self.area[start : start + MAX_NAME_BYTES // 8].tobytes().rstrip(b"\0").decode()
            self._names.append(VALUE_PREFIX + text)
        return self._names


def is_tracked(readers: Iterable[FigureReader]) -> bool:
    """Whether the script has opened a tracker's run in any of these ranks."""
    return any(reader.area[FigureArea.TRACKED] for reader in readers)


def leave_tracker_update(folder: NodeFolder, content: bytes) -> None:
    if content:
        with suppress(OSError):  # The folder may be full for now.
            folder.write(TRACKER_FILE, content)


def node_points(readers: Iterable[FigureReader]) -> tuple[NodePoint, ...]:
    """The ranks' new points, combined into one for each figure and step. NaN and infinity can't be charted."""
    found: dict[tuple[str, int], tuple[float, list[float]]] = {}
    for reader in readers:
        for name, step, at, value in reader.undelivered():
            if math.isfinite(value):
                found.setdefault((name, step), (at, []))[1].append(value)
    now = time.monotonic()
    return tuple(
        NodePoint(name, step, now - at, sum(own) / len(own), min(own), max(own), len(own))
        for (name, step), (at, own) in found.items()
    )
