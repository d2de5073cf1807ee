"""Works out the job's bus bandwidth, as nccl-tests defines it, from its recent steps.

The rank that arrives last at a collective waits only for the transfer. So in each step the bus bytes of the rank that
waited least are divided by its wait.
"""

from dataclasses import dataclass

import numpy as np

from rankwatch.schema.phases import Phase
from rankwatch.schema.slot import RECORD_NAMES, Column
from rankwatch.state.job import Job
from rankwatch.state.window import column

RECENT_SECONDS = 5.0
# If a larger share of the bytes may have moved beside compute, that compute's time counts as part of the transfer.
OVERLAPPING_SHARE = 0.05
_BUS_BYTES = [RECORD_NAMES.index(f"{kind}_bus_bytes") for kind in ("blocking", "gradient", "async")]


@dataclass(frozen=True)
class BusBandwidth:
    bytes_per_second: float
    is_lower_bound: bool  # Transfers overlap with compute, and may have ended long before it did.


def bus_bandwidth(job: Job) -> BusBandwidth | None:
    """The bus bandwidth of the last seconds, or None in a hang, or if bytes or waiting aren't measured."""
    step_times = job.step_times
    if not len(step_times) or job.is_hung or not job.peer_groups.sees_waiting:
        return None
    rows = min(step_times.rows_covering(RECENT_SECONDS, 1), len(step_times))
    wait, overlap, backward, step, blocking, gradient, asynchronous = (
        np.nan_to_num(step_times.column(index)[:, -rows:])
        for index in (column(Phase.WAIT), column(Phase.OVERLAP), column(Phase.BACKWARD), Column.SECONDS, *_BUS_BYTES)
    )
    moved = blocking + gradient + asynchronous
    last = np.where(moved > 0, wait + overlap, np.inf).argmin(axis=0), np.arange(rows)
    weights = step_times.steps[-rows:] * (moved[last] > 0)
    total, waited = float(moved[last] @ weights), float(wait[last] @ weights)
    seconds = waited + float(overlap[last] @ weights)
    if asynchronous[last] @ weights > OVERLAPPING_SHARE * total:
        seconds = float(step[last] @ weights)
    elif gradient[last] @ weights > OVERLAPPING_SHARE * total:
        seconds += float(backward[last] @ weights)
    if total <= 0 or seconds <= 0:
        return None
    return BusBandwidth(total / seconds, is_lower_bound=waited < (1 - OVERLAPPING_SHARE) * seconds)
