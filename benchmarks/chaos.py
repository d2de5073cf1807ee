"""Kills or stops the agent or the hub 50 times during one job, and checks that training and findings are unharmed.

A learning-rate fault is planted three times meanwhile. Each must give one finding, and there must be no other.
"""

import argparse
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support.jobs import Jobs
from verdict import conclude

FAULTS = 3


def disturb(job, rng):
    module = rng.choice(["rankwatch.agent", "rankwatch.hub"])
    job.until(lambda: job.pids(module), module)
    time.sleep(rng.uniform(0, 3))  # So that some kills come while the process is restarting.
    if rng.random() < 0.5:
        job.kill(module)
        return f"killed {module}"
    job.kill(module, signal.SIGSTOP)
    time.sleep(rng.uniform(0.5, 6))
    job.kill(module, signal.SIGCONT)
    return f"stopped {module}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--strikes", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, script = random.Random(options.seed), Path(__file__).with_name("chaos_job.py")
    with tempfile.TemporaryDirectory() as folder, Jobs(Path(folder)) as jobs:
        job = jobs.torchrun(script)
        job.until_steps(10)
        plant_at = rng.sample(range(options.strikes), FAULTS)
        for strike in range(options.strikes):
            if strike in plant_at:
                job.tell(f"drift-{sorted(plant_at).index(strike)}")
            print(f"{strike + 1:3} {disturb(job, rng)}", flush=True)
        job.until(lambda: (job.folder / "all-planted.json").exists(), "the last fault to pass")
        job.until_steps(job.saved("all-planted") + 100)
        job.tell("end")
        report, watched = job.finish().report(), job.saved("result")
        replay = jobs.torchrun(script, watched["steps"], RANKWATCH_DISABLE=1).finish().saved("result")
        findings = [(f["kind"], f["ranks"], f["state"]) for f in report["findings"] if f["severity"] != "info"]
        checks = {
            "weights are those of an unwatched run": watched == replay,
            f"the run folder has all {watched['steps']} steps": {r["steps"] for r in report["ranks"]}
            == {watched["steps"]},
            f"findings are the {FAULTS} planted: {findings}": findings == [("lr_mismatch", [1], "resolved")] * FAULTS,
            "there is one run": len(list(job.runs.iterdir())) == 1,
        }
    return conclude(checks)


if __name__ == "__main__":
    sys.exit(main())
