"""Real jobs that are watched with no edit, or on only some of their ranks."""

import sys

import pytest
from support.jobs import auto_path, free_port, script_path


@pytest.fixture
def env():
    return {"PYTHONPATH": auto_path(), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}


def outline(job):
    report = job.finish().report()
    assert len(list(job.runs.iterdir())) == 1
    steps = {rank["rank"]: rank["steps"] for rank in report["ranks"]}
    return report["state"], steps, [finding["summary"] for finding in report["findings"]]


WHOLE = ("finished", {0: 30, 1: 30}, [])


@pytest.mark.core
def test_a_later_init_still_gets_its_keywords(jobs, env):
    job = jobs.python("unedited", "--init", '{"run": "mine"}', "--init-on", "0", RANKWATCH_AUTO=1, **env)
    assert outline(job) == WHOLE
    assert job.report()["run"] == "mine"


def test_under_torchrun(jobs, env):
    assert outline(jobs.torchrun("unedited", RANKWATCH_AUTO=1, **env)) == WHOLE


def test_under_spawn(jobs, env):
    assert outline(jobs.python("unedited", "--start=spawn", RANKWATCH_AUTO=1, **env)) == WHOLE


def test_a_later_init_can_disable_it(jobs, env):
    job = jobs.python("unedited", "--init", '{"disable": true}', RANKWATCH_AUTO=1, **env).finish()
    assert not job.runs.exists() and not job.said("")


def test_run_watches_the_ranks_that_a_script_starts(jobs, env):
    command = [sys.executable, "-m", "rankwatch.run", "--local_rank=0", script_path("unedited"), "--start=rerun"]
    assert outline(jobs.start(command, **env)) == WHOLE


@pytest.mark.parametrize(("launch", "watched"), [("torchrun", 1), ("python", 0), ("python", 1)])
def test_ranks_that_are_not_watched_are_named(jobs, env, launch, watched):
    steps = 1500 if (launch, watched) == ("python", 1) else 30  # That agent first looks for a hub in the job's store.
    job = getattr(jobs, launch)("unedited", "--init", "{}", "--init-on", watched, "--steps", steps, **env)
    assert outline(job) == ("finished", {watched: steps}, [f"rank {1 - watched} of 2 is not watched"])
    assert job.said("finished after")


COACH = """import time, torch
def fit(model, rank):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(100):
        time.sleep(600 if (rank, step) == (1, 20) else 0.02)
        model(torch.randn(4, 8)).sum().backward()
        optimizer.step()
"""
CALLS_COACH = """import coach, torch
torch.distributed.init_process_group("gloo")
coach.fit(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1)), torch.distributed.get_rank())
"""


def test_a_hang_inside_an_installed_trainer_gets_its_line(jobs, tmp_path):
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "coach.py").write_text(COACH)
    (script := tmp_path / "train.py").write_text(CALLS_COACH)
    job = jobs.torchrun(script, RANKWATCH_AUTO=1, RANKWATCH_HANG_AFTER=8, PYTHONPATH=f"{auto_path()}:{installed}")
    hang = job.until_finding(kind="hang", step=20)
    assert (hang["ranks"], hang["where"]["file"], hang["where"]["line"]) == ([1], str(installed / "coach.py"), 5)
