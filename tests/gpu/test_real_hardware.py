"""NVML's answers, and the findings about memory and contexts, on real hardware."""

import pytest
import torch
from support.jobs import wait_for

from rankwatch.agent.collectors.gpus import GpuWatch
from rankwatch.probe import cuda
from rankwatch.views.throughput import peak_flops_of


def test_readings_are_in_range_and_energy_agrees_with_power():
    watch = GpuWatch()

    def read():
        cards = watch.latest()
        reading = cards.reading(cards.index_of(cuda.uuid(0)))
        return reading if reading and reading.power_watts else None

    first = wait_for(read, "a reading")
    second = wait_for(lambda: (r := read()) and r != first and r, "another reading")
    print(second)
    assert second.driver and second.clock_events is not None and not second.lost
    assert 20 < second.power_limit_watts < 3000
    assert second.sm_clock_hertz <= 1.1 * second.max_sm_clock_hertz
    assert 1 <= second.pcie_generation <= 7 and second.pcie_width in (1, 2, 4, 8, 16, 32)
    assert all(ratio is None or 0 <= ratio <= 1 for ratio in (second.sm_active_ratio, second.tensor_active_ratio))
    has_field = int(second.driver.split(".")[0]) >= 570
    assert second.recovery_action == "none" or (second.recovery_action is None and not has_field)
    if second.energy_joules is not None:  # The readings are a second or a few apart.
        assert 0.1 < (second.energy_joules - first.energy_joules) / second.power_watts < 30


def test_no_matrix_product_beats_the_cards_peak():
    peak = peak_flops_of(torch.cuda.get_device_name(0))
    if peak is None:
        pytest.skip("needs a GPU whose peak is known")
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(2):  # The first round warms up.
        start.record()
        for _ in range(20):
            matrix @ matrix
        end.record()
        end.synchronize()
    assert 0.3 < 20 * 2 * 8192**3 / (start.elapsed_time(end) / 1e3) / peak < 1.05


def test_a_leak_on_the_gpu(jobs):
    job = jobs.torchrun("real_hardware", "leak", ranks=1)
    leak = job.until_finding(kind="memory_leak", cause="gpu")
    assert leak["evidence"]["bytes_per_second"] == pytest.approx(job.saved("rate"), rel=0.25)
    assert job.until_finding(kind="memory_pressure", cause="gpu")["ranks"] == [0]


def test_a_device_side_assert_is_an_xid_and_no_fault(jobs):
    job = jobs.torchrun("real_hardware", "assert", ranks=1)
    job.until(lambda: job.metrics().all("gpu_xid_errors_total", rank=0), "the Xid")
    assert not job.findings(kind="gpu_fault")


def test_a_stray_context(jobs):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    job = jobs.torchrun("real_hardware", "stray", ranks=2)
    assert job.until_finding(kind="gpu_shared", cause="stray_context")["ranks"] == [1]
