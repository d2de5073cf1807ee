import json
import shlex
import sys

import pytest
from support.jobs import ROOT, rankwatch, script_path, torchrun


def steps_by_rank(report):
    return [rank["steps"] for rank in report["ranks"]]


def test_plain_python_with_a_spawned_loader_worker(jobs):
    job = jobs.python("alone", "--watch", "--spawn-worker").finish()
    assert steps_by_rank(job.report()) == [20]
    assert len(list(job.runs.iterdir())) == 1
    assert len(job.said("watching alone-")) == len(job.said("finished after 20 steps on 1 rank")) == 1


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_multiprocessing(jobs, method):
    job = jobs.python("spawned", method).finish()
    report = job.report()
    assert (steps_by_rank(report), report["state"]) == ([30, 30], "finished")
    assert len(list(job.runs.iterdir())) == 1


def test_a_trial_step_before_the_process_group(jobs):
    job = jobs.python("spawned", "fork", "--trial").finish()
    reports = [json.loads(rankwatch("report", run, "--json").stdout) for run in job.runs.iterdir()]
    assert sorted((report["world_size"], steps_by_rank(report)) for report in reports) == [
        (1, [1]),
        (1, [1]),
        (2, [31, 31]),
    ]


def test_a_failing_exit_status_is_no_finish(jobs):
    assert jobs.python("alone", "--watch", "--fail").finish(status=3).report()["state"] == "failed"


def test_a_script_unchanged(jobs):
    job = jobs.start([*torchrun(1), "-m", "rankwatch.run", script_path("alone"), "--flag", "a b"]).finish()
    assert steps_by_rank(job.report()) == [20]
    assert job.saved("arguments") == ["--flag", "a b"]


def test_ranks_behind_a_wrapper_script_are_one_job(jobs):
    rank = f"{shlex.quote(sys.executable)} {shlex.quote(str(script_path('steered')))}; true"
    job = jobs.start([*torchrun(2), "--no-python", "/bin/sh", "-c", rank])
    job.until_steps(3)
    assert len(job.pids("rankwatch.agent")) == 1


def test_the_example_is_silent(jobs):
    job = jobs.torchrun(ROOT / "examples" / "ddp.py", "--steps", "50").finish()
    report = job.report()
    assert (steps_by_rank(report), report["findings"]) == ([50, 50], [])
    assert len(job.said("")) == 2  # The first line, and the summary.


def test_two_jobs_never_mix(jobs):
    first = jobs.torchrun("steered", RANKWATCH_RUN="same")
    first.until_steps(3)
    second = jobs.torchrun(
        "alone", "--watch", ranks=1, RANKWATCH_RUN="same", RANKWATCH_DIR=first.runs, RANKWATCH_LISTEN=first.port
    ).finish()
    assert len(second.said(f"can't listen on 127.0.0.1:{first.port} (the port is taken)")) == 1
    assert steps_by_rank(first.report()) == [20]  # The newest run in the folder that they share.
    assert [rank["state"] for rank in first.status()["ranks"]] == ["running", "running"]
    assert sorted(path.name for path in first.runs.iterdir()) == ["same", "same-2"]


def test_a_restart_by_torchrun_stays_one_run(jobs):
    job = jobs.torchrun("steered", options=["--max-restarts=1"], TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1)
    job.until_steps(30)
    before = job.status()
    job.tell("crash")
    pids = {rank["pid"] for rank in before["ranks"]}
    job.until(lambda: pids.isdisjoint(rank["pid"] for rank in job.status()["ranks"]), "new ranks")
    assert job.metrics().get("steps_total", rank=0) >= before["steps"]
    job.tell("end")
    report = job.finish().report()
    assert (report["state"], len(list(job.runs.iterdir()))) == ("finished", 1)
    assert min(steps_by_rank(report)) > before["steps"]
    lost = [(f["kind"], f["ranks"], f["state"]) for f in report["findings"] if f["severity"] == "critical"]
    assert lost == [("rank_lost", [1], "resolved")]


def test_a_hub_started_by_hand(jobs):
    hub = jobs.start(
        [sys.executable, "-m", "rankwatch", "hub"], RANKWATCH_TOKEN="open-sesame", RANKWATCH_LISTEN_AGENTS=0
    )
    port = hub.until(lambda: hub.said("RANKWATCH_HUB="), "the hub")[0].partition("<this host>:")[2].split()[0]
    job = jobs.python("alone", "--watch", RANKWATCH_HUB=f"127.0.0.1:{port}", RANKWATCH_TOKEN="open-sesame").finish()
    assert job.said("finished after 20 steps")
    assert steps_by_rank(hub.finish().report()) == [20]
    assert not job.runs.exists()
