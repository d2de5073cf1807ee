"""Bus bandwidth and the collectives' bytes on the page and in the metrics, from a real hub that is fed reports."""

from msgspec.structs import replace
from support.metrics import Metrics
from support.watched import WatchedJob

from rankwatch.schema.collectives import COLLECTIVES
from rankwatch.schema.slot import RECORD_NAMES, Column

SIZES = {"all_gather": 1 << 30, "reduce_scatter": 3 << 30}


def with_collectives(rank):
    """Asynchronous ones, at 2 GB/s over the whole step."""

    def with_bytes(record):
        totals = list(record.totals)
        totals[RECORD_NAMES.index("async_bus_bytes")] = 2e9 * totals[Column.SECONDS]
        return replace(record, totals=tuple(totals))

    sizes = tuple(SIZES.get(name, 0) for name in COLLECTIVES)
    return replace(rank, records=tuple(map(with_bytes, rank.records)), collective_bytes=sizes)


def test_a_lower_bound_is_shown_as_one(tab, tmp_path):
    job = WatchedJob(tmp_path)
    job.edit_rank = with_collectives
    metrics = Metrics(job.run(10).hub.scrape().decode())
    assert {s.labels["collective"]: s.value for s in metrics.all("collective_bytes_total", rank=3)} == SIZES
    assert round(metrics.get("bus_bandwidth_bytes_per_second", basis="lower_bound"), -6) == 2e9
    with job.served() as url:
        tab.page.goto(url)
        tab.shows("#collectives", "≥ 2 GB/s")
        tab.shows("#bandwidth", "at least this fast")
        assert tab.column("#collectives", 2) == ["3 GiB", "1 GiB"]
    assert tab.errors == []
