"""A rank's figures are its loss, its gradient norm, and the values that the script passes to `rankwatch.log`.

They have a part of the slot to themselves. It holds the latest value of each figure, a ring buffer of earlier values
for the charts, and the names of the logged ones.
"""

from typing import Final

LOSS, GRADIENT_NORM = "loss", "gradient_norm"
VALUE_PREFIX = "value/"  # Before a logged value's name, which may itself be "loss".
BUILT_IN = (LOSS, GRADIENT_NORM)  # The first figures of every rank, in order.
MAX_VALUES = 64  # Each name adds a Prometheus series for every rank.
MAX_NAME_BYTES = 128
MAX_FIGURES = len(BUILT_IN) + MAX_VALUES
RING_POINTS = 2048  # Between two reports, it holds 40 figures at the highest rate at which they are read.
POINT_DOUBLES = 4  # The figure's index, the step, the time and the value.


class FigureArea:
    """Indices of doubles, counted from `slot.FIGURES_AT`."""

    WRITTEN: Final = 0  # The number of points written to the ring since the start.
    NAMED: Final = 1  # The number of logged values that have a name.
    METRICS_VERSION: Final = 2  # Goes up whenever the rank has saved the script's Prometheus metrics.
    TRACKED: Final = 3  # 1 once the script has opened a tracker's run in this rank.
    KNOWN: Final = 4  # For each figure, 1 once it has a value.
    LATEST: Final = KNOWN + MAX_FIGURES
    RING: Final = LATEST + MAX_FIGURES
    NAMES: Final = RING + RING_POINTS * POINT_DOUBLES
    SIZE: Final = NAMES + MAX_VALUES * MAX_NAME_BYTES // 8


# Limits on the script's own Prometheus metrics. A histogram with the default buckets is 17 series.
MAX_RANK_SERIES, MAX_RANK_SERIES_BYTES = 1000, 256 * 1024
MAX_JOB_SERIES = 50_000  # About 5 MB in a scrape, which then still takes well under a second.
TRACKER_FILE = "tracker-update.json"  # In the node's folder: the hub's latest figures and findings for the trackers.


def metrics_file(pid: int) -> str:
    """The file in the node's folder to which a rank saves the script's Prometheus metrics."""
    return f"{pid}.metrics"
