"""The advice as a whole: when there is none, how gains combine, and what a run folder keeps."""

import re
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from support.advised import STEPS, Steps, every, sampled
from support.jobs import ROOT
from support.reports import node, rank, record
from support.wasteful import SCRIPTS

from rankwatch.advice.advisor import Advisor
from rankwatch.advice.evidence import Evidence
from rankwatch.advice.kinds import gc
from rankwatch.base.errors import InputError
from rankwatch.hub.resume import Resume
from rankwatch.runs import run_folder
from rankwatch.runs.step_log import Entry, StepLog
from rankwatch.schema.advice import Verdict
from rankwatch.schema.script_facts import Activity, LoaderFacts, ScriptFacts, is_observed, observed_ranks
from rankwatch.schema.settings import Settings
from rankwatch.schema.status import JobPhase, Status
from rankwatch.state.critical_path import CriticalPath, Part
from rankwatch.state.job import Job
from rankwatch.state.window import Row, batches


def report_of(rows, world_size=4):
    path = CriticalPath()
    for batch in batches(rows):
        path.add_batch(batch)
    return Advisor().advise(Evidence(path=path, world_size=world_size))


@pytest.mark.parametrize("ranks", [1, 2, 64, 1024])
def test_a_tuned_job_has_nothing_to_gain(ranks):
    report = Steps(seed=ranks, ranks=ranks, data=0.002, checkpoint=every(100, 0.2, ranks)).report()
    assert (report.verdict, report.advice, report.combined_speedup_ratio) == (Verdict.NOTHING_TO_GAIN, (), 1.0)


@pytest.mark.parametrize("phase", ["data", "other", "forward", "checkpoint", "eval"])
def test_one_stall_predicts_nothing(phase):
    assert Steps(**{phase: 0.002 + every(150, 30.0, only=1)}).report().advice == ()


def test_a_short_run_says_so_and_warm_up_and_profiles_are_left_out():
    rows = Steps(data=0.5).rows()
    assert report_of(rows[:10]).verdict is Verdict.TOO_SHORT
    assert report_of(rows[:11]).verdict is Verdict.ADVICE
    assert report_of([replace(row, profiled=True) for row in rows]).steps == 0


@pytest.mark.parametrize("seed", range(5))
def test_the_combined_gain_is_that_of_the_job_with_every_change(seed):
    random = np.random.default_rng(seed)
    data, saving = random.uniform(0.03, 0.1), every(20, random.uniform(0.5, 1.5), only=0)
    job = Steps(seed, data=data, checkpoint=saving, other=every(4, 0.2, only=int(random.integers(4))))
    report = job.report()
    assert {advice.kind for advice in report.advice} == {"input", "checkpoint", "python"}
    assert sorted(report.advice, key=lambda advice: -advice.speedup_ratio) == list(report.advice)
    assert report.combined_speedup_ratio == pytest.approx(
        job.seconds / Steps(seed, other=0, data=0.003).seconds, rel=0.02
    )
    assert report.combined_speedup_ratio > 1.05 * np.prod([advice.speedup_ratio for advice in report.advice])


def test_work_that_hides_behind_a_busier_rank_gains_nothing():
    report = Steps(data=every(1, 0.08, only=0), other=every(1, 0.05, only=1)).report()
    assert [(advice.kind, advice.ranks) for advice in report.advice] == [("input", (0,))]
    assert report.advice[0].speedup_ratio == pytest.approx(181 / 151, rel=0.02)


@pytest.mark.parametrize("unknown", [{"sees_waiting": False}, {"sees_all_ranks": False}, {"has_stages": True}])
def test_waiting_that_cannot_be_compared_is_said_to_be_unjudged(unknown):
    report = Steps(transfer=0.1).report(**unknown)
    assert report.advice == ()
    assert "communication and uneven_work are not judged" in report.missing[0]


def test_the_least_wait_in_merged_steps_is_not_taken_for_transfer():
    report = report_of([replace(row, step=4 * row.step, steps=4) for row in Steps(transfer=0.1).rows()])
    assert (report.advice, report.steps) == ((), 4 * (STEPS - 1))
    assert "recorded in groups" in report.missing[0]


def interval_in_groups(job, sizes):
    """The interval of the script's code, when the steps are sent in groups of these sizes."""
    path, ends = CriticalPath(), np.cumsum(sizes).tolist()
    groups = zip(ends, sizes, strict=True)
    for batch in batches([Row(end, size, job.values[end - size : end].mean(axis=0)) for end, size in groups]):
        path.add_batch(batch)
    return Evidence(path=path).interval_steps(Part.SCRIPT)


def test_an_interval_is_given_only_if_rows_of_several_steps_show_it():
    assert interval_in_groups(Steps(other=every(20, 1.0)), [4] * 50) == 20
    assert interval_in_groups(Steps(other=every(4, 0.2)), [1] * 80 + [8] * 15) is None
    in_every_step = Steps(other=np.random.default_rng(0).normal(0.005, 0.001, (STEPS, 1)))
    assert interval_in_groups(in_every_step, [4] * 50) is None


def test_ranks_and_steps_that_were_not_timed_change_no_gain():
    job = Steps(data=0.1)
    whole = job.only().speedup_ratio
    job.values[::3, 1] = job.values[::7] = np.nan
    assert job.only().speedup_ratio == pytest.approx(whole, rel=0.01)


@pytest.mark.breaks_a_part
def test_a_kind_that_raises_is_turned_off_and_named(monkeypatch):
    monkeypatch.setattr(gc, "advise", lambda _evidence: 1 / 0)
    said = []
    advisor, evidence = Advisor(said.append), Steps(data=0.1).evidence()
    for report in (advisor.advise(evidence), advisor.advise(evidence)):
        assert [advice.kind for advice in report.advice] == ["input"]
        assert report.missing == ("The gc advice failed (ZeroDivisionError: division by zero) and is off.",)
    assert len(said) == 1


@pytest.fixture
def folder(tmp_path):
    path = run_folder.create(tmp_path, run_folder.Manifest(format=run_folder.FORMAT, run="job"))
    status = Status(run="job", state=JobPhase.FINISHED, started_at=0, updated_at=0)
    run_folder.replace_file(path / run_folder.STATUS, msgspec.json.encode(status))
    return path


def test_a_live_job_a_restarted_hub_and_the_run_folder_agree(folder):
    job, script = Job(Settings()), ScriptFacts(loader=LoaderFacts(num_workers=1))
    records = [record(step, data=0.1, forward=0.1) for step in range(1, 40)]
    samples = sampled((5, "decode()", Activity.WORKER, 0.9))
    job.apply(node(*(rank(number, 2, records, info={"script": script}) for number in range(2)), samples=samples), 0)
    job.advance(0)
    live = Advisor().for_job(job)
    assert [(advice.source, advice.speedup_ratio) for advice in live.advice] == [("decode()", 2.0)]
    restarted = Job(Settings())
    msgspec.json.decode(msgspec.json.encode(Resume.of(job, greeted=True)), type=Resume).restore(restarted, 1)
    (folder / run_folder.LOSSES).write_bytes(msgspec.json.encode(Evidence.of(job)))
    assert Advisor().for_job(restarted) == live == Advisor().for_run(run_folder.open_run(folder))


def test_an_older_folder_gets_what_its_steps_allow(folder):
    job = Steps(checkpoint=every(25, 2.0))
    StepLog(folder / run_folder.STEPS).append([Entry.of(row, 0, 0.1 * row.step) for row in job.rows()])
    report = Advisor().for_run(run_folder.open_run(folder))
    assert [(each.kind, each.speedup_ratio) for each in report.advice] == [("checkpoint", job.only().speedup_ratio)]
    assert "without the script's settings and lines" in report.missing[0]


@pytest.mark.parametrize("content", ['{"path": ', '{"path": {"parts": {"gc": {"contenders": [1]}}}}'])
def test_damaged_evidence_is_a_clear_error(folder, content):
    (folder / run_folder.LOSSES).write_text(content)
    with pytest.raises(InputError, match=r"losses\.json is damaged"):
        Advisor().for_run(run_folder.open_run(folder))


@pytest.mark.parametrize("world_size", [1, 8, 9, 100, 16_384])
def test_only_a_few_ranks_are_observed_at_any_size(world_size):
    ranks = observed_ranks(world_size)
    assert ranks == [number for number in range(world_size) if is_observed(number, world_size)]
    assert (ranks[0], ranks[-1], len(ranks) <= 9) == (0, world_size - 1, True)


def test_every_kind_has_a_section_and_a_wasteful_script():
    kinds = set(Advisor().kinds)
    assert set(re.findall(r"^### ([a-z_]+)$", (ROOT / "docs/reference/advice.md").read_text(), re.M)) == kinds
    assert {script.stem.removesuffix("_job") for script in SCRIPTS.glob("*_job.py")} == kinds
