import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.reports import job_of, node, rank, record

from rankwatch.base.errors import InputError
from rankwatch.schema.phases import STEP_PHASES
from rankwatch.schema.report import StepRecord
from rankwatch.schema.settings import Settings
from rankwatch.schema.slot import Column
from rankwatch.state.job import Job
from rankwatch.state.window import PAUSE_COLUMNS


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.lists(st.tuples(st.sampled_from([1, 2, 4, 8]), st.integers(1, 20)), min_size=1, max_size=4))
def test_rows_cover_each_step_once_however_agents_thin_and_batch_them(agents):
    job, rows = Job(Settings()), []
    for now in range(1, 85):
        for number, (stride, batch) in enumerate(agents):
            if now % batch == 0:  # Each also sends some records again.
                steps = [step for step in range(max(now - batch - 3, 1), min(now, 64) + 1) if step % stride == 0]
                records = [record(step, forward=0.001 * (number + 1)) for step in steps]
                job.apply(node(rank(number, len(agents), records), name=f"node-{number}"), now / 100)
        rows += job.advance(now / 100)
    assert sum(row.steps for row in rows) == sum(job.totals.step_counts) == 64
    for row in rows:
        assert list(row.values[:, Column.SECONDS]) == pytest.approx([0.001 * (n + 1) for n in range(len(agents))])


def test_a_rank_that_never_steps_holds_nobody_up():
    job = job_of(rank(0, 2, [record(1), record(2)]), rank(1, 2))
    assert [row.step for row in job.advance(job.now + 11)] == [1, 2]


def test_counters_carry_over_a_restart_and_ignore_the_old_process():
    old = rank(0, 1, [record(1), record(2), record(3)])
    job = job_of(old)
    job.apply(node(old, rank(0, 1, [record(1)], pid=555)), job.now)
    job.apply(node(old), job.now)
    assert [row.step for row in job.advance(job.now)] == [1]
    assert (job.ranks[0].steps, job.totals.samples, job.ranks[0].report.pid) == (4, 32, 555)


@pytest.mark.parametrize(
    ("infos", "batches"),
    [
        ([{}] * 4, 4),
        ([{"replicas": 4}] * 4, 4),
        ([{"shards": 4}] * 4, 1),
        ([{"replicas": 2, "shards": 4}] * 4, 2),
        ([{"role": f"stage {number // 2}"} for number in range(4)], 2),
    ],
)
def test_a_sample_counts_once(infos, batches):
    job = job_of(*(rank(number, 4, [record(1, samples=8)], info=info) for number, info in enumerate(infos)))
    assert job.totals.samples == 8 * batches


@pytest.mark.parametrize(
    "bad", [rank(2, 2), rank(0, 10**9), rank(0, 1, [StepRecord((1.0,))]), rank(0, 1, [record(1, forward=float("nan"))])]
)
def test_a_malformed_report_is_refused_whole(bad):
    job = Job(Settings())
    with pytest.raises(InputError):
        job.apply(node(rank(0, 2), bad), 0.0)
    assert not job.ranks


def test_rows_give_the_same_state_whether_they_come_together_or_one_by_one():
    random = np.random.default_rng(0)
    change = np.zeros((700, 3, Column.SIZE))  # More rows than the window has room for.
    change[:, :, Column.PHASES : Column.HOST_BOUND] = random.uniform(0.01, 0.02, (700, 3, len(STEP_PHASES)))
    change[:, :, PAUSE_COLUMNS] *= (np.arange(700) % 50 == 7)[:, None, None]
    change[:, :, Column.SECONDS] = change.sum(axis=2)
    change[:, :, [Column.STEP, Column.TIMED_STEPS, Column.SAMPLES]] = 1, 1, 8
    change[100:110, 1, Column.TIMED_STEPS] = 0
    totals = change.cumsum(axis=0).tolist()

    def state(together):
        job = Job(Settings())
        for start in range(0, len(totals), together):
            steps = totals[start : start + together]
            job.apply(node(*(rank(n, 3, [StepRecord(tuple(step[n])) for step in steps]) for n in range(3))), start)
            job.advance(start)
        meter, path = job.totals.meter, job.totals.critical_path
        sums = [*job.totals.rank_seconds.values(), *job.totals.step_counts, meter.seconds, meter.unpaused.samples.count]
        history = [part for scale in job.window.history.scales for part in scale.view()]
        return [[*sums, path.seconds, path.wait_seconds], *job.window.view(), *history]

    for together, alone in zip(state(301), state(1), strict=True):
        np.testing.assert_allclose(together, alone, rtol=1e-5)
