"""A fault in one stage of the hub, or in one saved file, costs only that stage or file."""

import json
import shutil
from pathlib import Path
from signal import SIGSEGV, SIGTERM

import pytest
from support.nodes import Cluster

from rankwatch.hub.hub import Hub
from rankwatch.runs import run_folder
from rankwatch.schema.ending import Ending
from rankwatch.schema.settings import Settings

RELEASED = Path(__file__).parents[1] / "released_runs" / "format-1-hang"


def fail(*_arguments, **_keywords):
    raise ZeroDivisionError("planted")


def crash(cluster):
    cluster.nodes[0].end(Ending(signal=SIGTERM), Ending(signal=SIGSEGV))
    return cluster.run(3)


@pytest.mark.breaks_a_part
@pytest.mark.parametrize(
    "stage",
    [
        "state.trend.Trend.add",
        "state.gauges.GaugeHistory.read",
        "state.gauges.GaugeHistory.gauges",
        "runs.step_log.Entry.of",
        "views.console.banner",
        "views.console.news",
        "views.node_series.NodeSeries.refresh",
        "hub.announcer.Announcer.save_notes",
        "hub.announcer.Announcer.forget",
        "hub.conclusion.ending_of",
        "hub.requests.profiles.Profiles.take",
        "hub.resume.Resume.of",
        "hub.sinks.runner.Sinks.tick",
    ],
)
def test_a_job_gets_its_verdict_when_a_stage_keeps_raising(tmp_path, monkeypatch, caplog, stage):
    monkeypatch.setattr(f"rankwatch.{stage}", fail)
    cluster = crash(Cluster(tmp_path).run(3))
    (node,), saved = cluster.nodes, cluster.saved()
    assert len(node.said("ZeroDivisionError: planted")) == 1
    assert len([record for record in caplog.records if record.exc_info]) == 1
    assert "RANK_LOST: rank 1" in node.said("after 6 steps")[0] and node.reply.concluded
    assert (saved.status.state, [finding.ranks for finding in saved.findings]) == ("failed", [(1,)])


@pytest.mark.breaks_a_part
def test_the_findings_are_printed_when_the_status_cannot_be_built(tmp_path, monkeypatch):
    monkeypatch.setattr("rankwatch.hub.hub.status_of", fail)
    cluster = crash(Cluster(tmp_path).run(3))
    assert len(cluster.nodes[0].said("RANK_LOST: rank 1")) == 1 and cluster.nodes[0].reply.concluded
    assert [finding.ranks for finding in cluster.saved().findings] == [(1,)]


@pytest.mark.breaks_a_part
def test_a_stage_that_raised_for_a_while_is_used_again(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("rankwatch.hub.hub.status_of", fail)
        cluster = Cluster(tmp_path).run(3)
    assert crash(cluster).saved().status.ending.outcome == "failed"


@pytest.mark.parametrize("damaged", [None, run_folder.STATUS, run_folder.FINDINGS, run_folder.GAUGES])
def test_a_hub_takes_over_every_saved_file_that_it_can_read(tmp_path, damaged):
    """The first release's resume.json is one that it can't."""
    path = Path(shutil.copytree(RELEASED, tmp_path / "run"))
    before, gauges = run_folder.open_run(path), json.loads((path / run_folder.GAUGES).read_text())
    if damaged:
        (path / damaged).write_bytes(bytes(200))
    hub = Hub(Settings(), "run")
    hub.record_in(path)
    hub.recorder.flush(60)
    kept = {
        run_folder.STATUS: hub.started_at == before.status.started_at,
        run_folder.FINDINGS: tuple(hub.findings.all) == before.findings,
        run_folder.GAUGES: hub.gauges.gauges(hub.job).peak_rank_bytes == gauges["peak_rank_bytes"],
    }
    assert kept == {name: name != damaged or name == run_folder.STATUS for name in kept}  # run.json has the start too.
    said = "\n".join(hub.lines.waiting().values())
    assert [name for name in kept if name in said] == [damaged] * bool(damaged) and run_folder.RESUME in said


@pytest.mark.breaks_a_part
def test_a_job_that_trains_on_is_not_hung_though_its_hang_detector_broke(tmp_path, monkeypatch):
    cluster = Cluster(tmp_path, hang_after=5).run(5)
    (node,) = cluster.nodes
    node.rank_fields = {0: {"waiting_in": "all_reduce", "sequences": (8,)}, 1: {"sequences": (7,)}}
    cluster.run(16, training=False)
    monkeypatch.setattr("rankwatch.detectors.liveness.hang._all_reporting", fail)
    assert cluster.run(1, training=False).hub.job.is_hung
    node.rank_fields = {0: {}, 1: {}}
    assert not cluster.run(3).hub.job.is_hung
    assert ("rank_lost", (1,), "open") in crash(cluster).findings()
    assert cluster.saved().status.ending.outcome == "failed"
