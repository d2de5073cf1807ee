import json

import pytest


def test_figures_are_read_with_no_synchronisation(jobs):
    job = jobs.python("real_gpu_figures").finish()
    assert not job.said("turned off")
    curves = json.loads(next(job.runs.glob("*/figures.json")).read_text())["curves"]
    for name, value in {"loss": 3, "gradient_norm": 3, "value/half": 0.5}.items():
        assert [point[3] for point in curves[name][:25]] == pytest.approx([value] * 25)
