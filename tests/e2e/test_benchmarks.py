"""The benchmark for GPUs must still run when someone has one."""

import re
import sys

import pytest
from support.jobs import ROOT


@pytest.mark.parametrize(("row", "title"), [("ddp", "DDP"), ("fsdp2", "FSDP2"), ("compile", "DDP and torch.compile")])
def test_the_gpu_benchmark_runs_in_miniature(jobs, tmp_path, row, title):
    options = "--device=cpu", "--launches=1", "--seconds=1", f"--rows={row}"
    # Its own jobs take a lock in the temporary folder, and this test holds the usual one.
    job = jobs.start([sys.executable, ROOT / "benchmarks" / "gpu_step.py", *options], TMPDIR=tmp_path).finish()
    assert re.search(rf"{title} +[+-][\d.]+% of a step of [\d.]+ ms", job.console), job.console
