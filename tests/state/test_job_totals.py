import numpy as np
import pytest
from support.reports import job_of, node, rank, record

from rankwatch.schema.phases import Phase
from rankwatch.schema.report import StepRecord
from rankwatch.schema.slot import Column
from rankwatch.state.job_totals import JobTotals
from rankwatch.state.window import Batch, Row, column


def steps(*each):
    """Running totals, from each step's phases."""
    totals, records = [0.0] * len(record(1).totals), []
    for phases in each:
        totals = [total + part for total, part in zip(totals, record(1, **phases).totals, strict=True)]
        records.append(StepRecord(tuple(totals)))
    return records


def test_all_time_is_split_with_nothing_left_over():
    fast, slow = {"data": 1, "forward": 4, "wait": 5}, {"data": 1, "forward": 7, "wait": 2}
    job = job_of(
        rank(0, 2, steps({"forward": 30}, fast, fast | {"eval": 50}, fast | {"other": 190}), process_age_seconds=320),
        rank(1, 2, steps({"forward": 30}, slow, slow | {"wait": 52}, slow | {"wait": 192}), process_age_seconds=320),
    )
    seconds = job.totals.rank_seconds
    assert sum(seconds.values()) == pytest.approx(2 * 320)
    assert (seconds["startup"], seconds["stragglers"], seconds["data"], seconds["restarts"]) == (100, 3, 4, 0)
    assert seconds["pauses"] > 0.95 * 2 * (50 + 190) - 10


def test_a_restart_costs_the_time_between_steps():
    job = job_of(rank(0, 1, [record(1, forward=1)], step_age_seconds=3, process_age_seconds=4))
    job.apply(node(rank(0, 1, [record(1, forward=1)], pid=999, process_age_seconds=10)), job.now + 40)
    assert job.totals.rank_seconds["restarts"] == pytest.approx(42)


def test_waiting_for_one_rank_of_many_to_save_is_a_pause():
    values = np.zeros((100, Column.SIZE))
    values[:, [Column.SECONDS, column(Phase.FORWARD), column(Phase.WAIT)]] = 3.0, 1.0, 2.0
    values[0, [column(Phase.CHECKPOINT), column(Phase.WAIT)]] = 2.0, 0.0
    job_totals = JobTotals()
    job_totals.add(Batch([Row(2, 1, values)]))
    assert (job_totals.rank_seconds["pauses"], job_totals.rank_seconds["stragglers"]) == (200.0, 0.0)
