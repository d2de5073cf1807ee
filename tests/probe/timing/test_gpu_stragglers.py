"""A straggler's cost on a GPU. The figures come from the real probe on the simulated device."""

import pytest
import torch
import torch.distributed as dist
from support.reports import job_of, rank
from support.training import CostlySGD, Layer, loader, train_step

from rankwatch.detectors.runner import DetectorRunner
from rankwatch.schema.finding import Kind, Severity
from rankwatch.schema.phases import Phase
from rankwatch.schema.report import StepRecord
from rankwatch.schema.slot import Column

STEPS, LAYERS = 3, 10


def all_reduce(**options):
    return dist.all_reduce(torch.zeros(1), **options)


@pytest.fixture
def judge(world, watch):
    """Plays rank 1, which never waits, and then rank 0, whose collectives end when rank 1's did in that step."""

    def judge(forward, fetch_seconds=0.0, **options):
        offsets, now = [], {"rank": 1, "began_at": 0.0, "first": 0}

        def meet(number, at):
            if number not in met:
                met[number] = len(met) - now["first"], now["rank"], now["began_at"]
            position, who, began_at = met[number]
            if who == 1:
                offsets[position : position + 1] = [at - began_at]
            return max(at, began_at + offsets[position])

        met = {}
        watched = watch(gpu=True, world_size=2, nccl=True, meet=meet, **options)
        model = Layer(0.0, 0.0, watched.device.spend)
        optimizer, steps = CostlySGD(model.parameters(), 0.0, watched.device.spend), {}
        for number in (1, 0):
            now["rank"] = number
            batches = iter(loader(STEPS, fetch_seconds * number, watched.spend))
            for _ in range(STEPS):
                now.update(began_at=watched.time.now(), first=len(met))
                batch = next(batches)
                forward(watched, number)
                train_step(model, optimizer, batch)
                all_reduce()
                watched.device.item()
            watched.context.timeline.clock.device.read()
            steps[number] = [max(each, 0.0) for each in watched.change(watched.steps)]  # A level may have fallen.
        assert steps[0][Column.SECONDS] == pytest.approx(steps[1][Column.SECONDS], rel=0.01)
        info = {"gpu_uuid": "a", "blind_spots": watched.context.info.blind_spots}
        reports = [
            rank(number, 2, [StepRecord(tuple(n * x for x in step), ()) for n in range(1, 200)], info=info)
            for number, step in sorted(steps.items())
        ]
        return {change.after.kind: change.after for change in DetectorRunner().judge(job_of(*reports), 0.0)}

    return judge


def host_bound_layers(watched, _rank):
    """As under FSDP: each layer waits for its parameters. Launching it takes 4.5 ms, and running it a tenth of that."""
    for _ in range(LAYERS):
        all_reduce()
        watched.device.spend("forward", 0.00045)
        watched.time.sleep(0.0045)


@pytest.mark.parametrize("late_seconds", [0.020, 0.050])
def test_the_hosts_time_is_counted_once(judge, late_seconds):
    finding = judge(host_bound_layers, late_seconds)[Kind.STRAGGLER]
    assert finding.slowdown_ratio == pytest.approx((0.045 + late_seconds) / 0.045, rel=0.02)
    assert (finding.ranks, finding.phase) == ((1,), Phase.DATA)
    assert "note" not in dict(finding.details)
    assert sum(finding.evidence["excess_seconds"].values()) == pytest.approx(late_seconds, rel=0.02)


def test_a_peer_that_blocks_in_a_read_back_does_not_hide_a_slow_host(judge):
    def forward(watched, number):
        watched.time.sleep(0.030 * number)
        all_reduce()
        watched.time.sleep(0.020)
        all_reduce()
        watched.device.item()
        watched.time.sleep(0.020)

    finding = judge(forward)[Kind.STRAGGLER]
    assert (finding.ranks, finding.slowdown_ratio) == ((1,), pytest.approx(70 / 40, rel=0.02))


def test_a_peer_whose_launch_queue_is_full_does_not_hide_a_slow_host(judge):
    def forward(watched, number):
        for _ in range(60):
            all_reduce()
            for _ in range(40):
                watched.device.spend("forward", 1e-6)
            watched.time.sleep(0.002 * (1 + number))

    finding = judge(forward)[Kind.STRAGGLER]
    assert (finding.ranks, finding.severity) == ((1,), Severity.WARNING)
    assert finding.slowdown_ratio <= 2 and "the cost may be higher" in dict(finding.details)["note"]


def test_a_slow_gpu_is_named_with_a_single_queue(judge):
    def forward(watched, number):
        watched.device.spend("forward", 0.040 + 0.030 * number)
        work = all_reduce(async_op=True)
        watched.device.spend("forward", 0.020)
        work.wait()

    findings = judge(forward, single_queue=True)
    assert findings[Kind.STRAGGLER].ranks == (1,)
    assert findings[Kind.NOT_MEASURING].severity is Severity.INFO
    assert "CUDA_DEVICE_MAX_CONNECTIONS=1" in findings[Kind.NOT_MEASURING].summary
