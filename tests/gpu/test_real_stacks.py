"""The examples of real training stacks, with all their ranks on one GPU."""

import shlex
import sys

import pytest
from support.jobs import ROOT, torchrun

STEPS = 120


@pytest.mark.parametrize(
    ("example", "ranks", "samples"),
    [
        ("hf_accelerate.py", 1, 16),
        ("lightning_trainer.py", 1, 8),
        ("compiled.py model", 2, 16),
        ("compiled.py optimizer", 2, 16),
        ("compiled.py step", 2, 16),
        ("fsdp2_tp.py", 4, 16),
        ("pipeline.py", 4, 16),
    ],
)
def test_counted_right_and_silent(jobs, example, ranks, samples):
    # NCCL refuses two ranks of one host on one GPU. As two hosts, they talk through sockets on loopback.
    rank = f"NCCL_HOSTID=$RANK exec {shlex.quote(sys.executable)} {shlex.quote(str(ROOT))}/examples/stacks/{example}"
    one_gpu = {"CUDA_VISIBLE_DEVICES": 0, "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
    command = [*torchrun(ranks), "--no-python", "/bin/sh", "-c", rank]
    job = jobs.start(command, STEPS=STEPS, RANKWATCH_IGNORE="gpu_shared", **one_gpu).finish()
    report = job.report()
    print(example, [rank["phase_seconds"] for rank in report["ranks"]])
    assert [finding for finding in report["findings"] if finding["severity"] != "info"] == [], job.console
    assert {(rank["device"], rank["steps"]) for rank in report["ranks"]} == {("cuda:0", STEPS)}
    assert {rank["samples"] for rank in report["ranks"]} == {STEPS * samples // min(ranks, 2)}
