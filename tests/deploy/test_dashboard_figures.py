"""The dashboards show the right figures, and few enough lines, at 8 ranks and at 4,096."""

import subprocess
import time

import pytest
from support import monitoring
from support.dashboards import BOARDS, View, targets
from support.jobs import need
from support.reports import node, rank, record

from rankwatch.schema.advice import Advice, AdviceReport, Verdict
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.schema.report import GpuReading, NodeMemory, Usage
from rankwatch.schema.settings import Settings
from rankwatch.state.job import Job
from rankwatch.views.metrics import render

CULPRITS = {8: 5, 4096: 2501}  # By world size. The run is named after its size.
SCRAPES, SCRAPE_SECONDS = 3, 10
END = int(time.time()) // 7200 * 7200 - 7200 + 60  # All in one of Prometheus's blocks.
GIB = 2**30
GAINS = {"input": 1.4, "gc": 1.1}
ADVICE = AdviceReport(
    advice=tuple(Advice(kind=kind, speedup_ratio=ratio, summary="", change="") for kind, ratio in GAINS.items()),
    verdict=Verdict.ADVICE,
    combined_speedup_ratio=1.6,
)


def scrapes(world_size):
    """Steps take a second. The culprit spends 0.3 s of it on data, and the others on waiting for it."""
    job, culprit = Job(Settings()), CULPRITS[world_size]
    for scrape in range(1, SCRAPES + 1):
        now = scrape * SCRAPE_SECONDS
        for first in range(0, world_size, 8):
            ranks, gpus = [], []
            for number in range(first, first + 8):
                late = number == culprit
                steps = [record(now, forward=0.6, data=0.3 * late, wait=0.4 - 0.3 * late)]
                figures = {"loss": 2.0 + 8 * late, "gradient_norm": 0.5, "value/reward": -1.0 * late}
                ranks.append(rank(number, world_size, steps, figures=figures, gpu=number % 8, trainer=Usage(now, GIB)))
                gpus.append(GpuReading(index=number % 8, uuid=str(number), temperature_celsius=90 if late else 60))
            memory = NodeMemory(available_bytes=54 * GIB, limit_bytes=64 * GIB)
            job.apply(node(*ranks, name=f"node-{first // 8}", gpus=tuple(gpus), memory=memory), now)
        job.advance(now)
        finding = Finding(
            kind=Kind.STRAGGLER,
            severity=Severity.WARNING,
            ranks=(culprit,),
            places=(job.ranks[culprit].place,),
            slowdown_ratio=1 / 0.7,
            summary="",
            advice="",
        )
        for line in render(job, [finding], run=str(world_size), wall_time=now, advice=ADVICE).decode().splitlines():
            if not line.startswith("#"):
                labelled = line.replace("{", '{job="rankwatch",instance="hub",', 1)
                yield f"{labelled} {END - (SCRAPES - scrape) * SCRAPE_SECONDS}\n"


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    folder = tmp_path_factory.mktemp("figures")
    (folder / "scrapes").write_text("".join(line for size in CULPRITS for line in scrapes(size)) + "# EOF\n")
    backfill = ["tsdb", "create-blocks-from", "openmetrics", folder / "scrapes", folder / "data"]
    subprocess.run([need("promtool", "prometheus"), *backfill], check=True, capture_output=True)
    with monitoring.prometheus(folder) as server:
        yield server


@pytest.fixture(params=CULPRITS)
def size(request):
    return request.param


@pytest.fixture
def view(prometheus, size):
    def opened(name, **chosen):
        run = {} if name == "fleet" else {"run": str(size)}
        return View(prometheus, name, END - SCRAPES * SCRAPE_SECONDS, END, SCRAPE_SECONDS, **run | chosen)

    return opened


@pytest.mark.parametrize("name", BOARDS)
def test_no_chart_is_crowded(view, name):
    shown = view(name)
    for title, target in targets(shown.board):
        assert len(shown.ask(target)) <= (64 if title == "Own work, by rank" else 8), title


def test_the_run_shows_its_straggler(view, size):
    run, culprit = view("run"), CULPRITS[size]
    [[(labels, [cost])]] = run.table("Open findings")
    assert (labels["rank"], labels["node"], cost) == (str(culprit), f"node-{culprit // 8}", pytest.approx(0.3))
    heat = run.panel("Own work, by rank")
    assert len(heat) == min(size, 64)
    assert heat.pop(str(culprit) if size == 8 else f"node-{culprit // 8}") == pytest.approx(0.9)
    assert list(heat.values()) == pytest.approx([0.6] * len(heat))
    slowest = run.panel("Own work: the slowest")
    assert (slowest[f"node-{culprit // 8} rank {culprit}"], slowest["median"]) == pytest.approx((0.9, 0.6))
    phases = run.panel("A step, by phase")
    assert (phases["data"], sum(phases.values())) == pytest.approx((0.3 / size, 1))
    assert sum(run.panel("Where the time goes").values()) == pytest.approx(1)
    assert 0.8 <= run.panel("Step time")["p50"] <= 1.25
    assert run.panel("Learning rate") == {"SGD group 0": 0.1}
    assert run.panel("Learning rate: spread across ranks") == {"SGD group 0": 0}


def test_the_possible_speedup_is_on_the_run_and_the_fleet(view, size):
    assert view("run").panel("Possible speedup") == GAINS | {"all together": 1.6}
    fleet = view("fleet")
    assert fleet.panel("Possible speedup")[str(size)] == 1.6
    assert fleet.panel("GPUs that advice would free")[str(size)] == pytest.approx(0.375 * size)
    assert {labels["run"]: value for labels, [value] in fleet.table("Runs")[-1]}[str(size)] == 1.6


def test_a_rank_against_its_peers(view, size):
    culprit = CULPRITS[size]
    its_node = f"node-{culprit // 8}"
    one, whole = view("rank", node=its_node, rank=str(culprit)), view("rank", node=its_node)
    assert one.panel("Waiting") == pytest.approx({f"{its_node} rank {culprit}": 0.1, "median": 0.4})
    assert one.panel("A step of this rank")["data"] == pytest.approx(0.3)
    assert whole.panel("A step of this rank")["data"] == pytest.approx(0.3 / 8)
    assert whole.panel("The node's memory") == {"trainer": 8 * GIB, "all in use": 10 * GIB, "limit": 64 * GIB}


def test_the_loss_counts_each_rank_once(view, size):
    run, culprit = view("run"), CULPRITS[size]
    assert run.panel("Loss") == pytest.approx({"mean": 2 + 8 / size, "highest": 10, "lowest": 2})
    assert run.panel("Gradient norm") == {"mean": 0.5, "highest": 0.5, "lowest": 0.5}
    assert run.panel("Logged values") == pytest.approx({"reward": -1 / size})
    one, who = view("rank", node=f"node-{culprit // 8}", rank=str(culprit)), f"node-{culprit // 8} rank {culprit}"
    assert one.panel("This rank's loss") == {who: 10, "median": 2}
    assert one.panel("This rank's gradient norm") == {who: 0.5, "median": 0.5}


def test_the_hot_gpu_is_among_those_shown(view, size):
    shown, culprit = view("gpus").panel("Temperature"), CULPRITS[size]
    assert (shown[f"node-{culprit // 8} rank {culprit}"], shown["median"]) == (90, 60)
