"""Phases, samples and tokens on real loaders and trainers, against what the script or the framework counted itself."""

import csv
import subprocess
import sys
from collections import Counter

import pytest
from support.stacks import alarms, only_report, script, start


def totals(job):
    """Each column of the step table, added up over all steps and ranks."""
    table = job.runs / "steps.csv"
    subprocess.run([sys.executable, "-m", "rankwatch", "report", job.runs, "--csv", table], check=True)
    sums = Counter()
    with table.open() as file:
        for row in csv.DictReader(file):
            for phase in ("data", "generate", "forward", "eval", "other"):
                sums[phase] += float(row[phase] or 0) * int(row["steps"])
    return sums


@pytest.mark.parametrize("kind", ["grain", "stateful"])
def test_the_wait_for_batches_is_data(jobs, kind):
    job = start(jobs, "python", script("loader_job"), kind)
    [rank] = only_report(job)["ranks"]
    assert (rank["steps"], rank["tokens"]) == (30, 720)
    seconds = totals(job)
    assert seconds["data"] == pytest.approx(job.saved("waited"), rel=0.1)
    assert seconds["other"] >= 29 * 0.003


@pytest.mark.parametrize("ranks", [1, 2])
def test_grpo_counts_as_its_log_does(jobs, ranks):
    torchrun = ["torchrun", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    job = start(jobs, *torchrun if ranks > 1 else ["python"], script("grpo_job"))
    report = only_report(job)
    assert [(rank["steps"], rank["samples"]) for rank in report["ranks"]] == [(12, 96)] * ranks
    assert sum(rank["tokens"] for rank in report["ranks"]) == job.saved("logged")["tokens"]
    seconds = totals(job)
    assert seconds["generate"] > max(seconds["forward"], seconds["eval"]) and seconds["eval"] > seconds["data"]
    assert alarms(report) == []


def test_trainer_counts_as_its_log_does_and_its_samples_are_eval(jobs):
    job = start(jobs, "python", script("trainer_job"))
    [rank], logged = only_report(job)["ranks"], job.saved("logged")
    assert (rank["steps"], rank["samples"], rank["tokens"]) == (logged["steps"], 108, logged["tokens"])
    seconds = totals(job)
    assert seconds["generate"] == 0 < seconds["eval"]
