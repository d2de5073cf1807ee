"""A rank's own Prometheus metrics, from a real registry to the text of a scrape, in both formats."""

import json
import math
import subprocess
import urllib.request
from types import SimpleNamespace

import prometheus_client as library
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import core
from prometheus_client.openmetrics import parser as open_metrics_parser
from support.fleet import Fleet, served
from support.jobs import LOCAL, need
from support.metrics import Metrics
from support.reports import node, rank

from rankwatch.agent.ranks.script_metrics import families_of
from rankwatch.probe.figures.registry import read_registry
from rankwatch.schema.figures import MAX_RANK_SERIES
from rankwatch.schema.script_metrics import RankMetrics
from rankwatch.views import open_metrics, script_metrics

HOSTILE = 'a"} 1\n# HELP x \\" \r\u2028 é'
PROMETHEUS_ACCEPTS = "application/openmetrics-text;version=1.0.0;q=0.5,text/plain;version=0.0.4;q=0.3,*/*;q=0.2"


class Scripts:
    """A job whose ranks each have a registry."""

    def __init__(self, ranks=2, **settings):
        self.fleet, self.said = Fleet(ranks, **settings).train(2), []
        self.registries = [library.CollectorRegistry() for _ in range(ranks)]

    def scrape(self, order=None):
        hub = self.fleet.hub
        for number in order or range(self.fleet.size):
            own = SimpleNamespace(REGISTRY=self.registries[number])
            saved = json.dumps(read_registry(own, lambda _event, text: self.said.append(text))).encode()
            hub.script_metrics.take("node-0", [RankMetrics(number, 100 + number, families_of(saved))])
        self.body = hub.scrape()
        self.said += hub.lines.waiting().values()
        samples = Metrics(self.body.decode()).samples
        strict = open_metrics_parser.text_string_to_metric_families(open_metrics.from_text(self.body).decode())
        assert [repr(s[:2]) for family in strict for s in family.samples] == [repr(s[:2]) for s in samples]
        self.samples = [sample for sample in samples if not sample.name.startswith("rankwatch_")]
        return self

    def values(self, name, /, **labels):
        found = [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]
        return {int(sample.labels["rank"]): sample.value for sample in found}

    def has_said(self, text):
        return any(text in line for line in self.said)


def collector(*families):
    return type("Custom", (), {"collect": lambda _self: families})()


def test_every_type_appears_by_rank_and_passes_promtool():
    job = Scripts()
    for number, registry in enumerate(job.registries):
        library.Counter("tokens_seen", 'Tokens "seen".', ["split"], registry=registry).labels("train").inc(5 + number)
        library.Gauge("buffer_fill", "", registry=registry).set([math.nan, -math.inf][number])
        library.Histogram("rollout_seconds", HOSTILE, buckets=[1, 2], registry=registry).observe(1.5)
        library.Summary("decode_seconds", "Decoding.", registry=registry).observe(0.25)
        library.Info("model", "The model.", registry=registry).info({"name": HOSTILE})
        library.Enum("stage", "The stage.", states=["warm", "main"], registry=registry).state("main")
        registry.register(collector(core.UnknownMetricFamily("odd", "Odd.", value=number)))
    job.scrape()
    assert job.values("tokens_seen_total", split="train", run="llama-7", node="node-0") == {0: 5, 1: 6}
    assert repr(job.values("buffer_fill")) == "{0: nan, 1: -inf}"
    assert [job.values("rollout_seconds_bucket", le=le)[1] for le in ("1.0", "2.0", "+Inf")] == [0, 1, 1]
    assert job.values("decode_seconds_sum") == {0: 0.25, 1: 0.25}
    assert job.values("model_info", name=HOSTILE) == job.values("stage", stage="main") == {0: 1, 1: 1}
    assert job.values("odd") == {0: 0, 1: 1}
    assert b"_created" not in job.body and b"# TYPE rollout_seconds histogram\n" in job.body
    checked = subprocess.run([need("promtool", "prometheus"), "check", "metrics"], input=job.body, capture_output=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, b"")


def test_the_librarys_own_collectors_are_left_out():
    assert [family for family in read_registry(library, print) if family[0].startswith(("python_", "process_"))] == []


def test_names_and_labels_that_are_taken_are_renamed():
    job = Scripts(1)
    for name in ("rankwatch_ranks_expected", "up"):
        library.Gauge(name, "Mine.", ["rank", "job"], registry=job.registries[0]).labels("7", "j").set(9)
    job.scrape()
    for name in ("exported_rankwatch_ranks_expected", "exported_up"):
        assert job.values(name, exported_rank="7", exported_job="j") == {0: 9}
    assert Metrics(job.body.decode()).get("ranks_expected") == 1


@pytest.mark.parametrize("name", ["work", "work_count"])
def test_a_name_with_two_types_is_kept_for_the_lowest_rank(name):
    job = Scripts()
    library.Summary("work", "Work.", registry=job.registries[0])
    library.Gauge(name, "Work.", registry=job.registries[1])
    assert {sample.labels["rank"] for sample in job.scrape(order=[1, 0]).samples} == {"0"}
    assert job.has_said(f"rank 1's gauge {name} has the name of another metric")


def test_a_collector_that_raises_loses_only_its_own_metric():
    job = Scripts(1)
    library.Gauge("broken", "Broken.", registry=job.registries[0]).set_function(lambda: 1 / 0)
    library.Gauge("whole", "Whole.", registry=job.registries[0])
    assert [sample.name for sample in job.scrape().samples] == ["whole"]
    assert job.has_said("metric broken can't be read (ZeroDivisionError")


def test_past_a_ranks_limit_the_largest_metric_is_cut_between_its_histograms():
    job = Scripts(1)
    by_file = library.Histogram("read_seconds", "Reads.", ["file"], registry=job.registries[0])
    library.Gauge("small", "Small.", registry=job.registries[0])
    for number in range(200):
        by_file.labels(number).observe(1)
    assert len(job.scrape().samples) == 1 + 58 * 17 <= MAX_RANK_SERIES and job.values("small") == {0: 0}
    assert job.has_said("limit of 1,000 series and 256 KiB for each rank. /metrics has only 986 of the series of read_")


def test_long_labels_count_too():
    job = Scripts(1)
    library.Gauge("prompt", "Prompts.", ["text"], registry=job.registries[0]).labels("x" * 300_000)
    assert job.scrape().samples == [] and job.has_said("over the limit")


def test_past_the_jobs_limit_the_lowest_ranks_stay(monkeypatch):
    monkeypatch.setattr(script_metrics, "MAX_JOB_SERIES", 5)
    job = Scripts(4)
    for registry in job.registries:
        library.Summary("work", "Work.", registry=registry)
    for _ in range(2):
        assert list(job.scrape(order=[3, 1, 2, 0]).values("work_sum")) == [0, 1]
    assert job.has_said("over the limit of 5 series for the job")


def test_a_restart_drops_the_series_of_the_old_processes():
    job = Scripts()
    for registry in job.registries:
        library.Gauge("work", "Work.", registry=registry)
    assert list(job.scrape().values("work")) == [0, 1]
    job.fleet.hub.job.apply(node(rank(0, 1, pid=500)), job.fleet.now + 1)
    assert job.scrape().samples == []


NAMES = st.sampled_from(["a", "a.b", "a_b", "1", "é", "rank", "exported_rank", "__name__", "a_total", "rankwatch"])
TEXTS = st.sampled_from(["", "\0", "\ud800", "\udfff", HOSTILE])


@settings(derandomize=True, deadline=None, max_examples=20)
@given(st.lists(st.tuples(NAMES, st.sampled_from(["gauge", "counter"]), TEXTS, st.dictionaries(NAMES, TEXTS))))
def test_any_names_and_labels_give_a_valid_scrape_with_no_series_twice(metrics):
    job = Scripts(1)
    for name, kind, meaning, labels in metrics:
        samples = [(name + "_total" * (kind == "counter"), labels, 1)] * 2
        job.registries[0].register(
            collector(SimpleNamespace(name=name, type=kind, documentation=meaning, samples=samples))
        )
    series = [(sample.name, *sorted(sample.labels.items())) for sample in job.scrape().samples]
    assert len(set(series)) == len(series) >= bool(metrics)


@pytest.mark.parametrize(
    ("accept", "is_open"),
    [
        (PROMETHEUS_ACCEPTS, True),
        ("Application/OpenMetrics-Text; version=1.0.0; charset=utf-8", True),
        ("*/*", False),
        ("", False),
        ("application/openmetrics-text;q=0.2, text/plain", False),
        ("application/openmetrics-text;q=0", False),
    ],
)
def test_the_endpoint_speaks_open_metrics_when_asked(accept, is_open):
    with served(Fleet(2).train(2)) as (url, _):
        request = urllib.request.Request(f"{url}/metrics", headers={"Accept": accept})
        with LOCAL.open(request) as reply:
            kind, text = reply.headers.get_content_type(), reply.read().decode()
    assert (kind, text.endswith("# EOF\n")) == ("application/openmetrics-text" if is_open else "text/plain", is_open)
    if is_open:
        types = {family.name: family.type for family in open_metrics_parser.text_string_to_metric_families(text)}
        assert (types["rankwatch_steps"], types["rankwatch_finding_open"]) == ("counter", "gauge")
        assert "unknown" not in types.values()
