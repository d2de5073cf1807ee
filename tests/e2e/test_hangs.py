"""Hangs from start to end, and the ways in which a job is ended."""

import json
import os
import signal
import subprocess
import sys

import pytest
from support.jobs import line_of, need, rankwatch, script_path, torchrun
from support.versions import GLOO_HAS_A_RECORDER, RECORDER_ON

from rankwatch.agent.collectors.stacks import py_spy


def pipe(job, name):
    os.mkfifo(job.folder / name, 0o666)
    return os.open(job.folder / name, os.O_RDWR)


def hang_and_recover(job, name, ranks, words, number):
    end = pipe(job, name)
    finding = job.until_finding(kind="hang", state="open")
    assert (finding["id"], finding["ranks"], finding["cause"]) == (f"hang-{number}", ranks, "blocked"), job.console
    assert finding["where"]["line"] == line_of("hangs", f"# {name} line")
    assert words in finding["details"][0][1]
    os.write(end, b"x")
    job.until_finding(id=finding["id"], state="resolved")
    os.close(end)


@pytest.mark.core
def test_each_way_of_being_stuck_is_told_apart(jobs):
    ignored = "straggler,slowdown,imbalance"
    job = jobs.torchrun("hangs", ranks=3, RANKWATCH_HANG_AFTER=6, RANKWATCH_IGNORE=ignored, **RECORDER_ON)
    job.until_steps(10)
    first = 1 + len(job.findings(kind="hang"))  # A busy machine can take longer than that to start.
    hang_and_recover(job, "worker", [1], "in a loader worker (pid ", first)
    hang_and_recover(job, "gil", [0], "holding the GIL", first + 1)
    hang_and_recover(job, "thread", [1], "in thread compressor", first + 2)

    job.tell("lone")
    finding = job.until_finding(kind="hang", state="open")
    line = line_of("hangs", "# lone line")
    assert (finding["ranks"], finding["cause"], finding["where"]["line"]) == ([0], "collective_mismatch", line)
    shape = " of Float[3]" if GLOO_HAS_A_RECORDER else ""
    assert f"in all_reduce #1{shape}, at <module>, hangs.py:{line}" in finding["details"][0][1]
    assert finding["details"][1][1].startswith("ranks 1-2 in all_reduce #")

    shown = rankwatch("stacks", "--url", f"127.0.0.1:{job.port}").stdout
    assert [text for text in shown.splitlines() if text.startswith("rank")] == ["rank 0", "ranks 1-2"]
    assert f"> <module>  {script_path('hangs')}:{line}\n" in shown
    (run,) = job.runs.iterdir()
    for number, ranks in ((first, [1]), (first + 3, [0])):  # The first has resolved, and keeps its stacks.
        stacks = json.loads((run / f"hang-{number}.json").read_text())["evidence"]["stacks"]
        assert [group["ranks"] for group in stacks[:2]] == [ranks, sorted({0, 1, 2} - {*ranks})]

    assert all(path.stat().st_mode & 0o077 == 0 for path in job.node_folder().glob("*.[sj]*"))
    token = json.loads((job.node_folder() / "hub-plan.json").read_text())["token"].encode()
    assert not [path for path in job.folder.rglob("*") if path.is_file() and token in path.read_bytes()]


def test_lines_are_found_for_a_plain_user_whom_py_spy_is_denied(jobs, tmp_path):
    # Files may be anywhere, so this user may open any. It may not read another process.
    as_nobody = [need("setpriv", "util-linux"), "--reuid=65534", "--regid=65534", "--clear-groups"]
    as_nobody += ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    if subprocess.run([*as_nobody, "true"], capture_output=True).returncode:
        pytest.skip("needs root, to become another user")
    command = [*as_nobody, *torchrun(2), script_path("hangs"), "--unreadable"]
    job = jobs.start(command, RANKWATCH_HANG_AFTER=6, HOME=tmp_path, USER="nobody")
    job.until_steps(10)
    spy = py_spy()
    pid = str(job.status()["ranks"][0]["pid"])
    assert subprocess.run([*as_nobody, spy, "dump", "--nonblocking", "--pid", pid], capture_output=True).returncode
    first = 1 + len(job.findings(kind="hang"))
    hang_and_recover(job, "python", [1], "blocked in <module>", first)
    hang_and_recover(job, "gil", [0], "holding the GIL", first + 1)


def test_a_stall_never_aborts_and_a_hang_restarts_the_job_as_one_run(jobs):
    settings = {"RANKWATCH_HANG_AFTER": 12, "RANKWATCH_ABORT_AFTER": 0, "RANKWATCH_NODE": "node-a"}
    job = jobs.torchrun("hangs", options=["--max-restarts=1"], TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1, **settings)
    job.until_steps(10)
    pids = {rank["pid"] for rank in job.status()["ranks"]}
    job.tell("upload")
    assert job.until_finding(kind="stall")["ranks"] == [0]
    job.until(lambda: job.findings(kind="stall")[0]["evidence"]["seconds"] > 14, "the stall to last")
    job.tell("uploaded")
    job.until_finding(kind="stall", state="resolved")
    assert pids == {rank["pid"] for rank in job.status()["ranks"]}

    steps = job.status()["steps"]
    assert max(pids) in job.pids()
    os.kill(max(pids), signal.SIGSTOP)
    job.until(lambda: job.said("so all ranks are killed. If it recurs there, exclude node-a."), "the abort")
    job.tell("end")
    report = job.finish().report()
    (run,) = job.runs.iterdir()
    critical = [(f["id"], f["cause"], f["state"]) for f in report["findings"] if f["severity"] == "critical"]
    assert (report["state"], critical) == ("finished", [("hang-1", "stopped", "resolved")])
    assert report["steps"] > steps
    assert json.loads((run / "hang-1.json").read_text())["evidence"]["stacks"]


def test_a_rank_that_is_stuck_before_init_after_a_restart_is_named(jobs):
    script, settings = "stuck_after_a_restart", {"RANKWATCH_HANG_AFTER": 12, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
    job = jobs.torchrun(script, options=["--max-restarts=1"], **settings)
    os.mkfifo(job.folder / "mount")
    finding = job.until_finding(kind="hang", state="open")
    assert (finding["ranks"], finding["where"]["line"]) == ([1], line_of(script, "# stuck line"))
    (job.folder / "mount").write_bytes(b"")
    report = job.finish().report()
    print(job.console)
    critical = [(f["id"], f["ranks"], f["state"]) for f in report["findings"] if f["severity"] == "critical"]
    assert critical == [("rank_lost-1", [1], "resolved"), ("hang-1", [1], "resolved")]
    assert (report["state"], [rank["steps"] for rank in report["ranks"]]) == ("finished", [40, 40])


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM], ids=lambda how: how.name)
def test_an_interruption_is_no_failure(jobs, how):
    job = jobs.start([sys.executable, "-m", "rankwatch", "exec", "--", *torchrun(2), script_path("steered")])
    job.until_steps(3)
    job.process.send_signal(how)
    assert job.finish(status=1).report()["findings"] == []
    assert job.said(f"was stopped by {how.name}")


def test_exec_keeps_a_container_up_for_the_verdict_and_the_last_scrape(jobs):
    container = [need("unshare", "util-linux"), "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*container, "true"], capture_output=True).returncode:
        pytest.skip("needs root, to make a pid namespace")
    command = [sys.executable, "-m", "rankwatch", "exec", "--", *torchrun(2), script_path("steered")]
    job = jobs.start([*container, *command], RANKWATCH_LINGER=4)
    job.until(lambda: job.metrics().get("steps_total", rank=1), "a scrape")
    job.tell("crash")
    job.until(lambda: job.said(" failed after "), "the summary")
    assert job.metrics().get("finding_open", kind="rank_lost", rank=1) == 1
    assert "RANK_LOST: rank 1 raised RuntimeError" in job.finish(status=1).console.rpartition("Root Cause")[2]


@pytest.mark.parametrize(
    ("command", "status", "said"),
    [([], 2, "give a command"), (["no-such-program"], 2, "can't run"), (["sh", "-c", "kill -9 $$"], 137, "")],
)
def test_exec_with_no_job(command, status, said):
    done = rankwatch("exec", "--", *command)
    assert (done.returncode, said in done.stderr) == (status, True)
