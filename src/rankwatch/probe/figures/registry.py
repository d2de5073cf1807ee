"""Reads what the script has registered with prometheus_client's default registry, up to the limit on series."""

from collections.abc import Callable
from typing import Any

from rankwatch.schema.figures import MAX_RANK_SERIES, MAX_RANK_SERIES_BYTES

MAX_MEANING_LENGTH = 500
_BUILT_IN = ("PROCESS_COLLECTOR", "PLATFORM_COLLECTOR", "GC_COLLECTOR")  # The library registers these itself.
_TYPES_WITH_CREATED = ("counter", "histogram", "summary")

Series = tuple[str, dict[str, str], float]  # Its name, labels and value.
Family = tuple[str, str, str, list[Series]]  # Its name, type, meaning and series.


def read_registry(library: Any, say_once: Callable[[str, str], None]) -> list[Family]:
    """The script's metrics. Past the limit, the largest ones are cut, since one of them is the cause."""
    built_in = [getattr(library, name, None) for name in _BUILT_IN]
    families: list[Family] = []
    # The registry's own `collect` would lose every metric to one collector that raises.
    for collector in list(library.REGISTRY._collector_to_names):
        try:
            families += [] if any(collector is each for each in built_in) else map(_family, collector.collect())
        except Exception as error:
            name = getattr(collector, "_name", type(collector).__name__)
            problem = f"the script's metric {name} can't be read ({type(error).__name__}: {error})"
            say_once("bad-collector", f"{problem}. It is left out of /metrics for as long as that lasts.")
    series_left, bytes_left = MAX_RANK_SERIES, MAX_RANK_SERIES_BYTES
    families.sort(key=lambda family: len(family[3]))
    for name, _, _, series in families:
        kept, size = _fitting(series, series_left, bytes_left)
        if kept < len(series):
            limit = f"{MAX_RANK_SERIES:,} series and {MAX_RANK_SERIES_BYTES // 1024} KiB for each rank"
            problem = f"the script's own metrics are over the limit of {limit}"
            say_once("many-series", f"{problem}. /metrics has only {kept:,} of the series of {name}.")
            del series[kept:]
        series_left, bytes_left = series_left - kept, bytes_left - size
    return [family for family in families if family[3]]


def _family(metric: Any) -> Family:
    """The `_created` series are left out. They would double a counter's series, and hardly anything reads them."""
    created = f"{metric.name}_created" if metric.type in _TYPES_WITH_CREATED else None
    series = [
        (str(name), {str(label): str(text) for label, text in labels.items()}, float(value))
        for name, labels, value, *_ in metric.samples[: 2 * MAX_RANK_SERIES + 2]
        if name != created
    ]
    return str(metric.name), str(metric.type), str(metric.documentation)[:MAX_MEANING_LENGTH], series


def _fitting(series: list[Series], most_series: int, most_bytes: int) -> tuple[int, int]:
    """How many of the series fit, and their size. The series that make up one histogram stay together."""
    whole, size, before = (0, 0), 0, None
    for number, (name, labels, _) in enumerate(series):
        own = [pair for pair in labels.items() if pair[0] not in ("le", "quantile")]
        if own != before:
            whole, before = (number, size), own
        size += len(name) + sum(len(label) + len(text) for label, text in labels.items())
        if number >= most_series or size > most_bytes:
            return whole
    return len(series), size
