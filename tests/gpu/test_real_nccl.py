"""Two NCCL ranks that take turns on one GPU. Their waiting, hangs and Flight Recorder are the real ones."""

import pytest
import torch.distributed as dist
from support.jobs import line_of


def warnings(job):
    assert not job.said("turned off")
    return [finding["kind"] for finding in job.findings() if finding["severity"] != "info"]


def test_a_healthy_job_is_silent_and_its_weights_are_unchanged(jobs):
    watched = jobs.torchrun("real_nccl", "ddp", "none").finish()
    report = watched.report()
    assert (report["steps"], report["findings"]) == (200, []), watched.console
    unwatched = jobs.torchrun("real_nccl", "ddp", "none", RANKWATCH_DISABLE=1).finish()
    assert watched.saved("rank-1") == unwatched.saved("rank-1")


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_a_straggler_is_told_from_the_rank_that_waits(jobs, wrapper):
    job = jobs.torchrun("real_nccl", wrapper, "slow")
    finding = job.until_finding(kind="straggler")
    phases = [rank["phase_seconds"] for rank in job.status()["ranks"]]
    print(wrapper, phases)
    assert (finding["ranks"], finding["phase"]) == ([1], "data"), job.console
    assert (phases[1]["data"], phases[1]["wait"]) == pytest.approx((0.050, 0.0), abs=0.010)
    # FSDP waits before forward, and the host does the layers' work while its GPU is still waiting.
    assert phases[0]["wait"] == pytest.approx({"ddp": 0.050, "fsdp2": 0.090}[wrapper], abs=0.015)
    assert sum(finding["evidence"]["excess_seconds"].values()) == pytest.approx(0.050, abs=0.015)
    assert warnings(job) == ["straggler"]


@pytest.mark.parametrize(
    ("wrapper", "fault", "cause"),
    [
        ("ddp", "python", "blocked"),
        ("fsdp2", "python", "blocked"),
        ("ddp", "python after a batch", "blocked"),
        ("ddp", "device", "device"),
        ("ddp", "collective", "collective_mismatch"),
    ],
)
def test_a_hang_is_traced_though_hosts_run_ahead(jobs, wrapper, fault, cause):
    job = jobs.torchrun("real_nccl", wrapper, fault, RANKWATCH_HANG_AFTER=15)
    finding = job.until_finding(kind="hang")
    assert (finding["ranks"], finding["cause"]) == ([1], cause), job.console
    if fault != "device":
        assert finding["where"]["line"] == line_of("real_nccl", f"# {fault.split()[0]} line")
    assert warnings(job) == ["hang"]


def test_the_flight_recorder_of_nccl2(jobs):
    if "nccl2" not in dist.Backend.backend_list:
        pytest.skip("needs a release of torch with the nccl2 backend")
    job = jobs.torchrun("real_nccl", "ddp", "collective", RANKWATCH_HANG_AFTER=15, TEST_BACKEND="nccl2")
    finding = job.until_finding(kind="hang")
    assert (finding["ranks"], finding["cause"]) == ([1], "collective_mismatch"), job.console
    assert "Float[1048576]" in str(finding["details"])  # Only the recorder knows the tensor.


def test_out_of_memory(jobs):
    job = jobs.torchrun("real_nccl", "ddp", "oom").finish(status=1)
    (finding,) = job.report()["findings"]
    assert (finding["kind"], finding["ranks"]) == ("rank_lost", [1])
    assert finding["where"]["line"] == line_of("real_nccl", "# oom line")
    assert "The GPU is full" in job.console and "GiB used" in job.console


def test_a_nan_is_traced_to_its_rank(jobs):
    finding = jobs.torchrun("real_nccl", "ddp", "nan").until_finding(kind="nonfinite")
    assert (finding["ranks"], finding["step"]) == ([1], 30)


def test_weights_that_part(jobs):
    assert (
        "2.linear.bias"
        in jobs.torchrun("real_nccl", "ddp", "weights").until_finding(kind="weight_divergence")["summary"]
    )
