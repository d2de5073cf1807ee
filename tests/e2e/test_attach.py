"""`rankwatch attach` on real jobs that don't import rankwatch, and NCCL's RAS on a stand-in server."""

import json
import os
import signal
import subprocess
import sys

import pytest
from support.jobs import line_of, need, python_path, rankwatch, script_path, torchrun
from support.ras import as_json, stand_in


def pids_of(job):
    job.until(lambda: all((job.folder / f"pid-{rank}.json").exists() for rank in (0, 1)), "the first steps")
    return [job.saved(f"pid-{rank}") for rank in (0, 1)]


def attach(pid):
    done = rankwatch("attach", "--pid", pid, "--seconds", 6, "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)["findings"]


def begin(job, name):
    os.mkfifo(job.folder / name)
    end = os.open(job.folder / name, os.O_RDWR)
    job.until((job.folder / f"{name}-begun").exists, name)
    return end


def brief(finding):
    return finding["kind"], finding["ranks"], finding["cause"], (finding["where"] or {}).get("line")


def test_each_state_of_a_job_is_told_apart_and_the_job_goes_on(jobs):
    with stand_in(lambda: as_json({0: 7, 1: 8}, pids=pids)) as server:
        job = jobs.torchrun("unwatched", NCCL_RAS_ADDR=server.address)
        pids = pids_of(job)
        assert attach(job.process.pid) == []

        for name, rank, words in (("gil", 0, "holding the GIL"), ("worker", 1, "in a loader worker (pid ")):
            end = begin(job, name)
            (finding,) = attach(pids[1 - rank])
            assert brief(finding) == ("hang", [rank], "blocked", line_of("unwatched", f"# {name} line"))
            assert words in finding["details"][0][1]
            assert dict(finding["details"])["ras"] == "rank 0 has not launched AllReduce #8"
            os.write(end, b"x")
            os.close(end)

        os.close(begin(job, "save"))
        assert [brief(finding)[:2] for finding in attach(pids[0])] == [("stall", [0])]
        job.tell("saved")

        os.kill(pids[1], signal.SIGSTOP)
        assert [brief(finding)[:3] for finding in attach(pids[0])] == [("hang", [1], "stopped")]
        os.kill(pids[1], signal.SIGCONT)

        os.close(begin(job, "lone"))
        (finding,) = attach(job.process.pid)
        assert brief(finding) == ("hang", [1], "collective_mismatch", line_of("unwatched", "# lone line"))
        assert job.process.poll() is None


def test_the_ranks_of_mp_spawn_are_found_and_numbered(jobs):
    job = jobs.python("unwatched", "--spawn")
    pids = pids_of(job)
    os.close(begin(job, "gil"))
    (finding,) = attach(job.process.pid)
    assert brief(finding) == ("hang", [0], "blocked", line_of("unwatched", "# gil line"))
    assert f"pid {pids[0]}" in finding["details"][0][1]


def test_a_user_who_may_not_read_stacks_is_told_what_to_run(jobs, tmp_path):
    # Files may be anywhere, so this user may open any. It may not read another process.
    as_nobody = [need("setpriv", "util-linux"), "--reuid=65534", "--regid=65534", "--clear-groups"]
    as_nobody += ["--inh-caps=+dac_override", "--ambient-caps=+dac_override"]
    if subprocess.run([*as_nobody, "true"], capture_output=True).returncode:
        pytest.skip("needs root, to become another user")
    job = jobs.start([*as_nobody, *torchrun(2), script_path("unwatched"), "--unreadable"], HOME=tmp_path, USER="nobody")
    pids = pids_of(job)
    command = [*as_nobody, sys.executable, "-m", "rankwatch", "attach", "--pid", str(job.process.pid)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": python_path()})
    print(done.stdout, done.stderr)
    assert done.returncode == 2
    assert any(f"sudo {sys.executable} -m rankwatch attach --pid {pid}" in done.stdout for pid in pids)


def test_the_agent_asks_ras_only_when_the_job_seems_hung(jobs):
    def answer():
        return as_json({0: 8, 1: 7}, pids=[rank["pid"] for rank in job.status()["ranks"]])

    with stand_in(answer) as server:
        job = jobs.torchrun("hangs", NCCL_RAS_ADDR=server.address, RANKWATCH_HANG_AFTER=8)
        job.until_steps(50)
        assert server.commands == [] or job.findings(kind="hang")  # A busy machine can take that long to start.
        os.mkfifo(job.folder / "python")
        job.until(lambda: "ras      rank 1 has not launched AllReduce #8" in job.console, "what RAS says")
        assert job.findings(kind="hang", state="open")[0]["ranks"] == [1]
