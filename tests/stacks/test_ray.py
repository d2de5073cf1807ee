from support.jobs import line_of
from support.stacks import alarms, only_report, script, start

JOB = script("ray_job")


def run(jobs, **env):
    # The relative folder must be found from the driver's directory, and not from a worker's.
    return start(jobs, "python", JOB, RANKWATCH_DIR="runs", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0, **env)


def place(report):
    [where] = [finding["where"] for finding in report["findings"] if finding["severity"] != "info"]
    return where["file"], where["line"]


def test_a_job_that_succeeds_is_finished_and_its_straggler_gets_a_line(jobs):
    job = run(jobs, FAULT="slow")
    report = only_report(job)
    assert (report["state"], alarms(report)) == ("finished", [("straggler", [1])])
    assert [(rank["steps"], rank["samples"]) for rank in report["ranks"]] == [(200, 800)] * 2
    assert report["run"].startswith("ray_job-")
    assert place(report) == (str(JOB), line_of(JOB, "# slow line"))
    assert "finished after 200 steps" in job.console


def test_a_failure_is_named_with_init_in_the_training_function(jobs):
    job = run(jobs, FAULT="raise", INIT=1, RANKWATCH_AUTO=0)
    report = only_report(job, status=1)
    assert (report["state"], alarms(report)) == ("failed", [("rank_lost", [1])])
    assert place(report) == (str(JOB), line_of(JOB, "# failing line"))
    assert "rank 1 raised ValueError" in job.console


def test_plain_actors_that_ray_kills_are_not_lost(jobs):
    report = only_report(start(jobs, "python", script("ray_actors"), RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0))
    assert ([rank["steps"] for rank in report["ranks"]], alarms(report)) == ([50, 50], [])
