"""A phase and a measurement that are only declared, in a copy of the package, reach every output of a real job."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from support.jobs import ROOT, TESTS

from rankwatch.runs import run_folder, step_log

SLEPT_SECONDS = 0.03  # In each of the script's 10 steps.


def declare(path, before, line):
    text = path.read_text()
    assert text.count(before) == 1
    path.write_text(text.replace(before, f"    {line}\n{before}"))


@pytest.mark.core
def test_a_declaration_is_all_that_it_takes(jobs, tmp_path):
    copy = tmp_path / "copy"
    shutil.copytree(ROOT / "src/rankwatch", copy / "rankwatch")
    shutil.copytree(ROOT / "grafana", copy / "grafana")
    # Both go first, which moves every other phase and measurement.
    phase = 'ROLLOUT = PhaseSpec("rollout", "Sampling.", own_work=True, set_by_section=True)'
    declare(copy / "rankwatch/schema/phases.py", "    DATA = ", phase)
    measurement = 'Measurement("episodes", saved=True, metric="Episodes."),'
    declare(copy / "rankwatch/schema/measurements.py", '    Measurement("samples"', measurement)
    path = os.pathsep.join([str(copy), str(TESTS)])

    def run(*arguments):
        command, environment = [sys.executable, "-m", *map(str, arguments)], os.environ | {"PYTHONPATH": path}
        return subprocess.run(command, cwd=copy, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout

    job = jobs.python("new_phase", PYTHONPATH=path)
    job.until_steps(10)
    assert job.status()["ranks"][0]["phase_seconds"]["rollout"] >= SLEPT_SECONDS
    job.until(lambda: re.search(r"(?m)^rankwatch_episodes_total\{.*\} 30\b", job.get("/metrics")), "the last step")
    seconds = re.search(r'(?m)^rankwatch_phase_seconds_total\{.*phase="rollout".*\} (.*)', job.get("/metrics"))[1]
    assert float(seconds) >= 9 * SLEPT_SECONDS
    assert re.search(r"bwd +rollout +wait", run("rankwatch", "top", "--url", f"127.0.0.1:{job.port}"))
    job.tell("end")
    job.finish()

    # This release has neither declaration, and still opens the folder.
    folder = run_folder.open_run(job.runs)
    last = list(step_log.read(folder.path / run_folder.STEPS))[-1]
    [[rollout, episodes]] = last.table(("rollout", "episodes"))
    assert rollout >= SLEPT_SECONDS and episodes == 3

    assert "rollout" in run("rankwatch", "report", job.runs, "--csv", "steps.csv", "--html", "run.html")
    with (copy / "steps.csv").open() as file:
        row = list(csv.DictReader(file))[-1]
    assert list(row)[4:8] == ["seconds", "samples", "tokens", "data"]
    assert (float(row["rollout"]), row["episodes"]) == (pytest.approx(rollout), "3")

    page = (copy / "run.html").read_text()
    overview = json.loads(re.search(r'id="saved">(.*)</script>', page)[1])["overview"]
    assert overview["ranks"][0]["phases"][overview["phase_names"].index("rollout")] >= SLEPT_SECONDS
    assert "i.rollout {" in page

    run("grafana.generator")
    dashboard = (copy / "grafana/dashboards/rank.json").read_text()
    for part in ('"title": "Rollout"', "rollout|data|forward", '"options": "rollout"'):
        assert part in dashboard

    # The patched release opens a folder that has neither.
    assert "Milliseconds per step" in run("rankwatch", "report", TESTS / "released_runs/format-1", "--html", "old.html")
