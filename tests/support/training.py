"""The pieces that test scripts train with."""

import hashlib
import json
import os
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

WIDTH, BATCH = 16, 8
slept = Counter()  # What each planted sleep really took, which on a busy machine is more than was asked.


def sleep(phase, seconds):
    started = time.monotonic()
    time.sleep(seconds)
    slept[phase] += time.monotonic() - started


def gpu_spinner():
    """A `spend` that runs a kernel of that length on the current GPU and stream."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(3):  # The first rounds bring the clock up.
        start.record()
        torch.cuda._sleep(10**8)
        end.record()
        end.synchronize()
    cycles_per_second = 10**8 / (start.elapsed_time(end) / 1e3)
    return lambda _phase, seconds: torch.cuda._sleep(int(seconds * cycles_per_second))


class _Cost(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer = layer
        layer.spend("forward", layer.forward_seconds)
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.layer.spend("backward", ctx.layer.backward_seconds)
        return gradient, None


class Layer(nn.Module):
    """Spends time where a real layer would compute, so that several ranks fit on two cores."""

    def __init__(self, forward_seconds=0.0, backward_seconds=0.0, spend=sleep):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.forward_seconds, self.backward_seconds, self.spend = forward_seconds, backward_seconds, spend

    def forward(self, x):
        return _Cost.apply(self.linear(x).tanh(), self)


class CostlySGD(torch.optim.SGD):
    def __init__(self, parameters, seconds, spend=sleep):
        super().__init__(parameters, lr=0.01)
        self.seconds, self.spend = seconds, spend

    def step(self, closure=None):
        loss = super().step(closure)
        self.spend("optimizer", self.seconds)
        return loss


class Batches(Dataset):
    def __init__(self, count=10**6, seconds=0.0, spend=sleep, seed=0):
        self.count, self.seconds, self.spend, self.seed = count, seconds, spend, seed

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.spend("data", self.seconds)
        return torch.randn(BATCH, WIDTH, generator=torch.Generator().manual_seed(self.seed * 10**6 + index))


def loader(*arguments, workers=0, **keywords):
    return DataLoader(Batches(*arguments, **keywords), batch_size=None, num_workers=workers)


def train_step(model, optimizer, batch):
    loss = model(batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def run_engine(output, gradient):
    """A backward pass as Megatron starts it, without `torch.autograd.backward`."""
    torch.autograd.Variable._execution_engine.run_backward(
        tensors=(output,),
        grad_tensors=(gradient,),
        keep_graph=False,
        create_graph=False,
        inputs=(),
        allow_unreachable=True,
        accumulate_grad=True,
    )


def join(backend="gloo"):
    dist.init_process_group(backend)
    torch.manual_seed(0)
    return dist.get_rank()


def signalled(name):
    return Path(os.environ["TEST_JOB"], name).exists()


def all_see(name):
    """Whether the test has given a signal, with the same answer on every rank."""
    seen = torch.tensor(int(signalled(name)))
    if dist.is_initialized():
        dist.all_reduce(seen)
    return bool(seen)


def hold(name):
    """Wait for a signal. The loop calls none of our functions, so a stack dump always finds the rank in this one."""
    signal = Path(os.environ["TEST_JOB"], name)
    while not signal.exists():
        time.sleep(0.05)


def save(name, content):
    draft = Path(os.environ["TEST_JOB"], f"{name}.draft-{os.getpid()}")
    draft.write_text(json.dumps(content))
    draft.replace(draft.with_suffix(".json"))


def fingerprint(model):
    return hashlib.sha256(repr([value.tolist() for value in model.state_dict().values()]).encode()).hexdigest()
