"""The C extension must leave in the slot what the Python wrappers would, and the probe must work without it."""

import gc
import os
import random
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support.jobs import python_path
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from rankwatch.probe import native
from rankwatch.probe.hooks.collective_calls import Method
from rankwatch.probe.routine import routine_of
from rankwatch.probe.traffic import ASYNCHRONOUS, BLOCKING
from rankwatch.schema.phases import OPERATIONS
from rankwatch.schema.slot import SEQUENCES_AT, Column, Live

WITHOUT_EXTENSION = """
import sys, pytest
sys.modules["rankwatch.probe.native._native"] = None
from rankwatch.probe import native
del sys.modules["rankwatch.probe.native._native"]
sys.exit(native.IS_BUILT or pytest.main(["-q", "-m", "not real_job", *sys.argv[1:]]))
"""
CALLS = (
    lambda x, **options: dist.all_reduce(x, **options),
    lambda x, **options: dist.all_reduce(x.long(), **options),
    lambda x, **options: dist.all_reduce(x.to_sparse(), **options),
    lambda x, **options: dist.broadcast(x, 0, **options),
    lambda x, **options: dist.reduce(x, 0, **options),
    lambda x, **options: dist.all_gather([x.clone()], x, **options),
    lambda x, **options: dist.all_to_all_single(x.clone(), x, **options),
    lambda x, **options: dist.gather(x, [x.clone()], **options),
    lambda x, **options: dist.scatter(x, [x.clone()], **options),
    lambda x, **options: dist.reduce_scatter(x, [x.clone()], **options),
    lambda _, **options: dist.barrier(**options),
)


class DuringCollectives(TorchDispatchMode):
    def __init__(self, action):
        super().__init__()
        self.action = action

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            self.action()
        return function(*args, **kwargs or {})


def test_the_extension_is_built():
    assert native.IS_BUILT


def run_collectives(watch, monkeypatch, *, in_c, gpu):
    watched, generator, seen = watch(world_size=2, gpu=gpu), random.Random(gpu), []
    methods = {name: each for name, each in vars(dist.ProcessGroup).items() if isinstance(each, Method)}
    assert "allreduce" in methods
    for name, method in {} if in_c else methods.items():
        monkeypatch.setattr(dist.ProcessGroup, name, method.disguised)
    weight, group = torch.ones(2, requires_grad=True), dist.new_group()
    optimizer, groups = torch.optim.SGD([weight], lr=0.1), watched.context.groups
    groups.discover()
    known = groups.known[id(group)]  # A group of one rank isn't counted, so this one passes for four.
    known.position, known.ranks, known.read_sequence = SEQUENCES_AT, 4, type(group)._get_sequence_number_for_group

    def wait():
        seen.append((OPERATIONS[int(watched.live[Live.OPERATION])], watched.live[SEQUENCES_AT]))
        watched.time.sleep(generator.randrange(1, 9) / 1e3)

    for _ in range(20):
        for call in generator.choices(CALLS, k=8):
            x, is_async = torch.ones(generator.choice((1, 7, 100_000))), generator.random() < 0.3
            with DuringCollectives(wait):
                work = call(x, group=group, async_op=is_async)
            if is_async:
                work.wait()
        weight.sum().backward()
        optimizer.step()
    watched.context.timeline.close()
    watched.probe._turn_off()
    columns = [Column.MEASURED + measurement for measurement in (BLOCKING, ASYNCHRONOUS)]
    steps = [(watched.milliseconds(n), [watched.totals(n)[column] for column in columns]) for n in range(3, 21)]
    return seen, list(watched.live[Live.SIZE : SEQUENCES_AT + 1]), steps


@pytest.mark.parametrize("gpu", [False, True])
def test_c_and_python_give_the_same_collectives(world, watch, monkeypatch, gpu):
    seen, totals, steps = run_collectives(watch, monkeypatch, in_c=True, gpu=gpu)
    expected = run_collectives(watch, monkeypatch, in_c=False, gpu=gpu)
    assert {"all_reduce", "all_to_all", "scatter", "barrier"} < {operation for operation, _ in seen}
    assert totals[-1] > 100
    assert (seen, totals, steps) == expected


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_collectives_own_exception_reaches_the_script_and_ends_the_wait(world, watch, error):
    watched = watch(world_size=2)
    dist.all_reduce(torch.ones(2))

    def fail():
        raise error("from the collective")

    with pytest.raises(error, match="from the collective"), DuringCollectives(fail):
        dist.all_reduce(torch.ones(2))
    assert not watched.live[Live.OPERATION]


def test_a_fault_in_c_turns_the_hook_off_and_the_collective_still_runs(world, watch):
    watched, out = watch(world_size=2, faults=("collectives",)), torch.zeros(2)
    dist.all_reduce(out)
    watched.context.timeline.clock.counts = None
    dist.scatter(out, [torch.ones(2)])
    assert out.tolist() == [1, 1]


def routine_job(watched):
    model = DistributedDataParallel(nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    batches = iter(DataLoader(range(10**6), batch_size=None, collate_fn=lambda _: [torch.randn(300, 2)]))

    def step():
        [x] = next(batches)
        (loss := model(x).sum()).backward()
        dist.all_reduce(x)
        watched.time.sleep(0.001)
        optimizer.step()
        return weakref.ref(x), weakref.ref(loss)

    while not (watched.context.timeline.is_routine and watched.steps > 300):
        step()
    return step


def test_the_extension_keeps_no_tensor_and_leaks_nothing(world, watch):
    watched = watch(world_size=2)
    step, routine = routine_job(watched), routine_of(watched.context)
    timeline = watched.context.timeline
    used = (timeline, timeline.batches, routine, watched.context.groups, dist.group.WORLD, routine._carrier)

    def counts():
        gc.collect()
        return sys.getallocatedblocks(), [sys.getrefcount(each) for each in used]

    blocks, references = counts()
    for _ in range(1000):
        tensors = step()
    assert timeline.is_routine and counts()[1] == references
    assert counts()[0] < blocks + 500
    step()
    assert [each() for each in tensors] == [None, None]


def test_an_exception_of_the_scripts_signal_handler_passes_through_c(world, watch):
    watched = watch(world_size=2)
    step, clock = routine_job(watched), watched.context.timeline.clock

    def handler(*_):
        raise TimeoutError

    before, now, clock.now = (
        signal.signal(signal.SIGUSR1, handler),
        clock.now,
        lambda: signal.raise_signal(signal.SIGUSR1),
    )
    try:
        with pytest.raises(TimeoutError):
            step()
    finally:
        signal.signal(signal.SIGUSR1, before)
    clock.now, steps = now, watched.steps
    step()
    assert watched.steps == steps + 1


def test_the_probe_works_without_the_extension():
    folder = Path(__file__).parent
    files = [str(folder / name) for name in ("test_traffic.py", "hooks/test_collectives.py", "timing/test_phases.py")]
    command, env = [sys.executable, "-c", WITHOUT_EXTENSION, *files], os.environ | {"PYTHONPATH": python_path()}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]
