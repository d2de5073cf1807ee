"""Runs the scripts in tests/stacks/scripts on real frameworks, with RANKWATCH_AUTO and with nothing sent outside."""

import os
import sys
from pathlib import Path

from support.jobs import TESTS, auto_path, need

OFFLINE = {
    "CUDA_VISIBLE_DEVICES": "",
    "DO_NOT_TRACK": "1",
    "DS_ACCELERATOR": "cpu",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def script(name):
    return TESTS / "stacks" / "scripts" / f"{name}.py"


def start(jobs, *command, **env):
    """Start a command, such as `deepspeed ...`, from this environment and in a network that has only loopback."""
    need("ip", "iproute2")
    unshare = [need("unshare", "util-linux"), "--net", *["--map-root-user"] * bool(os.getuid())]
    inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    paths = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": auto_path()}
    return jobs.start([*unshare, *inside, *command], **OFFLINE | paths | {"RANKWATCH_AUTO": 1} | env)


def only_report(job, status=0):
    """Wait for the job to end, and return the report of the one run that it left."""
    job.finish(status)
    assert len(list(job.runs.glob("*/run.json"))) == 1, job.console
    return job.report()


def alarms(report):
    """The kind and ranks of each finding above `info`."""
    return [(found["kind"], found["ranks"]) for found in report["findings"] if found["severity"] != "info"]
