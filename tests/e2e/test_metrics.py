import subprocess

import pytest
from support import nvml
from support.jobs import need
from support.training import BATCH

STEPS = 60
PASSES = ["forward", "backward", "wait"]


def check_with_promtool(metrics):
    done = subprocess.run(
        [need("promtool", "prometheus"), "check", "metrics"], input=metrics.text, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout + done.stderr) == (0, "")
    series = [(sample.name, tuple(sorted(sample.labels.items()))) for sample in metrics.samples]
    assert len(series) == len(set(series))


@pytest.mark.parametrize("wrapper", [pytest.param("ddp", marks=pytest.mark.core), "fsdp"])
def test_phases_are_within_3_ms_of_the_truth(jobs, wrapper):
    job = jobs.torchrun("known_sleeps", wrapper, RANKWATCH_RUN='a "run"\\')
    job.until(lambda: [sample.value for sample in job.metrics().all("steps_total")] == [STEPS] * 2, "the last step")
    job.until(lambda: job.metrics().get("step_duration_seconds_count") == STEPS, "the histogram")
    metrics = job.metrics()
    job.tell("end")
    job.finish()
    for rank in (0, 1):
        truth = job.saved(f"rank-{rank}")
        measured = {s.labels["phase"]: s.value / STEPS for s in metrics.all("phase_seconds_total", rank=rank)}
        true = {phase: truth.get(phase, 0.0) / STEPS for phase in measured}  # It has no `generate` or `overlap`.
        print(wrapper, rank, {phase: round((measured[phase] - true[phase]) * 1e3, 2) for phase in measured})
        # FSDP waits inside the passes, so the script's stopwatch gives only the sum of those three phases.
        together = [PASSES] if wrapper == "fsdp" else [[phase] for phase in PASSES]
        for phases in together + [[phase] for phase in measured if phase not in PASSES]:
            assert sum(measured[p] - true[p] for p in phases) == pytest.approx(0, abs=0.003), (rank, phases)
        assert measured["forward"] > 0.010 and measured["backward"] > 0.020
        assert sum(measured.values()) == pytest.approx(truth["seconds"] / STEPS, abs=0.003)
        assert metrics.get("samples_total", rank=rank) == STEPS * BATCH
        assert metrics.get("learning_rate", rank=rank, optimizer="CostlySGD", group=0) == 0.01
        assert metrics.get("process_memory_bytes", rank=rank, role="trainer") > 50e6
    waits = [metrics.get("phase_seconds_total", rank=rank, phase="wait") / STEPS for rank in (0, 1)]
    assert waits[0] - waits[1] == pytest.approx(0.020, abs=0.003)
    assert metrics.get("job_samples_total") == 2 * STEPS * BATCH
    assert metrics.get("ranks_expected") == metrics.get("ranks_reporting") == 2
    assert not metrics.all("tokens_total") + metrics.all("gpu_power_watts")
    assert {sample.labels["run"] for sample in metrics.samples} == {'a "run"\\'}
    assert len(job.said("No GPU readings")) == 1
    check_with_promtool(metrics)


@pytest.mark.core
def test_simulated_gpus(jobs, nvml_library, tmp_path):
    cards = [nvml.h100(index, clock_reasons=0x40 if index == 1 else 0x4) for index in range(4)]
    job = jobs.torchrun(
        "simulated_gpu", ranks=3, RANKWATCH_HANG_AFTER=4, **nvml.play(nvml_library, tmp_path / "gpus", cards)
    )
    straggler = job.until_finding(kind="straggler")
    assert (straggler["ranks"], straggler["phase"]) == ([1], "backward")
    assert (straggler["cause"], straggler["where"], straggler["evidence"]["on_device"]) == ("gpu_throttled", None, True)
    for rank in job.status()["ranks"]:
        phases = rank["phase_seconds"]
        assert phases["backward"] == pytest.approx(0.070 if rank["rank"] == 1 else 0.040, abs=0.003)
        assert phases["wait"] > 0.025 if rank["rank"] != 1 else phases["wait"] < 0.005
    metrics = job.metrics()
    assert metrics.get("gpu_temperature_celsius", rank=0, gpu=2, uuid=cards[2]["uuid"]) == 61
    assert "rank" not in metrics.all("gpu_power_watts", gpu=3)[0].labels
    assert metrics.get("cuda_memory_bytes", rank=2, state="reserved") == 900
    assert metrics.get("finding_open", kind="straggler", rank=1, gpu=1) == 1
    assert not job.findings(state="open", kind="gpu_throttled") + job.findings(kind="gpu_shared")
    assert job.said("rank 0 on GPU 2; rank 1 on GPU 1; rank 2 on GPU 0.")
    check_with_promtool(metrics)

    job.tell("hang")  # No host is blocked in a collective now: the victims are in their read-backs.
    assert job.until_finding(kind="hang")["ranks"] == [2]
    job.tell("stuck")  # Now every host is in its read-back, and all have enqueued the same.
    stuck = job.until_finding(kind="hang", cause="device")
    assert (stuck["ranks"], stuck["where"]) == ([0], None)
