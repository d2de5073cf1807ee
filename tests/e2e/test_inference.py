"""Real jobs with no optimizer, whose ranks end at different times."""

from support.training import BATCH

from rankwatch.runs import run_folder, step_log


def found(report):
    return [(each["kind"], each["ranks"], each["phase"]) for each in report["findings"] if each["severity"] != "info"]


def counts(report):
    return [(rank["steps"], rank["samples"]) for rank in report["ranks"]]


def test_a_slower_rank_is_named(jobs):
    report = jobs.torchrun("inference", "slow").finish().report()
    assert (counts(report), found(report)) == ([(150, 150 * BATCH)] * 2, [("straggler", [1], "data")])


def test_a_stuck_rank_is_a_hang_though_nobody_waits_for_it(jobs):
    job = jobs.torchrun("inference", "stuck", RANKWATCH_HANG_AFTER=3)
    job.until(lambda: job.said("no step on rank 1"), "the hang")
    job.tell("go")
    report = job.finish().report()
    assert found(report) == [("hang", [1], "forward")]
    assert report["findings"][0]["where"]["function"] == "hold"


def test_an_evaluation_before_the_optimizer_is_built_leaves_no_steps(jobs):
    job = jobs.torchrun("inference", "trains").finish()
    report = job.report()
    assert (counts(report), found(report)) == ([(30, 30 * BATCH)] * 2, [])
    (log,) = job.runs.glob(f"*/{run_folder.STEPS}")
    assert sum(entry.steps for entry in step_log.read(log)) == 30
