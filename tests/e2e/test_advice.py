"""Each wasteful script gets the advice that its cure bears out."""

import pytest
from support.wasteful import SCRIPTS, try_cure


@pytest.mark.parametrize("script", sorted(SCRIPTS.glob("*_job.py")), ids=lambda script: script.stem)
def test_the_first_advice_is_right_and_the_cured_job_is_left_alone(jobs, script):
    trial = try_cure(jobs, script)
    assert trial.faults == [], trial.advice
