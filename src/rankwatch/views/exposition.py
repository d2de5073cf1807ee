"""Writes Prometheus's text format with prometheus_client, and caches the text of a large job's many series.

The library is imported on first use. It loads OpenSSL, which a hub that nobody scrapes doesn't need.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, TypeVar

from rankwatch.views.catalog import Metric

if TYPE_CHECKING:
    from prometheus_client import core

T = TypeVar("T")
Labels = tuple[tuple[str, str], ...]  # Each label's name and value.
Subjects = dict[Labels, list[T]]  # What a metric is read from. Subjects with the same labels share their series.
SeriesKeys = tuple[tuple[str, ...], ...]  # For each series, the values of the metric's own labels, such as `phase`.

PREFIX = "rankwatch_"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_HEADING_LINES = 2  # HELP and TYPE.


def labels(**values: object) -> Labels:
    """Labels from keywords. None becomes an empty value, which Prometheus treats as a missing label."""
    return tuple((name, "" if value is None else str(value)) for name, value in values.items())


def label_text(labelled: Labels) -> str:
    """The labels as they stand between a series' braces."""
    line = family("labels", "", [(labelled, 0)]).split("\n")[_HEADING_LINES]
    return line[line.index("{") + 1 : line.rindex("}")]


def family(name: str, meaning: str, samples: Iterable[tuple[Labels, float]] = ()) -> str:
    """The text of a gauge, or of a counter if its name ends in `_total`: the heading, and a line for each sample."""
    from prometheus_client import core

    kind = core.CounterMetricFamily if name.endswith("_total") else core.GaugeMetricFamily
    metric = kind(PREFIX + name, meaning)
    metric.samples = [core.Sample(PREFIX + name, dict(labelled), value) for labelled, value in samples]
    return _text(metric)


def histogram(name: str, meaning: str, labelled: Labels, buckets: Sequence[tuple[str, float]], total: float) -> str:
    """The text of a histogram. Each bucket is an upper bound and a cumulative count."""
    from prometheus_client import core

    metric = core.HistogramMetricFamily(PREFIX + name, meaning, labels=[label for label, _ in labelled])
    metric.add_metric([value for _, value in labelled], buckets, total)
    return _text(metric)


class SeriesCache:
    """Keeps the line that prometheus_client wrote for each series, and afterwards replaces only its value.

    The library checks and escapes every label of every line, which takes about 10 µs. A job of 16,384 ranks has over
    100,000 series, whose labels hardly ever change.
    """

    def __init__(self) -> None:
        self._lines: dict[str, dict[Labels, tuple[SeriesKeys, str]]] = {}  # By the metric's name.

    def update(self, metrics: Iterable[Metric[T]], subjects: Subjects[T]) -> None:
        """Read the metrics from these subjects, and keep their lines."""
        for metric in metrics:
            self._update(metric, subjects)

    def family(self, metric: Metric[T], wanted: Iterable[Labels]) -> str:
        """The metric's text for these labels, or "" if they have no series. Lines with other labels are forgotten."""
        cached = self._lines.get(metric.name, {})
        kept = self._lines[metric.name] = {labelled: entry for labelled in wanted if (entry := cached.get(labelled))}
        text = "".join([text for _, text in kept.values()])
        return text and family(metric.name, metric.meaning) + text

    def _update(self, metric: Metric[T], subjects: Subjects[T]) -> None:
        from prometheus_client.utils import floatToGoString

        cached = self._lines.setdefault(metric.name, {})
        new: dict[Labels, dict[tuple[str, ...], float]] = {}
        for labelled, alike in subjects.items():
            values = _read(metric, alike)
            keys, text = cached.get(labelled, ((), ""))
            if keys != tuple(values):
                new[labelled] = values
            elif keys:
                cached[labelled] = keys, _with_values(text, map(floatToGoString, values.values()))
        if new:
            samples = (
                ((*labelled, *zip(metric.labels, key, strict=True)), value)
                for labelled, values in new.items()
                for key, value in values.items()
            )
            # Not `splitlines`, which also splits at characters that a label may hold unescaped.
            lines = iter(family(metric.name, metric.meaning, samples).split("\n")[_HEADING_LINES:])
            for labelled, values in new.items():
                cached[labelled] = _shared(tuple(values)), "".join(f"{line}\n" for line in islice(lines, len(values)))


@dataclass(frozen=True)
class _Collector:
    """Stands in for a registry, so that nothing is registered in the library's global one."""

    metric: core.Metric

    def collect(self) -> Iterable[core.Metric]:
        return [self.metric]


def _text(metric: core.Metric) -> str:
    from prometheus_client import generate_latest

    return generate_latest(_Collector(metric)).decode()


def _with_values(text: str, values: Iterable[str]) -> str:
    lines = zip(text.split("\n"), values, strict=False)
    return "".join([f"{line.rpartition(' ')[0]} {value}\n" for line, value in lines])


@lru_cache(maxsize=1024)
def _shared(keys: SeriesKeys) -> SeriesKeys:
    """An equal tuple that was seen before, if any. Nearly all ranks have the same keys, so this saves memory."""
    return keys


def _read(metric: Metric[T], subjects: Sequence[T]) -> dict[tuple[str, ...], float]:
    """The value of each series. The subjects' values are combined, so there is never a duplicate series."""
    if not metric.labels:
        values = [value for value in map(metric.read, subjects) if value is not None]
        return {(): _combine(metric.combine, values)} if values else {}
    merged: dict[tuple[str, ...], list[float]] = {}
    for subject in subjects:
        for key, value in metric.read(subject):
            if value is not None:
                if key in merged:
                    merged[key].append(value)
                else:
                    merged[key] = [value]
    return {key: _combine(metric.combine, values) for key, values in merged.items()}


def _combine(how: str, values: list[float]) -> float:
    """The sum, maximum or mean. The mean of equal values is exact, or rounding would make learning rates differ."""
    if len(values) == 1:
        return values[0]
    if how == "sum":
        return sum(values)
    greatest = max(values)
    return greatest if how == "max" or greatest == min(values) else sum(values) / len(values)
