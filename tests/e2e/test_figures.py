"""The job's own figures, from a real job to its metrics and its run folder."""

import json
import subprocess

import pytest
from support.jobs import need


def test_each_ranks_figures_and_metrics_reach_the_one_endpoint(jobs):
    job = jobs.torchrun("figures")

    def rollouts():
        return [(s.labels["rank"], s.value) for s in job.metrics().samples if s.name == "rollouts_total"]

    job.until(lambda: [rank for rank, count in rollouts() if count > 20] == ["1"], "the script's counter")
    metrics = job.metrics()
    for rank in (0, 1):
        assert metrics.get("loss", rank=rank) == metrics.get("gradient_norm", rank=rank) == pytest.approx(rank + 2)
        assert metrics.get("value", rank=rank, name="reward") == rank / 4
    command = [need("promtool", "prometheus"), "check", "metrics"]
    assert subprocess.run(command, input=metrics.text, text=True, capture_output=True).returncode == 0
    job.tell("stop")
    [path] = job.finish().runs.glob("*/figures.json")
    saved = json.loads(path.read_text())
    assert saved["by_rank"]["loss"] == {"0": 2, "1": 3}
    assert [(step, *values) for _, step, _, *values in saved["curves"]["loss"][:20]] == [
        (step, 2.5, 2, 3, 2) for step in range(1, 21)
    ]
