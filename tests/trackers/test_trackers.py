"""The real wandb, offline, and the real MLflow, on files. Every job runs in a network that has only loopback."""

import json
import struct
import sys
from pathlib import Path

import pytest
from support import stacks
from support.jobs import torchrun

HERE = Path(__file__).parent
SILENT = {
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
    "WANDB_SILENT": "true",
}
BLOCK_BYTES, HEADER_BYTES = 32768, 7  # Of W&B's log, which has LevelDB's format.


@pytest.fixture
def start(jobs, tmp_path, monkeypatch):
    for name, value in SILENT.items():
        monkeypatch.setenv(name, value)
    folders = {f"WANDB_{name}_DIR": tmp_path / "wandb-home" for name in ("CACHE", "CONFIG", "DATA")}
    env = {"RANKWATCH_AUTO": 0, "RANKWATCH_TRACKERS": "wandb,mlflow", "MLFLOW_TRACKING_URI": tmp_path / "mlruns"}
    return lambda *command: stacks.start(jobs, *command, **folders, **env)


def wandb_records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, parts = path.read_bytes(), HEADER_BYTES, b""
    while at + HEADER_BYTES <= len(content):
        if (left := BLOCK_BYTES - at % BLOCK_BYTES) < HEADER_BYTES:
            at += left
            continue
        size, kind = struct.unpack_from("<HB", content, at + 4)
        parts, at = parts + content[at + HEADER_BYTES : at + HEADER_BYTES + size], at + HEADER_BYTES + size
        if kind in (1, 4):  # A whole record, or its last part.
            yield Record.FromString(parts)
            parts = b""


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def only_wandb_run(job):
    """Its rows, its summary, and the step that each defined metric is charted against."""
    [path] = job.folder.glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(path))
    rows = [as_dict(record.history.item) for record in records if record.HasField("history")]
    summary = as_dict(item for record in records for item in record.summary.update)
    return rows, summary, {record.metric.glob_name: record.metric.step_metric for record in records}


def only_mlflow_run(tmp_path):
    from mlflow import MlflowClient

    client = MlflowClient(str(tmp_path / "mlruns"))
    [run] = client.search_runs(["0"])
    return run, lambda key: sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, key))


@pytest.mark.parametrize("style", ["before_init", "by_client"])
def test_figures_and_findings_go_into_the_scripts_runs_and_leave_its_points_alone(start, tmp_path, style):
    job = start(*torchrun(2), HERE / "tracked_job.py", style)
    job.until(lambda: list(tmp_path.glob("mlruns/0/*/tags/rankwatch/findings/straggler-1")), "the finding's tag")
    job.until(
        lambda: len(next(tmp_path.glob("mlruns/0/*/metrics/rankwatch/loss")).read_text().splitlines()) > 2, "points"
    )
    job.tell("stop")
    job.finish()
    logged = range(0, job.saved("steps"), 5)
    assert not job.said("can't write") and not job.said("turned off") and not job.said("no rank has opened")

    rows, summary, axes = only_wandb_run(job)
    own_steps = logged if style == "before_init" else range(len(logged))
    assert [(row["_step"], row["mine"]) for row in rows if "mine" in row] == list(zip(own_steps, logged, strict=True))
    assert all("mine" in row for row in rows[:-1]) and axes["rankwatch/*"] == "rankwatch/step"
    last = [row for row in rows if "rankwatch/loss" in row][-1]
    assert last["rankwatch/value/reward"] == 0.5 and last["rankwatch/throughput/step_seconds"] > 0.1
    assert 10 < last["rankwatch/step"] <= job.saved("steps")
    assert summary["rankwatch/findings/straggler-1"].startswith("STRAGGLER: rank 0 ")

    run, history = only_mlflow_run(tmp_path)
    assert history("mine") == [(step, step) for step in logged]
    assert history("rankwatch/value/reward")[-1][1] == 0.5 and history("rankwatch/value/_._odd _name_")
    assert history("rankwatch/findings/open_warning")[-1][1] == 1
    assert run.data.tags["rankwatch/findings/straggler-1"].startswith("STRAGGLER: rank 0 ")


def test_a_run_that_ends_at_once_still_gets_the_loss(start, tmp_path):
    job = start(*torchrun(1), HERE / "tracked_job.py", "short").finish()
    assert only_wandb_run(job)[0][-1]["rankwatch/step"] == 10
    run, history = only_mlflow_run(tmp_path)
    assert (run.info.status, [step for step, _ in history("rankwatch/loss")]) == ("FINISHED", [10])


@pytest.mark.parametrize("how", ["silent", "drops"])
def test_a_server_that_is_down_holds_up_neither_training_nor_the_exit(start, how):
    """The library would wait for two minutes at each try, which is longer than this test does."""
    job = start(sys.executable, HERE / "silent_server_job.py", how).finish()
    assert (job.folder / "trained").exists() and job.report()["steps"] > 100
    assert len(job.said("can't write to mlflow")) == (how == "drops")
