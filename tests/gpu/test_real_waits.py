"""How Megatron, DeepSpeed and others wait for their peers, on real hardware. Some need a GPU for each of two ranks."""

from importlib.util import find_spec

import pytest
import torch

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
SETTINGS = {"NCCL_SOCKET_IFNAME": "lo", "RANKWATCH_IGNORE": "gpu_shared"}


def run(jobs, mode, ranks=1, **variables):
    job = jobs.torchrun("real_waits", mode, ranks=ranks, **SETTINGS, **variables).finish()
    assert not job.said("turned off")
    return job


def need_peer_access():
    if not torch.cuda.can_device_access_peer(0, 1):
        pytest.skip("needs two GPUs that can reach each other's memory")


@pytest.mark.parametrize(("mode", "ranks"), [("side stream", 1), pytest.param("asynchronous", 2, marks=two_gpus)])
def test_a_single_queue_keeps_its_overlap(jobs, mode, ranks):
    unwatched = run(jobs, mode, ranks, CUDA_DEVICE_MAX_CONNECTIONS=1, RANKWATCH_DISABLE=1)
    watched = run(jobs, mode, ranks, CUDA_DEVICE_MAX_CONNECTIONS=1)
    assert watched.saved("seconds-0") == pytest.approx(unwatched.saved("seconds-0"), rel=0.05)
    report = watched.report()
    assert report["ranks"][0]["phase_seconds"]["overlap"] > 0.025
    assert [f["severity"] for f in report["findings"] if f["kind"] == "not_measuring"] == ["info"]


def test_a_wait_for_a_stream_that_communicates(jobs):
    (rank,) = run(jobs, "side stream", CUDA_DEVICE_MAX_CONNECTIONS=8).report()["ranks"]
    assert (rank["phase_seconds"]["wait"], rank["phase_seconds"]["forward"]) == pytest.approx((0.010, 0.040), abs=0.004)


def test_more_waits_in_a_step_than_the_pool_has_events(jobs):
    report = run(jobs, "many").report()
    assert "not_measuring" not in [finding["kind"] for finding in report["findings"]]
    assert report["ranks"][0]["phase_seconds"]["backward"] == pytest.approx(0.040, abs=0.004)


@two_gpus
def test_the_answer_in_a_hang_makes_no_context_on_gpu_0(jobs):
    job = jobs.torchrun("real_waits", "stuck on GPU 1", ranks=1, RANKWATCH_HANG_AFTER=15, **SETTINGS)
    job.until_finding(kind="hang", cause="device")  # Only the rank's query of its events gives this cause.
    job.tell("look")
    job.until(lambda: (job.folder / "contexts.json").exists(), "the rank's contexts")
    assert job.saved("contexts") == [False, True]


@two_gpus
def test_symmetric_memory_is_reported_and_nobody_is_blamed(jobs):
    need_peer_access()
    findings = {finding["kind"]: finding for finding in run(jobs, "symmetric memory", 2).report()["findings"]}
    assert "symmetric memory" in findings["not_measuring"]["summary"]
    assert "straggler" not in findings


@two_gpus
@pytest.mark.skipif(find_spec("deep_ep") is None, reason="needs DeepEP, and NVLink")
def test_a_straggler_behind_deep_ep(jobs):
    need_peer_access()
    report = run(jobs, "deep_ep", 2).report()
    assert [(f["ranks"], f["phase"]) for f in report["findings"] if f["kind"] == "straggler"] == [([1], "data")]
    assert report["ranks"][0]["phase_seconds"]["wait"] == pytest.approx(0.050, abs=0.010)
