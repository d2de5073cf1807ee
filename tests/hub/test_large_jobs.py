"""What changes in a large job: reports are paced, and work that visits every rank is done in turns."""

import asyncio

import pytest
from support.agents import GPUS, Agent, Training
from support.metrics import Metrics
from support.reports import node, rank

from rankwatch.base.errors import InputError
from rankwatch.detectors.detector import Detector
from rankwatch.detectors.runner import DetectorRunner
from rankwatch.hub.http.routes import _decode_report
from rankwatch.hub.hub import Hub
from rankwatch.runs import run_folder
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.schema.rank import MAX_RANKS
from rankwatch.schema.settings import Settings
from rankwatch.views import metrics

RANKS = 64


class Cluster:
    def __init__(self):
        self.now, self.training = 1000.0, Training(RANKS)
        self.hub = Hub(Settings(series_ranks=8), "run", lambda: self.now)
        self.agents = [Agent(self.training, number) for number in range(RANKS // GPUS)]

    async def _report(self):
        for agent in self.agents:
            self.reply = await self.hub.receive(_decode_report(agent.report(self.now)))
            agent.take(self.reply, self.now)

    def run(self, seconds, step=True):
        for _ in range(seconds):
            self.now += 1
            if step and self.training.stuck is None:
                self.training.end_step(self.training.next_step(), self.now)
            asyncio.run(self._report())
            self.hub.tick()
        return [(finding.id, finding.ranks) for finding in self.hub.findings.all]


def test_faults_are_named_and_series_are_those_of_nodes_and_culprits(monkeypatch):
    monkeypatch.setattr("rankwatch.state.job.FULL_SCAN_RANKS_PER_SECOND", RANKS // 2)
    monkeypatch.setattr("rankwatch.schema.report.REPORTED_RANKS_PER_SECOND", RANKS)
    cluster = Cluster()
    assert cluster.run(8) == []
    assert (cluster.reply.report_seconds, cluster.reply.hardware_seconds) == (1, 2)
    cluster.training.slow = 23
    assert cluster.run(5) == [("straggler-1", (23,))]
    cluster.run(3, step=False)

    hub = cluster.hub
    ahead = hub.scrape()
    advice, facts = hub.advice.current(), hub.run_facts()
    fresh = metrics.render(hub.job, hub.findings.all, run="run", wall_time=0, advice=advice, facts=facts)
    assert [line for line in ahead.splitlines() if b"_age_" not in line] == [
        line for line in fresh.splitlines() if b"_age_" not in line
    ]
    shown = Metrics("\n".join(line for line in ahead.decode().splitlines() if "gpu_power_watts" in line))
    assert [sample.labels.get("rank") for sample in shown.samples] == ["23", *[None] * (RANKS // GPUS)]

    cluster.training.stuck = 47
    assert cluster.run(24)[1:] == [("hang-1", (47,))]


def test_the_simulated_agents_send_the_figures_that_real_ones_do():
    cluster = Cluster()
    assert cluster.run(20) == []
    curve = cluster.hub.job.curves.by_name["loss"]
    assert (curve[-1].step, curve[-1].count) == (20, RANKS)
    for name in (b"loss", b"gradient_norm", b"collective_bytes_total", b"bus_bandwidth_bytes_per_second"):
        assert b"\nrankwatch_%s{" % name in cluster.hub.scrape()


def test_a_restarted_hub_keeps_a_finding_about_gpus(monkeypatch, tmp_path):
    monkeypatch.setattr("rankwatch.state.job.FULL_SCAN_RANKS_PER_SECOND", RANKS // 8)
    cluster = Cluster()
    path = run_folder.create(tmp_path, run_folder.Manifest(format=1))
    cluster.hub.record_in(path)
    cluster.agents[1]._report["gpus"][0]["silent_seconds"] = 99
    assert cluster.run(12) == [("not_measuring-1", ())]
    cluster.hub.recorder.flush(10)
    cluster.hub = Hub(Settings(), "run", lambda: cluster.now)
    cluster.hub.record_in(path)
    cluster.hub.tick()
    assert cluster.run(12) == [("not_measuring-1", ())] and cluster.hub.findings.open


def test_a_job_past_the_limit_is_refused():
    report = node(rank(0, MAX_RANKS + 1))
    with pytest.raises(InputError, match="at most 65,536"):
        asyncio.run(Hub(Settings(), "run").receive(report))


@pytest.mark.parametrize(("severity", "seconds"), [(Severity.INFO, 1), (Severity.WARNING, 0.5)])
def test_reports_come_more_often_only_while_a_warning_is_open(severity, seconds):
    cluster = Cluster()
    finding = Finding(kind=Kind.REPEATED_EPOCH, severity=severity, summary="", advice="")
    detector = Detector(kinds={finding.kind}, detect=lambda *_: [finding])
    cluster.hub.detectors = DetectorRunner(cluster.hub.findings, [detector])
    assert cluster.run(12) == [("repeated_epoch-1", ())]
    assert cluster.reply.report_seconds == seconds
