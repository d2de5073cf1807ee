"""`np.median` and `np.quantile` for plain arrays.

NumPy's own import `numpy.ma` to look for masked values, which adds 1.5 MB to the hub. On the short series that the
detectors read in every tick, they also spend most of their time checking their arguments.
"""

from typing import Any

import numpy as np


def median(values: Any, axis: int | None = None) -> Any:
    """Like NumPy's, it is NaN if any value is, or if there is none."""
    rows = np.ravel(values) if axis is None else np.moveaxis(np.asarray(values), axis, -1)
    if not (count := rows.shape[-1]):
        return np.median(values, axis=axis)
    low, high = (count - 1) // 2, count // 2
    rows = np.partition(rows, (low, high, count - 1))  # That puts a NaN last.
    return np.where(np.isnan(rows[..., -1]), np.nan, (rows[..., low] + rows[..., high]) / 2)[()]


def quantile(values: Any, shares: float | list[float]) -> Any:
    """Of all the values, interpolated between the two nearest. It is NaN if any value is."""
    ordered = np.sort(values, axis=None)
    places = np.multiply(shares, np.nan if np.isnan(ordered[-1]) else len(ordered) - 1)
    return np.interp(places, np.arange(len(ordered)), ordered)
