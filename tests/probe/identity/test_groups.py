"""The sequence numbers in the slot, by which a hang names its collective."""

import gc
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from rankwatch.schema.slot import SEQUENCES_AT


@pytest.fixture
def watched(world, watch, monkeypatch):
    """A group of one rank isn't counted, so these pass for groups of two."""
    watched = watch(world_size=2)
    remember = watched.context.groups._remember

    def as_two(group):
        known = remember(group)
        known.ranks = 2
        return known

    monkeypatch.setattr(watched.context.groups, "_remember", as_two)
    return watched


def written(watched):
    return list(watched.live[SEQUENCES_AT : SEQUENCES_AT + len(watched.context.info.groups)])


def true(*groups):
    return [group._get_sequence_number_for_group() for group in (dist.group.WORLD, *groups)]


def test_each_kind_of_call_writes_its_groups_number_and_an_unused_group_is_reported(watched):
    dist.barrier()
    used, unused = dist.new_group(), dist.new_group()
    for call in (
        lambda: dist.all_reduce(torch.ones(1), group=used),
        lambda: dist.broadcast(torch.ones(1), 0, async_op=True).wait(),
        lambda: functional.all_reduce(torch.ones(1), "sum", used).wait(),
    ):
        before = true(used, unused)
        call()
        assert written(watched) == true(used, unused) != before


def test_ddps_reductions_are_written_in_every_step(watched):
    group = dist.new_group()
    model = DistributedDataParallel(torch.nn.Linear(2, 2), process_group=group)
    optimizer, routine_steps = torch.optim.SGD(model.parameters(), lr=0.1), 0
    for batch in DataLoader(torch.ones(100, 2)):
        model(batch).sum().backward()
        routine_steps += watched.context.timeline.is_routine
        assert written(watched) == true(group)
        optimizer.step()
    assert routine_steps


def test_the_background_thread_writes_what_no_hook_saw(watched):
    dist.barrier()
    dist.ProcessGroup.allreduce(dist.group.WORLD, [torch.ones(1)]).wait()  # Through the class, it is torch's own.
    assert written(watched) != true()
    for task in watched.context.background_tasks:
        task()
    assert written(watched) == true()


def test_a_destroyed_group_is_not_kept(watched):
    group = dist.new_group()
    dist.barrier(group)
    reference, key = weakref.ref(group), id(group)
    dist.destroy_process_group(group)
    del group
    gc.collect()
    assert reference() is None and key not in watched.context.groups.known
