"""Bounds the probe's Python calls on the training thread. They are most of its cost, and a count is free of noise."""

import gc
import sys
from pathlib import Path
from statistics import fmean, median

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import rankwatch

PACKAGE = str(Path(rankwatch.__file__).parent)


def calls_in(action):
    """The calls that the package's code makes, or that are made to it."""
    calls = 0

    def count(frame, event, _argument):
        nonlocal calls
        calls += event == "call" and any(each.f_code.co_filename.startswith(PACKAGE) for each in (frame, frame.f_back))

    gc.disable()
    sys.setprofile(count)
    try:
        action()
    finally:
        sys.setprofile(None)
        gc.enable()
    return calls


def trainer(watched, step_seconds, unused_tensors=0):
    model = nn.Linear(8, 8)
    unused = [nn.Parameter(torch.ones(1)) for _ in range(unused_tensors)]
    model.unused = nn.ParameterList(unused).requires_grad_(False)
    optimizer, wrapped = torch.optim.SGD(model.parameters(), lr=1e-3), DistributedDataParallel(model)
    batches = iter(DataLoader([(torch.randn(8, 8),) for _ in range(1000)], batch_size=None))

    def step():
        wrapped(*next(batches)).square().mean().backward()
        watched.time.sleep(step_seconds)
        optimizer.step()

    return step


def test_a_short_step_makes_few_calls(world, watch):
    step = trainer(watch(world_size=2), 0.001)
    for _ in range(512):
        step()
    calls = [calls_in(step) for _ in range(128)]
    assert median(calls) <= 22
    assert fmean(calls) <= 40


def test_the_calls_of_an_ordinary_step_grow_neither_with_groups_nor_with_parameters_nor_with_steps(world, watch):
    def usual_calls(step):
        return min(calls_in(step) for _ in range(8))

    watched = watch(world_size=2)
    small = trainer(watched, 0.05)
    for _ in range(64):
        small()
    early = usual_calls(small)
    del small
    gc.collect()
    for _ in range(30):
        dist.new_group()
    large = trainer(watched, 0.05, unused_tensors=300)
    for _ in range(128):
        large()
    assert usual_calls(large) <= early <= 220


@pytest.mark.parametrize("groups", [1, 30])
def test_a_collective_makes_few_calls_however_many_groups_there_are(world, watch, groups):
    watch(world_size=2)
    for _ in range(groups - 1):
        dist.new_group()
    tensor = torch.ones(8)
    dist.all_reduce(tensor)
    assert calls_in(lambda: dist.all_reduce(tensor)) <= 1
