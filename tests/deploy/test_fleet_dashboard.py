"""Goodput, suspect nodes and the filters of the fleet dashboard, on a real Prometheus."""

import subprocess
import time
from pathlib import Path

import pytest
from support import monitoring
from support.dashboards import View, targets
from support.history import attempt, blame
from support.jobs import need
from support.reports import node, rank, record

from rankwatch.runs.goodput import summarize
from rankwatch.runs.launches import Launch
from rankwatch.schema.advice import AdviceReport, Verdict
from rankwatch.schema.finding import Kind
from rankwatch.schema.history import LaunchRecord, Origin
from rankwatch.schema.report import NodeMemory
from rankwatch.schema.settings import Settings
from rankwatch.state.job import Job
from rankwatch.views.metrics import render
from rankwatch.views.run_metrics import RunFacts

SCRAPES, SCRAPE_SECONDS = 4, 10
END = int(time.time()) // 7200 * 7200 - 7200 + 120  # All in one of Prometheus's blocks.
FIRST = attempt("a", 0)
REQUEUED = FIRST, attempt("b", 200, origin=Origin(attempt="a", step=21))
ADVICE = AdviceReport(advice=(), verdict=Verdict.ADVICE, combined_speedup_ratio=1.6)
# The run, its user and tags, its attempts, its findings, and how many scrapes before the end its hub exited.
HUBS = [
    ("llama", "ada", {"team": "speech", "model": "7b"}, (FIRST,), [blame("bad"), blame("once")], SCRAPES),
    ("llama", "ada", {"team": "speech", "model": "7b"}, REQUEUED, [blame("bad"), blame("once")], 0),
    ("vit", "ada", {"team": "vision"}, (FIRST,), [blame("bad", Kind.GPU_FAULT)], 0),
    ("plain", "bob", {}, (FIRST,), [blame("bad"), blame("good", Kind.RANK_LOST)], 0),
    ("released", None, {}, (FIRST,), [], 0),  # An earlier release, with none of the metrics about runs.
]


def scrapes(number, run, user, tags, attempts, findings, early):
    job, launch = Job(Settings()), LaunchRecord(user=user, tags=tags)
    facts = RunFacts(launch, summarize([Launch(path=Path(), run=run, attempts=attempts)]), node_count=3)
    for scrape in range(1, SCRAPES + 1):
        now = scrape * SCRAPE_SECONDS
        for index, name in enumerate(("good", "once", "bad")):
            steps = [record(now, forward=0.6, data=0.4)]
            job.apply(node(rank(index, 3, steps), name=name, memory=NodeMemory(1, 2)), now)
        job.advance(now)
        for line in render(job, findings, run=run, wall_time=now, advice=ADVICE, facts=facts).decode().splitlines():
            if not line.startswith("#") and (user or not line.startswith("rankwatch_run_")):
                labelled = line.replace("{", f'{{job="rankwatch",instance="hub-{number}",', 1)
                yield f"{labelled} {END - (SCRAPES + early - scrape) * SCRAPE_SECONDS}\n"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fleet")
    lines = (line for number, hub in enumerate(HUBS) for line in scrapes(number, *hub))
    (folder / "scrapes").write_text("".join(lines) + "# EOF\n")
    backfill = ["tsdb", "create-blocks-from", "openmetrics", folder / "scrapes", folder / "data"]
    subprocess.run([need("promtool", "prometheus"), *backfill], check=True, capture_output=True)
    with monitoring.prometheus(folder) as server:
        yield lambda **chosen: View(server, "fleet", END - 2 * SCRAPES * SCRAPE_SECONDS, END, SCRAPE_SECONDS, **chosen)


def rows(view, title, label):
    columns = [{labels[label]: value for labels, [value] in column} for column in view.table(title)]
    return {name: [column.get(name) for column in columns] for name in set().union(*columns)}


def test_goodput_is_that_of_a_runs_last_launch(fleet):
    single = [pytest.approx(100 / 110, abs=1e-4), 1, 10, 0, 0, 0, 0]
    requeued = [pytest.approx(120 / 310, abs=1e-4), 2, 20, 80, 90, 0, 0]
    assert rows(fleet(), "Goodput", "run") == {"llama": requeued, "vit": single, "plain": single}
    assert fleet().panel("Goodput over time")["vit"] == single[0]


def test_a_node_is_suspect_for_faults_in_several_runs_whoever_ran_them(fleet):
    assert rows(fleet(user="bob"), "Suspect nodes", "node") == {"bad": [1, 3, 4], "once": [0, 1, 4]}


@pytest.mark.parametrize(
    ("chosen", "runs"),
    [
        ({}, {"llama", "vit", "plain", "released"}),
        ({"user": "ada"}, {"llama", "vit"}),
        ({"user": "bob"}, {"plain"}),
        ({"tag": "team=speech"}, {"llama"}),
        ({"user": "ada", "tag": "team=vision"}, {"vit"}),
    ],
)
def test_every_query_shows_only_the_chosen_runs(fleet, chosen, runs):
    view = fleet(**chosen)
    for title, target in targets(view.board):
        assert {labels["run"] for labels, _ in view.ask(target) if "run" in labels} <= runs, title
    assert rows(view, "Runs", "run").keys() == view.panel("Health").keys() == runs
    by_run, by_cause = (sum(view.panel(f"GPUs lost, by {what}").values()) for what in ("run", "cause"))
    assert by_cause == pytest.approx(by_run) and by_run > 0
