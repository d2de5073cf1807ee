"""Corrects a straggler's extra time in a job that is limited by the host and not by the GPU.

The straggler's GPU idles while its host launches kernels, and that time counts as its own work. A peer's host launches
the same kernels while its GPU waits for the straggler, and there the time counts as waiting. So the difference in own
work includes host time that every rank spends, and that would remain without the straggler.
"""

import numpy as np

from rankwatch.schema.phases import OWN_PHASES, Phase
from rankwatch.schema.slot import Column
from rankwatch.state.step_times import Indices, StepTimes
from rankwatch.state.window import column

# In a phase that is mostly limited by the GPU, a peer's host is ahead anyway, and spends its time blocked on the GPU.
MIN_HOST_BOUND_SHARE = 0.5


def host_bound_column(phase: Phase) -> int:
    """The column with the time of a phase that was limited by the host, and not by the GPU."""
    return column(phase) - Column.PHASES + Column.HOST_BOUND


def shared_host_seconds(step_times: StepTimes, late: Indices, rows: int) -> dict[Phase, float]:
    """For each phase, the part of the late ranks' extra time per step that their peers' hosts spend too."""
    roles = [members for members in step_times.roles.values() if np.isin(members, late).any()]
    peers = np.setdiff1d(np.concatenate(roles), late)

    def mean(index: int, ranks: Indices) -> float:
        return float(np.nan_to_num(step_times.column(index)[ranks, -rows:]).mean())

    shared = {}
    for position, phase in enumerate(OWN_PHASES):
        own, host_bound = mean(column(phase), late), mean(host_bound_column(phase), late)
        if host_bound > MIN_HOST_BOUND_SHARE * own:
            hidden = mean(Column.HOST_AHEAD + position, peers)
            shared[phase] = max(min(hidden, host_bound, own - mean(column(phase), peers)), 0.0)
    return shared
