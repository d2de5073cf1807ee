import signal
import sys


def test_a_kept_demo_runs_until_ctrl_c_and_then_sums_up(jobs):
    job = jobs.start([sys.executable, "-m", "rankwatch", "demo", "lr_mismatch", "--keep"])
    assert job.until_finding(kind="lr_mismatch")["state"] == "open"
    assert f"See it live at http://127.0.0.1:{job.port}/" in job.console
    job.process.send_signal(signal.SIGINT)
    job.finish()
    assert job.said("finished after") and "Traceback" not in job.console
