"""Thins the curves of the loss and the other figures to what the page's charts can show."""

from itertools import groupby

from rankwatch.schema.curves import Point, SavedFigures
from rankwatch.schema.figures import BUILT_IN
from rankwatch.schema.overview import FigureCharts, Span
from rankwatch.state.buckets import RECENT_SECONDS
from rankwatch.state.curves import mean_of

CHART_POINTS = 160  # A chart takes a third of the page's width, so these are two pixels apart.
CHARTED_VALUES = 15  # With the loss, the gradient norm and the step time, they fill six rows.


def charts_of(figures: SavedFigures) -> FigureCharts | None:
    """The charts' points. None if the run has no curve, like an inference job or a run of an earlier release."""
    values = [name for name in figures.curves if name not in BUILT_IN]
    names = [name for name in (*BUILT_IN, *values[:CHARTED_VALUES]) if figures.curves.get(name)]
    if not names:
        return None
    end = max(figures.curves[name][-1].time for name in names)
    curves: dict[str, dict[Span, list[tuple[float, ...]]]] = {}
    for name in names:
        points = figures.curves[name]
        curves[name] = {Span.RUN: _thinned(points)}
        if len(recent := [point for point in points if point.time > end - RECENT_SECONDS]) < len(points):
            curves[name][Span.RECENT] = _thinned(points[-len(recent) - 1 :])
    by_rank = {name: figures.by_rank[name] for name in BUILT_IN if name in figures.by_rank}
    return FigureCharts(curves, by_rank, len(values[CHARTED_VALUES:]))


def _thinned(points: list[Point]) -> list[tuple[float, ...]]:
    if len(points) > CHART_POINTS:
        start = points[0].time
        width = (points[-1].time - start) / CHART_POINTS or 1.0
        points = [mean_of(list(group)) for _, group in groupby(points, lambda point: (point.time - start) // width)]
    return [
        (round(point.time, 3), point.step, *(float(f"{v:.5g}") for v in (point.mean, point.lowest, point.highest)))
        for point in points
    ]
