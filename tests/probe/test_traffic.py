"""The bytes that the probe counts for each kind of collective."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.flop_counter import FlopCounterMode

from rankwatch.probe.traffic import ASYNCHRONOUS, BESIDE_BACKWARD, BLOCKING
from rankwatch.schema.collectives import COLLECTIVES
from rankwatch.schema.slot import COLLECTIVE_BYTES_AT

RANKS = 4


@pytest.fixture
def watched(watch):
    """Rank 0 of a group of four, whose collectives move nothing."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    yield watch(world_size=RANKS)
    dist.destroy_process_group()


def counted(watched, action):
    """The bytes by collective, and the bus bytes by measurement, that an action adds."""

    def totals():
        counts = watched.context.timeline.clock.counts
        by_name = dict(zip(COLLECTIVES, watched.live[COLLECTIVE_BYTES_AT:], strict=False))
        return by_name | {index: counts[index] for index in (BLOCKING, BESIDE_BACKWARD, ASYNCHRONOUS)}

    before = totals()
    action()
    return {key: value - before[key] for key, value in totals().items() if value != before[key]}


def part():
    return torch.ones(25)


def whole():
    return torch.ones(25 * RANKS)


def parts():
    return [part() for _ in range(RANKS)]


def test_sizes_and_bus_bytes_are_those_of_nccl_tests(watched):
    for name, bus_bytes, call in [
        ("all_reduce", 600, lambda: dist.all_reduce(whole())),
        ("all_gather", 300, lambda: dist.all_gather(parts(), part())),
        ("all_gather", 300, lambda: dist.all_gather_into_tensor(whole(), part())),
        ("reduce_scatter", 300, lambda: dist.reduce_scatter(part(), parts())),
        ("reduce_scatter", 300, lambda: dist.reduce_scatter_tensor(part(), whole())),
        ("all_to_all", 300, lambda: dist.all_to_all_single(whole(), whole())),
        ("gather", 300, lambda: dist.gather(part(), dst=1)),
        ("scatter", 300, lambda: dist.scatter(part(), src=1)),
        ("broadcast", 400, lambda: dist.broadcast(whole(), 0)),
        ("reduce", 400, lambda: dist.reduce(whole(), 0)),
        ("send", 400, lambda: dist.send(whole(), 1)),
        ("recv", 0, lambda: dist.recv(whole(), 1)),
    ]:
        added = counted(watched, call)
        assert (added.pop(name), sum(added.values())) == (400, bus_bytes), name
    assert counted(watched, dist.barrier) == {}


def test_an_asynchronous_collective_may_overlap(watched):
    assert counted(watched, lambda: dist.all_reduce(whole(), async_op=True)) == {"all_reduce": 400, ASYNCHRONOUS: 600}


def test_unusual_arguments_break_no_hook(watched):
    assert counted(watched, lambda: dist.group.WORLD.allreduce(whole()))["all_reduce"] == 400
    assert counted(watched, lambda: dist.group.WORLD.allreduce(tensors=[whole()])) == {}
    assert counted(watched, lambda: dist.all_reduce(whole().to_sparse())) == {}
    with pytest.raises(RuntimeError):
        torch.ops._c10d_functional.all_reduce(whole(), "sum", "no such group")


def test_a_functional_collective_counts_once_however_it_is_dispatched(watched):
    def reduce(tensor):
        return functional.all_reduce(tensor, "sum", dist.group.WORLD)

    once = {"all_reduce": 400, ASYNCHRONOUS: 600}
    assert counted(watched, lambda: reduce(whole()).wait()) == once
    pending = reduce(whole())  # A tensor subclass.
    assert counted(watched, lambda: reduce(pending).wait()) == once
    for mode in (torch.device("cpu"), FlopCounterMode(display=False)):
        with mode:
            assert counted(watched, lambda: reduce(whole()).wait()) == once
    compiled = torch.compile(lambda tensor: reduce(tensor) + 1, backend="aot_eager", fullgraph=True)
    assert [counted(watched, lambda: compiled(whole())) for _ in range(2)] == [once, once]
    gather, group = torch.ops._c10d_functional.all_gather_into_tensor, dist.group.WORLD.group_name
    assert counted(watched, lambda: functional.wait_tensor(gather(part(), RANKS, group)))["all_gather"] == 400


def test_ddps_buckets_count_once_for_each_backward_pass_that_reduces(world, watch):
    watched = watch()
    model, batch = DistributedDataParallel(torch.nn.Linear(9, 10)), torch.ones(9)
    assert counted(watched, lambda: (model(batch) + model(batch)).sum().backward()) == {"all_reduce": 400}
    with model.no_sync():
        assert counted(watched, lambda: model(batch).sum().backward()) == {}
    with torch.no_grad():
        assert counted(watched, lambda: model(batch)) == {}


@pytest.mark.parametrize("built_in", [False, True])
def test_compressed_gradients_count_as_they_are_sent(world, watch, built_in):
    watched = watch()
    model = DistributedDataParallel(torch.nn.Linear(9, 10))
    if built_in:
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    else:
        model.register_comm_hook(None, fp16_compress_hook)
    assert counted(watched, lambda: model(torch.ones(9)).sum().backward()) == {"all_reduce": 200}


def test_fsdp_gathers_its_parameters_for_each_pass_and_scatters_their_gradients(watched):
    model = torch.nn.Sequential(torch.nn.Linear(25, RANKS, bias=False))
    mesh = dist.device_mesh.init_device_mesh("cpu", (RANKS,))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    added = counted(watched, lambda: model(part()).sum().backward())
    assert (added["all_gather"], added["reduce_scatter"]) == (800, 400)
