"""Writes series in Prometheus's text format. prometheus_client takes 30 µs for each, too long for a large job."""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TypeVar

from rankwatch.views.catalog import Metric

T = TypeVar("T")

PREFIX = "rankwatch_"
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})


def labels(**values: object) -> str:
    """To Prometheus, an empty label is one that isn't there."""
    return ",".join(
        f'{name}="{"" if value is None else str(value).translate(_ESCAPES)}"' for name, value in values.items()
    )


def sample(name: str, labelled: str, value: float) -> str:
    text = float(value) if math.isfinite(value) else "NaN" if math.isnan(value) else "+Inf" if value > 0 else "-Inf"
    return f"{PREFIX}{name}{{{labelled}}} {text}\n"


def heading(name: str, meaning: str, kind: str | None = None) -> str:
    kind = kind or ("counter" if name.endswith("_total") else "gauge")
    return f"# HELP {PREFIX}{name} {meaning}\n# TYPE {PREFIX}{name} {kind}\n"


def series(metric: Metric[T], labelled: str, subjects: Sequence[T]) -> str:
    """The subjects' values are combined, so there is never a duplicate series."""
    if not metric.labels:
        values = [value for value in map(metric.read, subjects) if value is not None]
        return sample(metric.name, labelled, _combine(metric.combine, values)) if values else ""
    merged: dict[tuple[str, ...], list[float]] = {}
    for subject in subjects:
        for further, value in metric.read(subject):
            if value is not None:
                if further in merged:
                    merged[further].append(value)
                else:
                    merged[further] = [value]
    return "".join(
        [
            sample(metric.name, labelled + _further(metric.labels, further), _combine(metric.combine, values))
            for further, values in merged.items()
        ]
    )


def family(name: str, meaning: str, lines: Iterable[str]) -> str:
    text = "".join(lines)
    return text and heading(name, meaning) + text


def _combine(how: str, values: list[float]) -> float:
    """The mean of equal values is that value exactly, or nodes of one learning rate would seem to differ."""
    if how == "sum":
        return sum(values)
    greatest = max(values)
    return greatest if how == "max" or greatest == min(values) else sum(values) / len(values)


@lru_cache(maxsize=1024)
def _further(names: tuple[str, ...], values: tuple[str, ...]) -> str:
    return "," + labels(**dict(zip(names, values, strict=True)))
