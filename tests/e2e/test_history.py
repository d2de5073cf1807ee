"""Real jobs that are killed and launched again, and what `rankwatch runs` and `rankwatch nodes` make of them."""

import getpass
import json
import shutil
import subprocess
import sys
import time

import pytest
from support.jobs import ROOT, free_port, rankwatch, script_path

SECRET = "do-not-keep-this"


def listed(command, folder):
    done = rankwatch(command, folder, "--json")
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)[command]


def alarms(folder):
    findings = json.loads((folder / "findings.json").read_text())["findings"]
    return [(each["kind"], each["cause"]) for each in findings if each["severity"] != "info"]


def test_a_job_killed_80_steps_after_its_checkpoint_and_launched_again(jobs, tmp_path):
    runs = tmp_path / "runs"
    arguments = tmp_path / "state.pt", "--save-after=40", "--die-after=120", "--steps=130", "--api-key", SECRET
    settings = {"RANKWATCH_DIR": runs, "RANKWATCH_RUN": "llama", "RANKWATCH_TAGS": "team=speech,model=7b"}
    jobs.torchrun("resumable", *arguments, **settings).finish(status=1)
    gone_at = time.time()
    assert listed("runs", runs)[0]["outcome"] == "failed"
    launched_at = time.time()
    again = jobs.torchrun("resumable", *arguments, **settings)
    [info] = again.until(lambda: again.metrics().all("run_info"), "the metrics")
    assert info.labels == {"run": "llama", "user": getpass.getuser(), "team": "speech", "model": "7b"}
    again.finish()

    [run] = listed("runs", runs)
    first, second = run["attempt_details"]
    assert (run["outcome"], run["attempts"], run["tags"]) == ("finished", 2, {"team": "speech", "model": "7b"})
    assert (first["outcome"], first["redone_steps"], second["resumed_step"]) == ("failed", 80, 40)
    lost, trained = run["lost_seconds"], first["trained_until"] - first["first_step_at"]
    assert 80 * 0.02 <= lost["redone"] <= trained - 39 * 0.02
    assert lost["stopped"] >= launched_at - gone_at
    assert second["started_at"] == pytest.approx(launched_at, abs=1)
    assert run["checkpoint_advice"] is None and alarms(runs / "llama-2") == []  # It is too short for advice.
    commit = subprocess.run(["git", "-C", ROOT, "rev-parse", "HEAD"], capture_output=True, text=True).stdout.strip()
    assert run["commit"] == (commit or None) and run["command"].endswith("--steps=130 --api-key <secret>")
    assert [file for file in runs.glob("*/*") if SECRET.encode() in file.read_bytes()] == []


def test_a_restart_by_torchrun_is_an_attempt(jobs, tmp_path):
    arguments = tmp_path / "state.pt", "--save-after=40", "--die-after=120", "--steps=130"
    job = jobs.torchrun("resumable", *arguments, options=["--max-restarts=1"], TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1)
    [run] = listed("runs", job.finish().runs)
    attempts = [(each["outcome"], each["steps"], each["redone_steps"]) for each in run["attempt_details"]]
    assert attempts == [("failed", 120, 80), ("finished", 90, 0)]
    assert not job.said("RESUME_MISMATCH")


def test_each_cause_of_resume_mismatch_after_a_launch_that_was_killed_whole(jobs, tmp_path):
    first = jobs.python("resumable", "state.pt", "--save-after=100", RANKWATCH_RUN="r")
    first.until_steps(1)
    first.until(lambda: listed("runs", first.runs)[0]["attempt_details"][0]["steps"] > 110, "the checkpoint")
    assert listed("runs", first.runs)[0]["outcome"] == "running"
    first.stop()
    [killed] = listed("runs", first.runs)[0]["attempt_details"]
    assert (killed["outcome"], killed["end_was_seen"]) == ("failed", False)

    causes = {
        None: None,
        "scheduler": "learning_rate",
        "optimizer": "optimizer_state",
        "position": "data_order",
        "model": "loss",
        "scale": "loss",
    }
    for forgotten, cause in causes.items():
        copy = shutil.copytree(first.folder, tmp_path / f"without-{forgotten}")
        arguments = [copy / "state.pt", "--steps=120", *[f"--forget={forgotten}"] * bool(forgotten)]
        job = jobs.python("resumable", *arguments, RANKWATCH_RUN="r", RANKWATCH_DIR=copy / "runs").finish()
        assert alarms(copy / "runs/r-2") == [("resume_mismatch", cause)] * bool(cause), job.console
        assert bool(job.said("RESUME_MISMATCH")) == bool(cause)
        assert listed("runs", copy / "runs")[0]["attempt_details"][0]["redone_steps"] == killed["steps"] - 100


@pytest.mark.parametrize("stack", ["trainer", "lightning", "fsdp"])
def test_a_frameworks_own_resume_is_found_and_silent(jobs, tmp_path, stack):
    settings = {"RANKWATCH_DIR": tmp_path / "runs", "RANKWATCH_RUN": "r", "HF_HUB_OFFLINE": 1}
    start = jobs.torchrun if stack == "fsdp" else jobs.python
    for _ in range(2):
        job = start("resumable_stacks", stack, tmp_path / "saved", **settings).finish()
    [run] = listed("runs", tmp_path / "runs")
    assert (run["attempt_details"][0]["redone_steps"], run["attempt_details"][1]["resumed_step"]) == (6, 24)
    assert not job.said("RESUME_MISMATCH") and not job.said("turned off"), job.console


def test_a_node_that_is_slow_in_three_runs_is_the_only_suspect(jobs, tmp_path):
    runs = tmp_path / "runs"
    for number, names in enumerate([("gpu-1", "gpu-7"), ("gpu-7", "gpu-2"), ("gpu-2", "gpu-7")]):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-port={free_port()}"]
        script = [script_path("resumable"), "none.pt", "--slow-node=gpu-7"]
        settings = {"RANKWATCH_DIR": runs, "RANKWATCH_RUN": f"run{number}", "RANKWATCH_LISTEN_AGENTS": "127.0.0.1:0"}
        nodes = [
            jobs.start(
                [*launcher, "--master-addr=127.0.0.1", f"--node-rank={rank}", *script], RANKWATCH_NODE=name, **settings
            )
            for rank, name in enumerate(names)
        ]
        folder = runs / f"run{number}"
        nodes[0].until_finding(kind="straggler", severity="warning")
        nodes[0].until(lambda folder=folder: "straggler" in dict(alarms(folder)), "the finding to be saved")
        for node in nodes:
            node.stop()
    ranked = [(each["node"], each["runs"], each["suspect"]) for each in listed("nodes", runs)]
    assert ranked == [("gpu-7", 3, True), ("gpu-1", 1, False), ("gpu-2", 2, False)]
    assert rankwatch("nodes", runs).stdout.endswith("--exclude=gpu-7\n")
