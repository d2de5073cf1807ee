"""Keeps the job's loss, gradient norm and logged values by step, over all ranks and in a bounded amount of memory."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter

from rankwatch.schema.curves import NodePoint, Point, SavedFigures
from rankwatch.schema.figures import BUILT_IN, MAX_FIGURES
from rankwatch.state.rank_record import RankRecord

MAX_POINTS = 512  # For one figure. A chart is about this many pixels wide.
WHOLE_POINTS = 192  # The newest points, which are never merged.
MERGED_POINTS = 192  # What the older points are merged into, once a curve is full.
MAX_SAVED_RANKS = 1024  # The latest values of further ranks would make the file slow to write.

_step_of = attrgetter("step")


class Curves:
    def __init__(self) -> None:
        self.by_name: dict[str, list[Point]] = {}  # Each in the order of its steps.

    def add(self, points: Iterable[NodePoint], earlier_steps: int, wall_time: float, max_age_seconds: float) -> None:
        """Add a node's points. Those over `max_age_seconds` are from the ranks of an earlier attempt."""
        for each in points:
            if each.age_seconds > max_age_seconds or each.ranks < 1 or not math.isfinite(each.mean):
                continue
            if each.name not in self.by_name and each.name not in BUILT_IN and len(self.by_name) >= MAX_FIGURES:
                continue
            curve, step = self.by_name.setdefault(each.name, []), earlier_steps + each.step
            new = Point(step, step, wall_time - each.age_seconds, each.mean, each.lowest, each.highest, each.ranks)
            at = len(curve) if not curve or curve[-1].step < step else bisect_left(curve, step, key=_step_of)
            if at == len(curve) or step < curve[at].first_step:
                curve.insert(at, new)
                if len(curve) > MAX_POINTS:
                    curve[:-WHOLE_POINTS] = _merged(curve[:-WHOLE_POINTS])
            elif curve[at].first_step == curve[at].step:
                curve[at] = _with_more_ranks(curve[at], new)

    def saved(self, records: Sequence[RankRecord]) -> SavedFigures:
        by_rank: dict[str, dict[int, float | None]] = {}
        for record in records[:MAX_SAVED_RANKS]:
            for name, value in (record.report.figures or {}).items():
                by_rank.setdefault(name, {})[record.rank] = value
        return SavedFigures(self.by_name, by_rank)

    def resume(self, saved: SavedFigures) -> None:
        """Go on from what an earlier hub saved."""
        self.by_name = saved.curves


def _with_more_ranks(old: Point, new: Point) -> Point:
    count = old.count + new.count
    mean = old.mean * (old.count / count) + new.mean * (new.count / count)
    return Point(old.step, old.step, old.time, mean, min(old.lowest, new.lowest), max(old.highest, new.highest), count)


def _merged(points: list[Point]) -> list[Point]:
    """Average the points over equal numbers of steps, so that the start of a run keeps as much detail as its middle.

    That number is a power of two, so an earlier merge's points fall whole into the new ones.
    """
    width = 1 << ((points[-1].step - points[0].first_step) // MERGED_POINTS).bit_length()
    return [mean_of(list(group)) for _, group in groupby(points, lambda point: (point.step - 1) // width)]


def mean_of(points: Sequence[Point]) -> Point:
    """One point for all of these. Each counts by the number of values that it stands for."""
    if len(points) == 1:
        return points[0]
    count = sum(point.count for point in points)
    time, mean, lowest, highest = (
        sum(getattr(point, name) * (point.count / count) for point in points)
        for name in ("time", "mean", "lowest", "highest")
    )
    return Point(points[0].first_step, points[-1].step, time, mean, lowest, highest, count)
