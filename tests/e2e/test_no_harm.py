"""Whatever befalls the monitor, training goes on, and one line says what happened."""

import shlex
import subprocess
import sys

import pytest
from support.jobs import need, rankwatch, script_path, torchrun


@pytest.mark.core
def test_weights_are_bit_identical_with_the_monitor_off_on_and_killed(jobs):
    def weights(job):
        job.tell("go")
        job.finish()
        return [job.saved(f"rank-{rank}") for rank in (0, 1)]

    off = jobs.torchrun("deterministic", RANKWATCH_DISABLE="true")
    expected = weights(off)
    assert not off.said("") and not off.runs.exists()
    on = jobs.torchrun("deterministic")
    assert weights(on) == expected
    assert on.report()["steps"] == 100
    killed = jobs.torchrun("deterministic")
    killed.until_steps(50)
    assert killed.kill("rankwatch.agent") and killed.kill("rankwatch.hub")
    killed.until(lambda: killed.said("the agent had died"), "a new agent")
    assert weights(killed) == expected
    assert killed.report()["steps"] == 100


@pytest.mark.parametrize("victim", ["agent", "hub"])
def test_a_killed_process_is_restarted(jobs, victim):
    job = jobs.torchrun("steered")
    job.tell("drift")
    job.until_finding(kind="lr_mismatch")
    job.until(lambda: job.report()["findings"], "the finding to be saved")
    before = job.status()["steps"]
    assert len(job.kill(f"rankwatch.{victim}")) == 1
    job.until_steps(before + 60)
    assert [(finding["id"], finding["state"]) for finding in job.findings()] == [("lr_mismatch-1", "open")]
    job.tell("end")
    job.finish()
    assert len(job.said("had died")) == len(job.said(f"the {victim} had died, and was restarted")) == 1
    assert len(job.said("watching")) == len(list(job.runs.iterdir())) == 1


def test_the_run_folder_opens_after_everything_is_killed(jobs):
    job = jobs.torchrun("steered")
    job.until(lambda: rankwatch("report", job.runs).stdout.count("samples/s") >= 2, "a saved step")
    job.stop()
    assert all(rank["steps"] for rank in job.report()["ranks"])
    assert "was last seen running" in rankwatch("report", job.runs).stdout


def test_nothing_is_left_when_the_job_and_its_agent_are_killed(jobs):
    job = jobs.python("alone", "--watch", "--hold")
    job.until_steps(20)
    folder = job.node_folder()
    job.process.kill()
    job.kill("rankwatch.agent")
    job.finish(status=None)
    assert not folder.exists()


def test_a_pipe_closes_with_the_job_while_metrics_linger(jobs):
    command = shlex.join([*torchrun(1), str(script_path("alone")), "--watch", "--hold"])
    job = jobs.start(["/bin/sh", "-c", f"{command} 2>&1 | tee log"], RANKWATCH_LINGER=600)
    job.until(lambda: job.metrics().get("steps_total"), "a scrape")
    folder = job.node_folder()
    assert folder.stat().st_mode & 0o077 == 0
    job.tell("end")
    job.until(lambda: job.process.poll() is not None, "tee to return")
    assert "finished after 20 steps" in (job.folder / "log").read_text()
    assert job.metrics().get("steps_total") == 20
    assert not folder.exists()
    assert job.pids() == job.pids("rankwatch.hub")


@pytest.mark.parametrize(("linger", "scrape"), [(1, True), (600, False)])
def test_lingering_ends(jobs, linger, scrape):
    job = jobs.python("alone", "--watch", "--hold", RANKWATCH_LINGER=linger)
    job.until_steps(20)
    assert not scrape or job.metrics().samples
    job.tell("end")
    assert not job.finish().get("/healthz")


def test_an_unwritable_folder(jobs, tmp_path):
    (tmp_path / "file").touch()
    job = jobs.python("alone", "--watch", "--hold", RANKWATCH_DIR=tmp_path / "file" / "runs")
    job.until_steps(20)
    job.tell("end")
    job.finish()
    assert len(job.said("can't")) == len(job.said("can't keep a run folder")) == 1


def with_full(*folders, then):
    """A command that runs with tiny file systems of its own on these folders, filled to the last page."""
    unshare = need("unshare", "util-linux")
    if subprocess.run([unshare, "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs root, to make a mount namespace")
    mounts = [f"mkdir -p {folder} && mount -t tmpfs -o size=4k none {folder}" for folder in folders]
    return [unshare, "--mount", "/bin/sh", "-c", " && ".join([*mounts, f"exec {shlex.join(map(str, then))}"])]


def test_a_full_disk(jobs):
    job = jobs.start(with_full("runs", then=[sys.executable, script_path("alone"), "--watch"])).finish()
    assert len(job.said("can't")) == len(job.said("No space left on device")) == 1
    assert job.said("finished after 20 steps")


def test_full_shared_memory(jobs):
    job = jobs.start(with_full("/dev/shm", then=[*torchrun(2), script_path("steered")]))
    job.until_steps(3)
    job.tell("end")
    job.finish()
    assert len(job.said("/dev/shm is full")) == 1


def test_no_room_anywhere(jobs, tmp_path):
    command = with_full("/dev/shm", tmp_path / "tmp", then=[sys.executable, script_path("alone"), "--watch"])
    job = jobs.start(command, TMPDIR=tmp_path / "tmp").finish()
    assert len(job.said("")) == len(job.said("Training goes on unwatched")) == 1
    assert job.saved("arguments")


def test_a_bad_setting_is_the_one_error(jobs):
    job = jobs.python("alone", "--watch", RANKWATCH_LINGER="soon").finish(status=1)
    assert "SettingError: RANKWATCH_LINGER must be a number of seconds, 0 or more, not 'soon'" in job.console


def test_only_the_ranks_import_torch():
    modules = "rankwatch, rankwatch.agent.agent, rankwatch.hub.serve, rankwatch.cli.main, rankwatch.views.report"
    code = f"import sys, {modules}\nwith rankwatch.section('a'): rankwatch.step(); rankwatch.count(1)\n"
    assert subprocess.check_output([sys.executable, "-c", code + "print('torch' in sys.modules)"]) == b"False\n"


def test_a_job_past_the_limit_trains_unwatched(jobs):
    job = jobs.python("alone", "--watch", TORCHELASTIC_RUN_ID="none", RANK=0, WORLD_SIZE=100_000).finish()
    assert job.said("") == ["[rankwatch] 100,000 ranks are over the limit of 65,536. Training goes on unwatched."]
    assert not job.runs.exists()
