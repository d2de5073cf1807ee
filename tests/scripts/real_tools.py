"""Plans recomputation for a chain of blocks on GPU 0, and benchmarks its step before and after."""

import torch
from support import training
from torch import nn

import rankwatch

WIDTH, BLOCKS, BATCH = 1024, 32, 8192

model = nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout()) for _ in range(BLOCKS))).cuda()
batch = torch.randn(BATCH, WIDTH, device="cuda")


def step(x):
    model.zero_grad(set_to_none=False)
    torch.manual_seed(0)
    model(x).square().mean().backward()


def measure():
    step(batch)
    resting = torch.cuda.memory_allocated()
    result = rankwatch.benchmark(step, [batch] * 12, steps=10, warmup=2)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    step(batch)
    end.record()
    end.synchronize()
    return {
        "bytes": result.fixed_peak_bytes - resting,
        "seconds": result.fixed_step_seconds,
        "device_seconds": start.elapsed_time(end) / 1e3,
        "gradients": [parameter.grad.double().sum().item() for parameter in model.parameters()],
    }


before = measure()
plan = rankwatch.plan_recompute(model, batch)
plan.apply(model)
training.save("result", [before | {"predicted": plan.baseline_bytes}, measure() | {"predicted": plan.planned_bytes}])
