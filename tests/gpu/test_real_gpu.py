"""On real hardware. One GPU is enough, and no network is used."""

import pytest


def run(jobs, mode, ranks=1):
    job = jobs.torchrun("real_gpu", mode, ranks=ranks, NCCL_SOCKET_IFNAME="lo", RANKWATCH_IGNORE="gpu_shared")
    job.tell("end")
    job.finish()
    assert not job.said("turned off")
    report = job.report()
    print(mode, [rank["phase_seconds"] for rank in report["ranks"]])
    return report


def test_nccl_with_one_rank(jobs):
    (rank,) = run(jobs, "nccl")["ranks"]
    assert (rank["device"], rank["steps"]) == ("cuda:0", 50)
    assert rank["phase_seconds"]["forward"] == pytest.approx(0.020, abs=0.003)
    assert rank["phase_seconds"]["backward"] == pytest.approx(0.040, abs=0.003)


def test_gloo_with_two_ranks_on_one_gpu(jobs):
    report = run(jobs, "gloo", ranks=2)
    assert [(f["kind"], f["ranks"], f["phase"]) for f in report["findings"]] == [("straggler", [1], "data")]
    assert report["ranks"][0]["phase_seconds"]["wait"] > 0.025


def test_graph_capture(jobs):
    (rank,) = run(jobs, "graph")["ranks"]
    assert rank["steps"] == 50
    assert rank["step_seconds"] == pytest.approx(0.060, rel=0.25)


def test_a_direct_call_of_the_engine_with_recomputation(jobs):
    (rank,) = run(jobs, "engine")["ranks"]
    assert (rank["steps"], rank["samples"]) == (50, 400)  # A fetch counts only on the training thread.
    assert rank["phase_seconds"]["data"] == pytest.approx(0.080, abs=0.010)
    assert rank["phase_seconds"]["backward"] == pytest.approx(0.060, abs=0.005)


def test_optimizers_that_step_on_autograds_thread(jobs):
    (rank,) = run(jobs, "in-backward")["ranks"]
    assert rank["steps"] == 50
    assert rank["phase_seconds"]["backward"] == pytest.approx(0.040, abs=0.003)


def test_inference(jobs):
    (rank,) = run(jobs, "inference")["ranks"]
    assert (rank["device"], rank["steps"], rank["samples"]) == ("cuda:0", 50, 400)
    assert rank["phase_seconds"]["forward"] == pytest.approx(0.020, abs=0.003)


def test_no_synchronisation_even_for_a_rate_on_the_device(jobs):
    (rank,) = run(jobs, "no-sync")["ranks"]
    assert (rank["steps"], [rate["value"] for rate in rank["learning_rates"]]) == (50, [0.5])


def test_real_nvml(jobs):
    job = jobs.torchrun("real_gpu", "nccl", ranks=1, NCCL_SOCKET_IFNAME="lo")
    job.until(lambda: (job.folder / "uuid.json").exists(), "the last step")
    (power,) = job.until(lambda: job.metrics().all("gpu_power_watts", rank=0), "the rank's GPU")
    metrics = job.metrics()
    assert 1 < power.value < 2000
    assert 5 < metrics.get("gpu_temperature_celsius", rank=0) < 110
    assert 1e8 < metrics.get("gpu_sm_clock_hertz", rank=0) < 5e9
    assert metrics.get("cuda_memory_bytes", rank=0, state="reserved") > 0
    if metrics.get("gpu_utilization_ratio", rank=0) is not None:  # Under MIG, the UUID is the parent card's.
        assert power.labels["uuid"] == "GPU-" + job.saved("uuid")


@pytest.mark.parametrize("mode", ["scaler", "graphs"])
def test_a_transformer_is_silent_and_timed_like_a_stopwatch(jobs, mode):
    job = jobs.python("real_transformer", mode).finish()
    report = job.report()
    (rank,) = report["ranks"]
    print(mode, job.saved("seconds"), rank["phase_seconds"])
    assert (report["findings"], job.said("turned off")) == ([], [])
    assert (rank["steps"], rank["tokens"]) == (350, 350 * 16 * 512)
    median_seconds = 16 / report["throughput"]["samples_per_second"]["median"]
    assert median_seconds == pytest.approx(job.saved("seconds"), rel=0.05)
