"""However a job is stopped, it gets its verdict and a true ending."""

import os
import signal
import sys
from contextlib import suppress

import pytest
from support.jobs import script_path, torchrun

from rankwatch.schema.ending import STOP_SIGNALS, WARNINGS

EXEC = [sys.executable, "-m", "rankwatch", "exec", "--"]


def ending(job):
    report = job.report()
    return report["state"], report["ending"]["outcome"], report["ending"]["signal"], report["findings"]


@pytest.mark.parametrize(
    ("how", "prefix"),
    [
        pytest.param(signal.SIGTERM, EXEC, marks=pytest.mark.core, id="SIGTERM under exec"),
        *(pytest.param(how, [], id=how.name) for how in STOP_SIGNALS),
    ],
)
def test_a_signal_to_every_process(jobs, tmp_path, how, prefix):
    settings = {"RANKWATCH_LINGER": 600, "RANKWATCH_DISCOVERY_DIR": tmp_path / "targets"}
    job = jobs.start([*prefix, *torchrun(2), script_path("steered"), "--worker"], **settings)
    job.until_steps(3)
    job.kill(how=how)
    job.until(lambda: job.said(f"was stopped by {how.name} after") or not job.pids(), "the summary")
    assert len(job.said(f"was stopped by {how.name} after")) == 1, job.console
    assert job.metrics().get("job_state", state="failed") == 1
    assert ending(job.finish(status=None)) == ("failed", "cancelled", how.name, [])
    assert not list((tmp_path / "targets").iterdir())


def test_a_signal_to_exec_alone_shortens_the_linger(jobs):
    job = jobs.start([*EXEC, *torchrun(1), script_path("steered")], RANKWATCH_LINGER=600)
    job.until(lambda: job.metrics().get("steps_total"), "a scrape")
    job.process.terminate()
    assert ending(job.finish(status=1)) == ("failed", "cancelled", "SIGTERM", [])


@pytest.mark.core
def test_warnings_that_the_job_handles_change_nothing_and_its_handler_may_end_it(jobs):
    job = jobs.python("handles_signals")
    job.until(lambda: (job.folder / "ready").exists(), "the handlers")

    def trains_under_warnings():
        for how in WARNINGS:
            job.kill(how=how)
        return job.status()["steps"] > 20

    job.until(trains_under_warnings, "steps")
    job.kill(how=signal.SIGHUP)
    assert ending(job.finish()) == ("finished", "cancelled", "SIGHUP", [])
    assert len(job.said("")) == 2 and job.said("was stopped by SIGHUP"), job.console


def test_a_script_that_stops_on_a_flag_is_cancelled_also_with_a_debug_log_and_no_run_folder(jobs, tmp_path):
    (tmp_path / "file").touch()
    job = jobs.python("stops_on_a_flag", RANKWATCH_DIR=tmp_path / "file" / "runs", RANKWATCH_LOG_LEVEL="debug")
    job.until_steps(3)
    job.kill(how=signal.SIGTERM)
    job.finish()
    assert job.said("can't keep a run folder") and job.said("was stopped by SIGTERM after"), job.console
    assert len(job.said("")) == 3 and "DEBUG" not in job.console, job.console


def test_nobody_is_blamed_for_one_kill_of_the_launcher_and_its_ranks(jobs):
    job = jobs.torchrun("steered")
    job.until_steps(3)
    for pid in (*(rank["pid"] for rank in job.status()["ranks"]), job.process.pid):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    assert ending(job.finish(status=None)) == ("failed", "cancelled", "SIGKILL", [])
    assert job.said("was killed by SIGKILL after")


def test_a_hung_job_that_is_cancelled(jobs):
    job = jobs.torchrun("steered", RANKWATCH_HANG_AFTER=3)
    job.until_steps(3)
    job.tell("hang")
    job.until(lambda: any(f["step"] for f in job.findings(kind="hang", state="open")), "a hang after the start")
    job.kill(how=signal.SIGTERM)
    *how, findings = ending(job.finish(status=None))
    assert how == ["failed", "hung", "SIGTERM"]
    assert [(f["kind"], f["ranks"]) for f in findings if f["state"] == "open"] == [("hang", [1])]
