import math
import subprocess

from hypothesis import given, settings
from hypothesis import strategies as st
from support.fleet import Fleet
from support.jobs import need
from support.metrics import Metrics
from support.reports import node, rank, record

from rankwatch.schema.finding import Finding, Kind, Place, Severity
from rankwatch.schema.report import GpuReading
from rankwatch.schema.settings import Settings
from rankwatch.state.job import Job
from rankwatch.views import node_series
from rankwatch.views.catalog import Metric
from rankwatch.views.exposition import SeriesCache, family, labels
from rankwatch.views.metrics import render

HOSTILE = 'a"} 1\nrankwatch_up{x="\\ \r\u2028 é'


def scrape(findings=(), **settings):
    job = Job(Settings(**settings))
    for number in (0, 1):
        ranks = [rank(4 * number + gpu, 8, [record(3, forward=0.5)], gpu=gpu) for gpu in range(4)]
        gpus = tuple(GpuReading(index=gpu, uuid=f"{number}-{gpu}", temperature_celsius=60.0 + gpu) for gpu in range(4))
        job.apply(node(*ranks, name=f"node-{number}", gpus=gpus), 0.0)
    job.advance(0.0)
    return Metrics(render(job, findings, run="run", wall_time=0.0).decode())


def test_what_is_unknown_has_no_series():
    metrics = scrape()
    assert len(metrics.all("gpu_temperature_celsius")) == len(metrics.all("samples_total")) == 8
    assert not metrics.all("gpu_power_watts") + metrics.all("tokens_total") + metrics.all("process_memory_bytes")
    assert [metrics.get("step_duration_seconds_bucket", le=bound) for bound in ("0.4", "0.5")] == [0, 3]


def test_in_a_large_job_nodes_stand_for_all_but_the_blamed_ranks():
    finding = Finding(
        kind=Kind.HANG, severity=Severity.CRITICAL, ranks=(5,), places=(Place(5, "node-1", 1),), summary="", advice=""
    )
    metrics = scrape([finding], series_ranks=4)

    def series(name):
        return {(s.labels["node"], s.labels.get("rank")): s.value for s in metrics.all(name)}

    assert series("samples_total") == {("node-0", None): 96, ("node-1", None): 96, ("node-1", "5"): 24}
    assert series("gpu_temperature_celsius") == {("node-0", None): 63, ("node-1", None): 63, ("node-1", "5"): 61}
    assert metrics.get("job_samples_total") == 192


def test_hostile_labels_stay_text_in_the_first_scrape_and_in_cached_ones():
    fleet = Fleet(2, run=HOSTILE, host=HOSTILE.replace("{", "{{").replace("}", "}}"))
    for steps in (3, 6):
        body = fleet.train(3).hub.scrape()
        assert Metrics(body.decode()).get("steps_total", run=HOSTILE, node=HOSTILE, rank=1) == steps
    checked = subprocess.run([need("promtool", "prometheus"), "check", "metrics"], input=body, capture_output=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, b"")


TEXTS = st.sampled_from(["a", "b c", HOSTILE])
VALUES = st.sampled_from([None, 0, True, 0.25, 2**50, -1e-9, math.inf, math.nan])


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.dictionaries(TEXTS, st.dictionaries(st.tuples(TEXTS), VALUES)), max_size=6))
def test_cached_text_is_what_the_library_writes_as_series_come_and_go(scrapes):
    metric, cache = Metric("things_total", "Things.", dict.items, ("kind",)), SeriesCache()
    for nodes in scrapes:
        subjects = {labels(node=name): [values] for name, values in nodes.items()}
        samples = [
            (labels(node=name, kind=kind), value)
            for name, values in nodes.items()
            for (kind,), value in values.items()
            if value is not None
        ]
        cache.update([metric], subjects)
        assert cache.family(metric, subjects) == (family(metric.name, metric.meaning, samples) if samples else "")


def test_a_scrape_adds_a_bounded_number_of_new_nodes(monkeypatch):
    monkeypatch.setattr("rankwatch.state.job.FULL_SCAN_RANKS_PER_SECOND", 4)
    monkeypatch.setattr(node_series, "MAX_NEW_NODES_PER_SCRAPE", 2)
    job, nodes = Fleet(24, series_ranks=8).train(2).hub.job, node_series.NodeSeries("run")
    scrapes = [Metrics(render(job, [], run="run", wall_time=0, nodes=nodes).decode()) for _ in range(2)]
    assert [len(metrics.all("steps_total")) for metrics in scrapes] == [2, 3]
