from support.metrics import Metrics
from support.reports import node, rank, record

from rankwatch.schema.finding import Finding, Kind, Place, Severity
from rankwatch.schema.report import GpuReading
from rankwatch.schema.settings import Settings
from rankwatch.state.job import Job
from rankwatch.views.metrics import render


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
