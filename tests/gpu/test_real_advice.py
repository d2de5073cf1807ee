"""The two kinds of advice that depend most on the GPU's clock, held against their cures."""

import pytest
from support.jobs import line_of
from support.wasteful import TOLERANCE

from rankwatch.advice.advisor import Advisor
from rankwatch.runs.run_folder import open_run


@pytest.mark.parametrize(("kind", "ranks"), [("host_sync", 1), ("communication", 2)])
def test_the_predicted_gain_is_the_measured_one(jobs, kind, ranks):
    wasteful, cured = (jobs.torchrun("real_gpu_waste", kind, ranks=ranks, CURED=cured).finish() for cured in ("", "1"))
    first = Advisor().for_run(open_run(wasteful.runs)).advice[0]
    assert (first.kind, first.where.line) == (kind, line_of("real_gpu_waste", f"# {kind} line"))
    assert first.speedup_ratio == pytest.approx(wasteful.saved("seconds") / cured.saved("seconds"), rel=TOLERANCE)
