"""Keeps the means of a job's steps since its attempt began, so that its speed can be compared with the far past."""

from collections import deque
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

POINT_ROWS = 4  # A point of the finest scale is the mean of this many rows.
POINTS = 24  # On each scale. A point of the next scale is the mean of two of this one's.
MAX_RANKS = 32  # Of a larger job, only so many evenly spaced ranks are kept. A scale then takes about 130 kB.


@dataclass(frozen=True)
class Point:
    step: int  # The last step that it covers.
    steps: int
    seconds: float  # The mean step time.
    values: NDArray[np.floating]  # Column by kept rank, for one mean step. NaN where unknown.

    def merged(self, later: "Point") -> "Point":
        share = later.steps / (self.steps + later.steps)
        values = self.values + share * (later.values - self.values)
        np.fmax(self.values, later.values, out=values, where=np.isnan(values))
        seconds = self.seconds + share * (later.seconds - self.seconds)
        return Point(later.step, self.steps + later.steps, seconds, values)


class Scale:
    """The latest points of one length."""

    def __init__(self) -> None:
        self.points: deque[Point] = deque(maxlen=POINTS)
        self.least_seconds = np.inf  # The shortest step time among them.
        self._is_paired = True

    def add(self, point: Point) -> Point | None:
        """Add a point. Every second call returns one for the next scale."""
        self.points.append(point)
        self.least_seconds = min([each.seconds for each in self.points])
        self._is_paired = not self._is_paired
        return self.points[-2].merged(point) if self._is_paired else None

    def view(self) -> tuple[NDArray[np.intp], NDArray[np.intp], NDArray[np.floating]]:
        """The points in the form of `Window.view`."""
        step, steps = np.array([(point.step, point.steps) for point in self.points], np.intp).T
        return step, steps, np.stack([point.values for point in self.points], axis=2)


class StepHistory:
    """Scales whose points double in length, so that memory grows only with the logarithm of the run's length."""

    def __init__(self, world_size: int) -> None:
        self.ranks = np.linspace(0, world_size - 1, min(world_size, MAX_RANKS)).astype(np.intp)
        self.scales: list[Scale] = []  # The finest first.

    def add(self, point: Point | None) -> None:
        for scale in self.scales:
            if point is None:
                return
            point = scale.add(point)
        if point is not None:
            self.scales.append(Scale())
            self.scales[-1].add(point)
