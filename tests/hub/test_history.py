"""The hub records a launch's attempts, and names the launch so that it joins the right run."""

import os
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from support.elastic_job import ElasticJob
from support.jobs import LOCAL
from support.metrics import Metrics
from support.serving import serving

from rankwatch.base.node_folder import NodeFolder
from rankwatch.hub.http.routes import public_app
from rankwatch.hub.launch_folder import open_folder
from rankwatch.runs.goodput import summarize
from rankwatch.runs.launches import list_runs
from rankwatch.schema.checkpoints import Checkpoint, CheckpointNotes, Start
from rankwatch.schema.history import LaunchRecord
from rankwatch.schema.hub_files import COMMAND_FILE, Command, HubAddresses, HubPlan, NamedBy
from rankwatch.schema.overview import OVERVIEW_ROUTE, Overview
from rankwatch.schema.settings import Address, Settings


def saved_run(job):
    job.hub.recorder.flush(10)
    [run] = list_runs(job.path.parent).runs
    return summarize(run)


def note(job, start, *checkpoints):
    first, job.nodes["a"].fields = job.ranks[0], {"has_console": True}
    first.info, first.is_described = replace(first.info, checkpoints=CheckpointNotes(start, checkpoints)), False


@pytest.mark.parametrize("hub_dies", [False, True])
def test_an_elastic_restart_is_an_attempt_with_its_steps_redone(tmp_path, monkeypatch, hub_dies):
    job, began_at = ElasticJob(tmp_path), time.time()
    job.launch("a", "b").run(20)
    saved_after = job.total_steps
    checkpoint = Checkpoint(step=saved_after, weights=(2,), age_seconds=job.now - job.ranks[0].born_at)
    note(job, Start(step=0, weights=(1,)), checkpoint)
    job.run(15)
    if hub_dies:
        monkeypatch.setattr("rankwatch.hub.history.time", SimpleNamespace(time=lambda: began_at + job.now))
        job.replace_hub()
    job.run(15)
    redone = job.total_steps - saved_after
    job.crash().run(40).launch("a", "c").run(5)
    note(job, Start(step=0, weights=(2,)))
    job.run(20)
    run = saved_run(job)
    assert [(each.outcome, each.redone_steps) for each in run.attempt_details] == [("failed", redone), ("running", 0)]
    assert run.lost_seconds["redone"] == pytest.approx(redone, abs=1)
    assert run.lost_seconds["stopped"] == pytest.approx(40, abs=1)
    assert run.lost_seconds["startup"] == pytest.approx(2 * 5, abs=1.5)  # Each has 4 s of imports, and a first step.
    assert run.lost_seconds["waiting"] == pytest.approx(run.useful_seconds / 9, rel=0.1)
    assert list_runs(tmp_path).runs[0][0].record.nodes in (("a", "b", "c"), ("b", "a", "c"))
    metrics = Metrics(job.hub.scrape().decode())
    assert metrics.get("run_attempts") == 2
    assert metrics.get("run_goodput_ratio") == pytest.approx(run.goodput_ratio, abs=0.01)


def test_the_live_page_gets_the_attempts_but_not_the_command(tmp_path):
    job = ElasticJob(tmp_path).launch("a").run(8).crash().run(2).launch("a").run(8)
    job.hub.history.launch = LaunchRecord(command="python private.py")
    with serving(public_app(job.hub, "the-token")) as (url, _), LOCAL.open(url + OVERVIEW_ROUTE) as reply:
        body = reply.read()
    attempts = msgspec.json.decode(body, type=Overview).history.attempt_details
    assert [(each.outcome, each.folder) for each in attempts] == [("failed", "elastic"), ("running", "elastic")]
    assert b"private.py" not in body


def test_a_hang_is_time_stopped_whether_it_ends_or_not(tmp_path):
    job = ElasticJob(tmp_path).launch("a").run(20)
    job.stuck = 1
    job.run(100)
    assert saved_run(job).lost_seconds["stopped"] == pytest.approx(100, abs=3)
    job.stuck = None
    job.run(10)
    assert saved_run(job).lost_seconds["stopped"] == pytest.approx(100, abs=3)


def test_a_start_from_the_beginning_despite_a_checkpoint_is_said(tmp_path, caplog):
    caplog.set_level("INFO", "rankwatch")
    job = ElasticJob(tmp_path).launch("a").run(10)
    note(job, Start(step=0, weights=(1,)), Checkpoint(step=5, weights=(2,), age_seconds=9, seconds=0.1))
    job.run(5).crash().run(2).launch("a").run(5)
    note(job, Start(step=0, weights=(1,)))
    job.run(5)
    said = "attempt 2 of this run trains from the beginning, though attempt 1 saved a checkpoint after step 5."
    assert caplog.text.count(said) == 1


def test_small_saves_neither_push_out_checkpoints_nor_set_their_cost(tmp_path):
    job = ElasticJob(tmp_path).launch("a").run(5)
    saves = [
        Checkpoint(step=step, age_seconds=step, seconds=0.5 if step % 100 == 1 else 0.001) for step in range(1, 300)
    ]
    note(job, Start(step=0), *saves)
    job.run(3).hub.recorder.flush(10)
    [record] = list_runs(tmp_path).runs[0][0].attempts
    assert (record.save_seconds, record.save_every_seconds) == (0.5, 99.5)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Opens a launch's folder as a hub does."""
    for name in [name for name in os.environ if name.startswith("SLURM_") or name.endswith(("_SHA", "_COMMIT"))]:
        monkeypatch.delenv(name)

    def opened(script="train", arguments="", named_by=NamedBy.SLURM, before=None, tags=(), **variables):
        with monkeypatch.context() as patch:
            for name, value in ({"SLURM_JOB_ID": 77} | variables).items():
                patch.setenv(name, str(value))
            command = Command(line=f"python {script}", script=script, arguments=arguments, folders=(str(tmp_path),))
            (folder := NodeFolder(tmp_path)).write(COMMAND_FILE, msgspec.json.encode(command))
            settings = Settings(dir=str(tmp_path / "runs"), tags=tags)
            plan = HubPlan(settings=settings, run="77", token="", many_nodes=False, named_by=named_by)
            return open_folder(plan, folder, before)

    return opened


@pytest.mark.parametrize("steps_go_on", [False, True])
def test_the_sruns_of_an_allocation_are_runs_of_their_own_which_a_requeue_continues(start, steps_go_on):
    sweep = [("train", "--lr 1"), ("train", "--lr 2"), ("train", "--lr 2"), ("score", "")]
    first = [start(*command, SLURM_STEP_ID=1 + step, SLURM_RESTART_COUNT=0) for step, command in enumerate(sweep)]
    assert [each.run for each in first] == [Path(each.path).name for each in first] == ["77", "77-2", "77-3", "77-4"]
    again = [  # The first has finished, and the batch script now skips it.
        start(*command, SLURM_STEP_ID=step + 5 * steps_go_on, SLURM_RESTART_COUNT=1)
        for step, command in enumerate([*sweep[1:], ("export", "")], 2)
    ]
    assert [each.run for each in again] == ["77-2", "77-3", "77-4", "77-8"]
    addresses = HubAddresses(http=Address("", 0), agents=Address("", 0), run_folder=again[0].path)
    assert start(before=addresses).run == "77-2"  # A restarted hub.


def test_a_requeue_may_add_an_argument_and_a_name_that_was_set_is_kept(start):
    assert [start().run, start(arguments="--resume", SLURM_RESTART_COUNT=1).run] == ["77", "77"]
    assert start("other", named_by=NamedBy.USER, SLURM_STEP_ID=3).run == "77"


def test_a_launch_keeps_its_user_commit_and_tags_but_no_secret(start, tmp_path):
    assert start(GIT_COMMIT="abc1234").record.commit == "abc1234"
    git = ["git", "-C", tmp_path, "-c", "user.name=a", "-c", "user.email=a@a"]
    for arguments in (["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "a"]):
        subprocess.run([*git, *arguments], check=True)
    tags = (("team", "speech"), ("api_key", "hunter22"), ("note", "by swordfish"))
    record = start(tags=tags, LOGNAME="ada", DB_PASSWORD="swordfish", GIT_COMMIT="abc1234").record
    assert record.commit == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert (record.user, record.tags) == ("ada", {"team": "speech", "api_key": "<secret>", "note": "by <secret>"})
