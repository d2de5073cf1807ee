"""Waiting for other ranks on the simulated GPU, in the ways that Megatron, DeepSpeed and DeepEP wait."""

import sys
from types import ModuleType

import pytest
import torch
import torch.distributed as dist
from support.sim_device import nccl_comm_hook
from support.training import CostlySGD, Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch
from rankwatch.schema.rank import BlindSpot
from rankwatch.schema.slot import Column, Live

COMPUTE = {"forward": 2, "backward": 4, "optimizer": 8}
STEPS = 4


def all_reduce(milliseconds, **options):
    return dist.all_reduce(torch.tensor([milliseconds / 1e3], dtype=torch.float64), **options)


def train(watched, before=lambda: None, after=lambda: None, wrap=lambda model: model, steps=STEPS):
    """Returns the phases of the last step. `before` runs at the start of each forward pass, and `after` a step."""
    device = watched.device
    model = Layer(0.002, 0.004, device.spend)
    optimizer, model = CostlySGD(model.parameters(), 0.008, device.spend), wrap(model)
    for batch in loader(steps, 0.0, watched.spend):
        before()
        train_step(model, optimizer, batch)
        after()
    device.item()
    watched.context.timeline.clock.device.read()
    return watched.milliseconds(steps) if watched.change(steps)[Column.TIMED_STEPS] else None


@pytest.mark.parametrize(
    ("single_queue", "phases", "spots"),
    [(False, {"forward": 22, "wait": 15}, []), (True, {"overlap": 30, "wait": 5}, ["single_queue"])],
)
def test_a_collective_still_overlaps_with_compute(world, watch, single_queue, phases, spots):
    watched = watch(gpu=True, world_size=2, nccl=True, single_queue=single_queue)

    def tensor_parallel_layer():
        all_reduce(5)
        work = all_reduce(30, async_op=True)
        watched.device.spend("forward", 0.020)
        work.wait()

    measured = train(watched, tensor_parallel_layer)
    assert watched.change(STEPS)[Column.SECONDS] == pytest.approx(0.005 + 0.030 + 0.014)
    assert measured == COMPUTE | phases
    assert list(watched.context.info.blind_spots) == spots


def test_a_launch_that_does_not_hold_up_the_compute_stream_records_no_event(world, watch, monkeypatch):
    watched = watch(gpu=True, world_size=2, nccl=True)
    train(watched)
    device, marks = watched.device, []
    monkeypatch.setattr(watched.context.timeline.clock.device, "mark", lambda *mark: marks.append(mark))
    work = all_reduce(1, async_op=True)
    with device.on(device.extra_stream):
        all_reduce(1)
    assert not marks and not watched.live[Live.OPERATION]
    work.wait()
    all_reduce(1)
    assert len(marks) == 4


def test_synchronous_gloo_collectives_have_finished_when_they_return(world, watch):
    watch(world_size=2)
    one = torch.arange(1.0, 100_001)
    for call in (
        lambda out: dist.all_gather([out], one),
        lambda out: dist.all_gather_into_tensor(out, one),
        lambda out: dist.reduce_scatter_tensor(out, one),
        lambda out: dist.all_to_all_single(out, one),
        lambda out: dist.gather(one, [out]),
        lambda out: dist.scatter(out, [one]),
        lambda out: dist.all_reduce(out.copy_(one)),
        lambda out: dist.broadcast(out.copy_(one), 0) or dist.reduce(out, 0) or dist.barrier(),
    ):
        out = torch.zeros_like(one)
        assert call(out) is None and torch.equal(out, one)
    options = dist.AllreduceOptions()
    options.asyncOp = False
    assert isinstance(dist.group.WORLD.allreduce([one], options), dist.Work)  # A script gets torch's own result.


def test_what_follows_a_wait_in_a_compiled_function_is_still_compiled(world, watch):
    def function(x):
        work = dist.all_reduce(x := x + 1, async_op=True)
        work.wait()
        return x * 2

    watch(world_size=2)
    assert torch._dynamo.explain(function)(torch.ones(2)).op_count == 2


def test_a_single_queue_changes_nothing_without_overlap(world, watch):
    watched = watch(gpu=True, world_size=2, nccl=True, single_queue=True)
    assert train(watched, lambda: all_reduce(5)) == COMPUTE | {"wait": 5}
    assert not watched.context.info.blind_spots


def test_a_collective_that_outlasts_the_step_is_not_held_up(world, watch):
    watched = watch(gpu=True, world_size=2, nccl=True, single_queue=True)
    works = []

    def exchange():
        while works:
            works.pop().wait()
        watched.device.spend("forward", 0.010)
        works.append(all_reduce(12, async_op=True))

    assert train(watched, exchange) == {"forward": 10, "overlap": 14}


def test_steps_with_no_moment_for_an_event_are_unknown_and_reported(world, watch):
    watched = watch(gpu=True, world_size=2, nccl=True, single_queue=True)
    works = []

    def exchange():
        works.append(all_reduce(1, async_op=True))
        if len(works) > 1:
            works.pop(0).wait()

    assert train(watched, exchange, steps=20) is None
    assert BlindSpot.UNTIMED_STEPS in watched.context.info.blind_spots


def test_a_handle_that_is_dropped_costs_the_rest_of_its_step(world, watch):
    watched = watch(gpu=True, world_size=2, nccl=True, single_queue=True)
    assert train(watched, lambda: all_reduce(1, async_op=True) and None) == {"overlap": 14}


def test_ddps_wait_does_not_pass_for_work_with_a_single_queue(world, watch):
    watched = watch(gpu=True, world_size=2, meet=lambda _number, at: at + 0.030, single_queue=True)

    def wrap(model):
        model = DistributedDataParallel(model)
        model.register_comm_hook(watched.device, nccl_comm_hook)
        return model

    assert train(watched, wrap=wrap) == {"forward": 2, "overlap": 4 + 31 + 8}


def test_a_pause_during_an_overlap_stays_a_pause_and_its_section_is_not_guessed(world, watch):
    watched = watch(gpu=True, world_size=2, nccl=True, single_queue=True)

    def save():
        work = all_reduce(1, async_op=True)
        with rankwatch.section("checkpoint"):
            watched.time.sleep(0.5)
        work.wait()

    assert train(watched, save, after=watched.device.item) == COMPUTE | {"checkpoint": 500}
    assert watched.sections() == {"checkpoint": 500}  # Of the first step, which the host's clock times.


@pytest.mark.parametrize("join", ["wait_stream", "synchronize"])
def test_waiting_for_a_stream_that_communicates_as_zero_3_does(world, watch, join):
    watched = watch(gpu=True, world_size=2, nccl=True)
    device = watched.device

    def gather():
        with device.on(device.extra_stream):
            all_reduce(30, async_op=True).wait()
        device.stream.wait_stream(device.extra_stream) if join == "wait_stream" else device.extra_stream.synchronize()

    assert train(watched, gather) == COMPUTE | {"wait": 30}


def test_waiting_for_a_stream_that_prefetches_is_work(world, watch):
    watched = watch(gpu=True, world_size=2, nccl=True)
    device = watched.device

    def prefetch():
        all_reduce(5)
        device.extra_stream.wait_event(device.collective(0.016))  # A copy to the GPU.
        device.stream.wait_stream(device.extra_stream)

    assert train(watched, prefetch) == COMPUTE | {"wait": 5, "forward": 18}


def stand_in_for_deep_ep(monkeypatch, watched):
    """A module with DeepEP's Python interface, which joins its streams where no hook of torch's sees it."""

    class EventOverlap:
        def __init__(self, event=None):
            self.event = event

        def current_stream_wait(self):
            self.event.current_stream_wait()

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self.event.current_stream_wait()

    class Handle:
        def __init__(self):
            self.end = watched.device.collective(0.030)

        def current_stream_wait(self):
            watched.device.stream.wait_event(self.end)

    class Buffer:
        def dispatch(self, x, async_finish=False):
            handle = Handle()
            return x, EventOverlap(handle if async_finish else handle.current_stream_wait())

        def low_latency_dispatch(self, x, return_recv_hook=False):
            return x, EventOverlap(), Handle().current_stream_wait

    module = ModuleType("deep_ep")
    module.Buffer, module.EventOverlap = Buffer, EventOverlap
    monkeypatch.setitem(sys.modules, "deep_ep", module)
    watched.context.imports.poll()
    return Buffer()


@pytest.mark.parametrize("single_queue", [False, True])
@pytest.mark.parametrize("how", ["at once", "later", "in a with"])
def test_deep_ep_waits(watch, monkeypatch, how, single_queue):
    watched = watch(gpu=True, world_size=2, single_queue=single_queue)
    buffer = stand_in_for_deep_ep(monkeypatch, watched)

    def experts():
        _, event = buffer.dispatch(None, async_finish=how != "at once")
        if how == "in a with":
            with event:
                watched.device.spend("forward", 0.020)
        else:
            watched.device.spend("forward", 0.020)
            if how == "later":
                event.current_stream_wait()

    overlapped = {"overlap": 30} if single_queue else {"forward": 22, "wait": 10}
    assert train(watched, experts) == COMPUTE | ({"forward": 22, "wait": 30} if how == "at once" else overlapped)


def test_deep_eps_receive_hook_is_reported(watch, monkeypatch):
    watched = watch(gpu=True, world_size=2)
    buffer = stand_in_for_deep_ep(monkeypatch, watched)
    train(watched, lambda: buffer.low_latency_dispatch(None, return_recv_hook=True)[-1]())
    assert watched.context.info.blind_spots == ("kernel_waits",)


@pytest.mark.parametrize(("caller", "spots"), [("model", ["kernel_waits"]), ("torch.distributed.fsdp._x", [])])
def test_symmetric_memory_is_reported_unless_it_is_only_fsdps_buffer(world, watch, monkeypatch, caller, spots):
    symmetric_memory = pytest.importorskip("torch.distributed._symmetric_memory")
    monkeypatch.setattr(symmetric_memory._SymmetricMemory, "rendezvous", staticmethod(lambda *_: "handle"))
    watched = watch(gpu=True, world_size=2)
    names = {"__name__": caller, "module": symmetric_memory, "arguments": (torch.ones(1), dist.group.WORLD)}
    assert eval("module.rendezvous(*arguments)", names) == "handle"
    train(watched)
    assert list(watched.context.info.blind_spots) == spots
