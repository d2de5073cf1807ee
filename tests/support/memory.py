"""Measures memory at the CPU allocator, by other means than the planner's."""

from itertools import accumulate

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return x + torch.tanh(self.linear(x))


def residual_chain(blocks, width):
    return nn.Sequential(*(Residual(width) for _ in range(blocks)))


def measured_peak(model, step):
    """The most bytes that `step()` has allocated at once, with the gradients in place beforehand."""
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
