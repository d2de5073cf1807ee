"""Requeues and `scancel` under a real Slurm. It needs Debian's slurm-wlm and munge, and root."""

import pytest
from support.jobs import ROOT, script_path, wait_for
from support.slurm import Slurm

from rankwatch.runs.goodput import summarize
from rankwatch.runs.launches import list_runs


@pytest.fixture
def slurm(jobs, tmp_path):
    return Slurm(jobs, tmp_path / "slurm")


def attempts(slurm):
    """Each run's attempts, by its name."""
    runs = map(summarize, list_runs(slurm.daemons.runs).runs) if slurm.daemons.runs.exists() else ()
    return {run.run: run.attempt_details for run in runs}


def until_steps(slurm, job, run, attempt, steps):
    def reached():
        return any(each.number == attempt and each.steps >= steps for each in attempts(slurm).get(run, ()))

    wait_for(reached, f"step {steps} of attempt {attempt}", lambda: slurm.output(job) + slurm.daemons.console)


def test_the_example_script_is_requeued_and_then_cancelled(jobs, slurm, tmp_path):
    script = tmp_path / "train.sbatch"  # This Slurm has no GPUs.
    script.write_text((ROOT / "deploy/slurm/train.sbatch").read_text().replace("#SBATCH --gpus-per-node=8\n", ""))
    arguments = script, script_path("resumable"), tmp_path / "state.pt", "--save-after=40"
    job = slurm.run("sbatch", "--parsable", "--nodes=1", *arguments, RANKS_PER_NODE=2, HOME=tmp_path)
    run = f"train-{job}"
    until_steps(slurm, job, run, attempt=1, steps=60)
    slurm.run("scontrol", "requeue", job)
    until_steps(slurm, job, run, attempt=2, steps=10)
    slurm.run("scancel", job)
    slurm.until_done(job)

    [(first, second)] = attempts(slurm).values()
    assert [(each.outcome, each.end_was_seen) for each in (first, second)] == [("cancelled", True)] * 2
    assert (second.resumed_step, first.redone_steps) == (40, first.steps - 40)
    assert slurm.output(job).count(f"[rankwatch] {run} was stopped by SIGTERM") == 2  # The first one wasn't erased.


def test_two_sruns_are_two_runs_and_a_requeue_continues_the_second(jobs, slurm, tmp_path):
    train = f"srun rankwatch exec -- python {script_path('resumable')}"
    (script := tmp_path / "two.sbatch").write_text(
        "#!/bin/bash\n"
        f'[ "${{SLURM_RESTART_COUNT:-0}}" != 0 ] || {train} none.pt --steps=5\n'
        f"{train} state.pt --save-after=40\n"
    )
    job = slurm.run("sbatch", "--parsable", script)
    until_steps(slurm, job, f"{job}-2", attempt=1, steps=60)
    slurm.run("scontrol", "requeue", job)
    until_steps(slurm, job, f"{job}-2", attempt=2, steps=10)
    slurm.run("scancel", job)
    slurm.until_done(job)
    outcomes = {run: [each.outcome for each in own] for run, own in attempts(slurm).items()}
    assert outcomes == {job: ["finished"], f"{job}-2": ["cancelled", "cancelled"]}
