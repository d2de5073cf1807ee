"""The agent must recognise the probe's wrappers in a sampled stack. These stacks are those of real calls."""

import sys
from collections import Counter
from itertools import dropwhile
from traceback import walk_stack

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from rankwatch.agent.collectors import activities, stacks
from rankwatch.base.frames import Frame, TrainingLoop
from rankwatch.schema.script_facts import Activity

CALLERS = ("/rankwatch/probe/", "/distributed_c10d.py")  # The C extension has no frame, so its caller comes first.


def stack_of_native_call():
    """The stack that py-spy would see while the native code that has called back into Python runs."""
    frames = (Frame(each.f_code.co_filename, line, each.f_code.co_name) for each, line in walk_stack(sys._getframe()))
    return tuple(dropwhile(lambda frame: not any(part in frame.file for part in CALLERS), frames))


def activity_of(frames):
    [(_, activity)] = activities.classify(Counter([frames]), TrainingLoop())
    return activity


@pytest.mark.parametrize("collective", [dist.all_reduce, lambda tensor: dist.broadcast(tensor, 0)])
def test_a_collective_is_waiting(world, watch, collective):
    watch(world_size=2)
    tensor, seen = torch.ones(2), []

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(stack_of_native_call())
            return function(*args, **kwargs)

    with Mode():
        collective(tensor)
    assert stacks.waits_for_ranks(seen[0])
    assert activity_of(seen[0]) is Activity.WAITING


def test_a_backward_pass_is_training_on_either_path(watch):
    watched, weight, seen = watch(), torch.ones(2, requires_grad=True), set()
    weight.register_hook(lambda _: seen.add(stack_of_native_call()))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for [x] in DataLoader([(torch.ones(2),)] * 400, 2):
        (weight * x).sum().backward()
        watched.time.sleep(0.001)
        optimizer.step()
    assert {frames[0].file.rpartition("/")[2] for frames in seen} == {"guard.py", "routine.py"}
    assert not any(map(stacks.waits_for_ranks, seen))
    assert set(map(activity_of, seen)) == {Activity.TRAINING}


def test_writing_safetensors_is_not_waiting(watch, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(safetensors.torch, "serialize_file", lambda *_, **__: seen.append(stack_of_native_call()))
    watch()
    safetensors.torch.save_file({"weight": torch.ones(2)}, tmp_path / "model.safetensors")
    assert seen[0][0].file.endswith("/guard.py")
    assert not stacks.waits_for_ranks(seen[0])
