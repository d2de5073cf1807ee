"""How a hang and the job's end show in a real browser, live and in the saved report."""

import re
import signal
import time

import pytest
from support.agents import GPUS
from support.jobs import TESTS
from support.scenarios import CULPRIT
from support.watched import WatchedJob

from rankwatch.cli.main import main
from rankwatch.runs.run_folder import open_run
from rankwatch.schema.ending import Ending


@pytest.fixture
def open_report(tab, tmp_path):
    def open_it(run):
        assert main(["report", str(run), "--html", str(tmp_path / "run.html")]) == 0
        tab.page.goto((tmp_path / "run.html").as_uri())
        return tab.page.inner_text("main").splitlines()[0]

    return open_it


def clock(unix_time):
    return time.strftime("%H:%M:%S", time.localtime(unix_time))


def test_a_hung_job_that_is_killed_live_and_saved(tab, tmp_path, open_report):
    job = WatchedJob(tmp_path).run(115)
    job.answer(job.ask())
    with job.hang(55).served() as url:
        tab.page.goto(url)
        tab.shows("#figures", re.compile(r"\b0\s+samples/s, now"))
        tab.shows("#figures", re.compile(r"pauses\s[23]\d%"))
        killed_at = job.status().updated_at
        job.kill()
        tab.shows("#end", how := "The job hung and was then killed by SIGKILL on ")
    lead = open_report(job.path)
    assert lead.startswith(how) and clock(killed_at) in lead
    tab.shows("#verdict", f"HANG on rank {CULPRIT}")
    tab.shows("#figures", re.compile(r"\b42\.\d\s+samples/s, with the pause"))  # 64 a second, for two thirds of it.
    tab.shows("#ranks", "last in")
    assert tab.column("#ranks", 3) == ["backward"] + ["wait"] * (GPUS - 1)
    tab.shows("#profile", "model.norm")
    tab.shows("#profile code", str(next(job.path.glob("trace-*"))))
    assert tab.page.locator("#take-profile, #get-trace, #take-stacks").locator("visible=true").count() == 0


def test_a_healthy_job_that_is_stopped_is_not_shown_as_a_fault(tab, tmp_path, open_report):
    job = WatchedJob(tmp_path).run(15)
    job.end(lambda _rank: Ending(signal=signal.SIGTERM.value))
    assert open_report(job.path).startswith("The job was stopped by SIGTERM on ")
    tab.shows("#end", "No fault was open.")
    assert tab.column("#ranks", 3) == ["backward"] * GPUS


def test_a_job_that_was_killed_with_its_monitor_was_last_seen_running(tab, tmp_path, open_report):
    job = WatchedJob(tmp_path).run(15)
    job.training.slow = CULPRIT
    lead = open_report(job.run(25).path)
    assert lead.startswith("The job was last seen running on ") and clock(open_run(job.path).status.updated_at) in lead
    tab.shows("#verdict", f"STRAGGLER on rank {CULPRIT}")
    assert "now in" not in tab.page.inner_text("main")


@pytest.mark.parametrize("run", sorted((TESTS / "released_runs").iterdir()), ids=lambda path: path.name)
def test_a_released_folder_leads_with_its_end(tab, open_report, run):
    status = open_run(run).status
    how = {"finished": "finished", "failed": "was cut short", "running": "was last seen running"}[status.state]
    lead = open_report(run)
    assert lead.startswith(f"The job {how} on ") and clock(status.updated_at) in lead
    assert tab.errors == []
