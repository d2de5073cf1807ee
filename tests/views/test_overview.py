import json
import urllib.error

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fleet import GIB, Fleet, served
from support.jobs import LOCAL
from support.reports import node, rank, record

from rankwatch.hub.hub import Hub
from rankwatch.schema.overview import Span
from rankwatch.schema.phases import Phase
from rankwatch.schema.settings import Settings
from rankwatch.schema.slot import Column
from rankwatch.state.buckets import MAX_BUCKETS, Buckets
from rankwatch.state.gauges import GaugeHistory
from rankwatch.state.trend import Trend
from rankwatch.state.window import Row, column


def fetch(fleet, route="/page/overview"):
    with served(fleet) as (url, _), LOCAL.open(url + route) as reply:
        return json.load(reply)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(st.floats(0.01, 1e5), st.floats(0, 100)), min_size=1, max_size=30))
def test_buckets_keep_the_integral_in_a_bounded_number(stretches):
    buckets, now = Buckets(1), 0.0
    for seconds, value in stretches:
        buckets.add(now, now + seconds, np.array([value]))
        now += seconds
    means, width = buckets.means()[:, 0], buckets.series({}).width_seconds
    covered = np.minimum(now - width * np.arange(len(means)), width)
    assert len(means) <= MAX_BUCKETS
    assert means @ covered == pytest.approx(sum(seconds * value for seconds, value in stretches), rel=1e-3, abs=1e-3)


def test_a_fresh_fault_shows_in_a_long_run_and_each_stage_has_its_own_peers():
    trend = Trend()

    def train(start, steps, seconds, own):
        values = np.zeros((4, Column.SIZE))
        values[:, Column.SECONDS], values[:, column(Phase.FORWARD)] = seconds, own
        trend.add([Row(2, steps, values)], start + steps * seconds)

    train(0, 86400, 1.0, [0.4, 0.4, 0.7, 0.7])
    train(86400, 20, 1.0, [0.4, 0.4, 0.7, 0.95])
    heat = trend.heat([[0, 1], [2, 3]])
    assert [row[-1] for row in heat[Span.RECENT].percent] == [0, 0, 0, 25]
    assert [max(row[:-1]) for row in heat[Span.RUN].percent] == [0] * 4


def test_shared_batches_count_once_and_a_pause_is_not_healthy():
    fleet = Fleet(8, info={"replicas": 2}, noise=0).train(10)
    overview = fetch(fleet)
    assert overview["pace"]["run"]["lines"]["samples_per_second"][:9] == pytest.approx([16] * 9)
    assert overview["verdict"]["text"] == "Healthy"
    fleet.now += 10
    overview = fetch(fleet.report(step_age_seconds=10.0, waiting_in="all_reduce"))
    assert {row["phase"] for row in overview["ranks"]} == {"wait"}
    assert (overview["verdict"]["text"], overview["paused_seconds"]) == ("No step lately", 10)


def test_rates_are_compared_at_one_step():
    hub = Hub(Settings(), "run")
    ranks = [rank(number, 3, [record(1, (0.1 if number < 2 else 0.05,))]) for number in (1, 2)]
    hub.job.apply(node(rank(0, 3, [record(1, (0.1,)), record(2, (0.2,))]), *ranks), 0.0)
    hub.job.advance(0.0)
    rates = hub.gauges.gauges(hub.job).rates
    assert [(row.value, row.ranks) for row in rates] == [(0.1, "ranks 0-1"), (0.05, "rank 2")]


def test_memory_outlasts_the_job_and_a_restart_of_the_hub():
    fleet = Fleet(2).train(5)
    fleet.rank_bytes[1] = 9 * GIB
    fleet.train(5).rank_bytes[:] = 1
    before = fleet.finish().hub.gauges.gauges(fleet.hub.job)
    (resumed := GaugeHistory()).resume(before)
    after = resumed.gauges(fleet.hub.job)
    assert (before.rank_bytes, after.peak_rank_bytes) == ({0: 6 * GIB, 1: 9 * GIB}, 9 * GIB)
    assert after.history == before.history


@pytest.mark.parametrize(
    ("route", "status"), [("rank?rank=2", 404), ("rank?rank=nan", 404), ("rank", 400), ("overview?after=x", 400)]
)
def test_bad_requests(route, status):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        fetch(Fleet(2).train(2), f"/page/{route}")
    assert refusal.value.code == status
