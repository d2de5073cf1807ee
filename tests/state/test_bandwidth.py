import numpy as np
import pytest

from rankwatch.schema.phases import Phase
from rankwatch.schema.rank import BlindSpot
from rankwatch.schema.slot import RECORD_NAMES, Column
from rankwatch.state.bandwidth import bus_bandwidth
from rankwatch.state.job import Job
from rankwatch.state.window import Row, column


def job_of(kind, blind_spots=()):
    """Steps of a second, with 0.3 s of backward and 0.1 s of transfer. A different rank is 0.2 s late in each."""
    job = Job.of_recording(dict.fromkeys(range(3), ""), blind_spots)
    for step in range(1, 12):
        values = np.zeros((3, Column.SIZE), np.float32)
        values[:, Column.SECONDS], values[:, column(Phase.BACKWARD)], values[:, column(Phase.WAIT)] = 1.0, 0.3, 0.3
        values[step % 3, column(Phase.WAIT)] = 0.1
        if kind:
            values[:, RECORD_NAMES.index(f"{kind}_bus_bytes")] = 1e9
        job.take(Row(step, 1, values))
    return job


@pytest.mark.parametrize(("kind", "seconds"), [("blocking", 0.1), ("gradient", 0.4), ("async", 1.0)])
def test_bytes_are_divided_by_the_least_wait_and_whatever_they_may_overlap_with(kind, seconds):
    bus = bus_bandwidth(job_of(kind))
    assert (bus.bytes_per_second, bus.is_lower_bound) == (pytest.approx(1e9 / seconds), kind != "blocking")


def test_it_is_unknown_without_bytes_or_without_waiting():
    assert bus_bandwidth(job_of(None)) is None
    assert bus_bandwidth(job_of("blocking", (BlindSpot.POLLING,))) is None
