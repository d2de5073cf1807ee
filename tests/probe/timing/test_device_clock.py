"""On the simulated device the host spends no time at all, so any figure from its clock would be wrong."""

import pytest
import torch
from support.sim_device import nccl_comm_hook
from support.training import BATCH, WIDTH, CostlySGD, Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch
from rankwatch.probe.timing import device_clock
from rankwatch.schema.rank import BlindSpot
from rankwatch.schema.slot import Column, Live

COMPUTE = {"forward": 2, "backward": 4, "optimizer": 8}


def parts(watched):
    model = Layer(0.002, 0.004, watched.device.spend)
    return model, CostlySGD(model.parameters(), 0.008, watched.device.spend)


def drain(watched):
    watched.device.item()
    watched.context.timeline.clock.device.read()


def test_phases_are_the_devices_and_are_read_later(watch):
    watched = watch(gpu=True)
    model, optimizer = parts(watched)
    for batch in loader(10, 0.0, watched.spend):
        train_step(model, optimizer, batch)
    assert (watched.steps, watched.live[Live.PUBLISHED]) == (10, 1)
    drain(watched)
    assert watched.live[Live.PUBLISHED] == 10
    assert watched.milliseconds(10) == COMPUTE
    assert watched.size(10) == (BATCH, 0)
    assert watched.context.info.device == "cuda:0"
    assert [watched.live[field] for field in (Live.ALLOCATED_BYTES, Live.RESERVED_BYTES)] == [300, 900]


@pytest.mark.parametrize(("fetch_ms", "starved_ms"), [(5, 0), (20, 6)])
def test_data_is_the_time_that_the_device_starves(watch, fetch_ms, starved_ms):
    watched = watch(gpu=True)
    model, optimizer = parts(watched)
    for batch in loader(10, fetch_ms / 1e3, watched.spend):
        train_step(model, optimizer, batch)
    drain(watched)
    assert watched.milliseconds(10).get("data", 0) == starved_ms
    assert watched.change(10)[Column.HOST_BOUND] == pytest.approx(starved_ms / 1e3, abs=1e-6)


@pytest.mark.parametrize(("slow", "host_bound_ms"), [("host", 32), ("device", 0)])
def test_a_slow_host_is_told_from_a_slow_device(watch, slow, host_bound_ms):
    watched = watch(gpu=True)
    model, optimizer = parts(watched)
    for batch in loader(5, 0.0, watched.spend):
        loss = model(batch).sum()
        watched.time.sleep(0.032) if slow == "host" else watched.device.spend("forward", 0.030)
        loss.backward()
        optimizer.step()
        watched.device.item()
    drain(watched)
    assert watched.milliseconds(5) == COMPUTE | {"forward": 32}
    assert watched.change(5)[Column.HOST_BOUND + 1] * 1e3 == pytest.approx(host_bound_ms, abs=0.01)


def test_a_victim_that_blocks_in_item_shows_wait(world, watch):
    watched = watch(gpu=True, world_size=2, meet=lambda _number, arrived_at: arrived_at + 0.030)
    model, optimizer = parts(watched)
    model = DistributedDataParallel(model)
    model.register_comm_hook(watched.device, nccl_comm_hook)
    for batch in loader(5, 0.0, watched.spend):
        train_step(model, optimizer, batch)
        watched.device.item()
    drain(watched)
    assert watched.milliseconds(5) == COMPUTE | {"wait": 31}


def test_only_torchs_own_waits_on_the_compute_stream_are_wait(watch):
    watched = watch(gpu=True, world_size=2)
    device = watched.device
    model, optimizer = parts(watched)
    for batch in loader(3, 0.0, watched.spend):
        names = {"__name__": "torch.distributed.fsdp._fully_shard._fsdp_collectives", "device": device}
        exec("device.stream.wait_event(device.collective(0.030))", names)
        device.stream.wait_event(device.collective(0.016))
        train_step(model, optimizer, batch)
    drain(watched)
    assert watched.milliseconds(3) == COMPUTE | {"wait": 30, "forward": 18}


def test_evaluation_and_sections_are_on_the_devices_clock(watch):
    watched = watch(gpu=True)
    model, optimizer = parts(watched)
    for step, batch in enumerate(loader(3, 0.0, watched.spend)):
        train_step(model, optimizer, batch)
        if step == 1:
            with torch.no_grad():
                for held_out in loader(5, 0.0, watched.spend):
                    with rankwatch.section("score"):
                        model(held_out)
    drain(watched)
    assert watched.milliseconds(3) == COMPUTE | {"eval": 10}
    assert watched.sections() == {"score": 10}


def test_graph_capture_is_left_alone_and_is_no_step(watch):
    watched = watch(gpu=True)
    model, optimizer = parts(watched)
    batch = torch.ones(BATCH, WIDTH)
    compute, watched.device.stream = watched.device.stream, watched.device.side_stream  # As torch advises.
    for _ in range(2):
        train_step(model, optimizer, batch)
    watched.device.item()
    watched.device.stream, watched.device.side_stream = compute, watched.device.stream
    with watched.device.capture(), rankwatch.section("captured"):
        train_step(model, optimizer, batch)
        rankwatch.step()
    assert watched.steps == 2
    for _ in range(3):
        watched.device.spend("replay", 0.014)
        rankwatch.step()
    drain(watched)
    assert watched.milliseconds(5) == {"other": 14}


def test_events_are_pooled(watch):
    watched = watch(gpu=True)
    model, optimizer = parts(watched)
    for batch in loader(100, 0.0, watched.spend):
        train_step(model, optimizer, batch)
        watched.device.item()
    assert 0 < watched.device.events_made < 12


def test_an_empty_pool_costs_timings_and_no_count(watch, monkeypatch):
    monkeypatch.setattr(device_clock, "MAX_EVENTS", 20)
    watched = watch(gpu=True)
    model, optimizer = parts(watched)
    for step, batch in enumerate(loader(20, 0.0, watched.spend), 1):
        train_step(model, optimizer, batch)
        if step > 12:
            watched.device.item()
    drain(watched)
    totals = watched.totals(20)
    assert totals[Column.SAMPLES] == 20 * BATCH
    assert 5 < totals[Column.TIMED_STEPS] < 20
    for step in range(3, 21):
        if watched.change(step)[Column.TIMED_STEPS]:
            assert watched.milliseconds(step) == COMPUTE


def test_more_waits_in_a_step_than_the_pool_has_events(watch, monkeypatch):
    monkeypatch.setattr(device_clock, "MAX_EVENTS", 600)
    watched = watch(gpu=True, world_size=2)
    model, optimizer = parts(watched)
    timeline = watched.context.timeline
    for batch in loader(3, 0.0, watched.spend):
        for _ in range(400):
            resume = timeline.begin_wait(1)
            watched.time.sleep(0.001)
            timeline.end_wait(resume)
        train_step(model, optimizer, batch)
        watched.device.item()
    drain(watched)
    assert watched.totals(3)[Column.TIMED_STEPS] == 3
    assert watched.milliseconds(3) == COMPUTE | {"wait": 400}


@pytest.mark.parametrize("is_short", [False, True])
def test_steps_that_stay_untimed_are_reported(watch, monkeypatch, is_short):
    monkeypatch.setattr(device_clock, "MAX_EVENTS", 3 if is_short else 100)
    watched = watch(gpu=True)
    model, optimizer = parts(watched)
    for batch in loader(20, 0.0, watched.spend):
        train_step(model, optimizer, batch)
        watched.device.item()
    assert watched.context.info.blind_spots == ((BlindSpot.UNTIMED_STEPS,) if is_short else ())


def test_exit_does_not_wait_for_a_busy_device(watch):
    watched = watch(gpu=True)
    model, optimizer = parts(watched)
    for batch in loader(10, 0.0, watched.spend):
        train_step(model, optimizer, batch)
    before = watched.time.now()
    watched.context.timeline.close()
    assert watched.time.now() - before < 1e-4
    totals = watched.totals("closing")
    assert (totals[Column.STEP], totals[Column.SAMPLES], totals[Column.TIMED_STEPS]) == (10, 10 * BATCH, 1)
