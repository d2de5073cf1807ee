import re
import shlex
import signal
import sys

from support.jobs import rankwatch


def test_a_kept_demo_runs_until_ctrl_c_and_then_sums_up(jobs):
    job = jobs.start([sys.executable, "-m", "rankwatch", "demo", "lr_mismatch", "--keep"])
    assert job.until_finding(kind="lr_mismatch")["state"] == "open"
    assert f"See it live at http://127.0.0.1:{job.port}/" in job.console
    job.process.send_signal(signal.SIGINT)
    job.finish()
    assert job.said("finished after") and "Traceback" not in job.console


def test_the_demo_of_advice_and_its_cure(jobs, tmp_path):
    def run(*arguments):
        done = rankwatch(*arguments, cwd=tmp_path, env={"RANKWATCH_LISTEN": "127.0.0.1:0"})
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    shown = run("demo", "advice")
    assert "\n  to gain " in shown and "time.sleep(POST_SECONDS)" in shown and "in __getitem__" in shown
    run("demo", "advice-taken")
    compared = run("compare", *shlex.split(shown.rpartition("rankwatch compare")[2]))
    assert {"python", "input"} <= set(re.findall(r"gone +[\d.]+x from (\w+)", compared)), compared
