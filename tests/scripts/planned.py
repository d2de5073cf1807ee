"""Trains with and without recomputation under each wrapper, benchmarks on a made-up clock, and runs the example."""

import copy
import runpy
import sys

import torch
import torch.distributed as dist
from support.memory import measured_peak
from support.training import save
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import rankwatch
from rankwatch.planning import timing
from rankwatch.planning.blocks import Block, install


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 8))

    def forward(self, x):
        return x + self.body(x)


def shard(model, **options):
    for layer in model:
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def shard_in_bfloat16(model):
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.bfloat16())  # The CPU's batch norm takes one type.
    return shard(model, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))


def train(model):
    torch.manual_seed(rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step():
        model(torch.randn(1024, 8)).square().mean().backward()
        optimizer.step()

    step()
    peak = measured_peak(model, step)
    state = {name: getattr(value, "to_local", value.clone)() for name, value in model.state_dict().items()}
    return state, peak


def compare(planned, plain):
    (state, peak), (plain_state, plain_peak) = train(planned), train(plain)
    same = list(state) == list(plain_state) and all(state[name].equal(plain_state[name]) for name in state)
    return {"same": same, "peak_ratio": peak / plain_peak}


def fresh():
    return copy.deepcopy(model)


def across_units():
    """A segment that begins inside one FSDP unit and ends inside the next, whose weights are never there together."""
    chain = nn.Sequential(*(layer.body for layer in fresh()))
    plain = copy.deepcopy(chain)
    leaves = [Block(name, type(module).__name__) for name, module in chain.named_modules() if "." in name]
    install(chain, (leaves,))
    return compare(shard(chain), shard(plain))


def rates(loader, **options):
    """Rank 0's steps take 1 s, and rank 1's 2 s."""
    now = [0.0]
    timing.perf_counter, real = lambda: now[0], timing.perf_counter
    result = rankwatch.benchmark(lambda _: now.append(now.pop() + 1 + rank), loader, steps=2, warmup=0, **options)
    timing.perf_counter = real
    return [result.loader_samples_per_second, result.fixed_samples_per_second]


dist.init_process_group("gloo")
rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
torch.manual_seed(0)
model = nn.Sequential(*(Layer() for _ in range(9)))
plan = rankwatch.plan_recompute(DistributedDataParallel(fresh()), torch.randn(1024, 8))
results = {"longest": max(map(len, plan.segments)), "across_units": across_units()}
for name, wrap in (("ddp", DistributedDataParallel), ("fsdp", shard), ("fsdp_bfloat16", shard_in_bfloat16)):
    results[f"{name}_then_plan"] = compare(plan.apply(wrap(fresh())), wrap(fresh()))
results["plan_then_fsdp"] = compare(shard(plan.apply(fresh())), shard(fresh()))
try:
    rankwatch.plan_recompute(shard(fresh()), torch.randn(1024, 8))
except rankwatch.PlanError as error:
    results["sharded"] = str(error)

data = range(64)
results["rates"] = {
    "data_parallel": rates(DataLoader(data, 4, sampler=DistributedSampler(data))),
    "one_replica": rates(DataLoader(data, 4, sampler=DistributedSampler(data, num_replicas=1, rank=0))),
    "stated": rates(DataLoader(data, 4), replicas=1),
}
save(f"rank-{rank}", results)

# The example shares this job, since a launch costs more than it does.
dist.init_process_group = lambda backend: None
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
