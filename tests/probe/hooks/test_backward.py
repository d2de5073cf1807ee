"""Backward passes as Megatron runs them: straight into the engine, from a root whose data has been freed."""

import math
import threading

import pytest
import torch
from support.training import BATCH, WIDTH, CostlySGD, Layer, loader, run_engine

from rankwatch.schema.checks import CheckLive


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("by_position", [False, True])
def test_a_direct_call_of_the_engine_is_backward(watch, gpu, by_position):
    watched = watch(gpu=gpu)
    spend = watched.device.spend if gpu else watched.spend
    model = Layer(0.002, 0.004, spend)
    optimizer = CostlySGD(model.parameters(), 0.008, spend)
    for batch in loader(3, 0.0, watched.spend):
        output, gradient = model(batch), torch.ones(BATCH, WIDTH)
        if by_position:
            torch.autograd.Variable._execution_engine.run_backward((output,), (gradient,), False, False, (), True, True)
        else:
            run_engine(output, gradient)
        optimizer.step()
    if gpu:
        watched.device.item()
        watched.context.timeline.clock.device.read()
    assert watched.milliseconds(3) == {"forward": 2, "backward": 4, "optimizer": 8}
    assert watched.size(3) == (BATCH, 0)


@pytest.mark.parametrize("freed", [False, True])
def test_what_is_left_in_a_freed_loss_is_no_nan(watched, freed):
    model = Layer(spend=watched.spend)
    loss = model(torch.ones(BATCH, WIDTH)).sum()
    loss.data = torch.full((1,) if freed else (), math.nan)
    run_engine(loss, torch.ones_like(loss))
    assert watched.live[CheckLive.NONFINITE_STEP] == (0 if freed else 1)


class Recomputed(torch.autograd.Function):
    """Recomputes in a nested pass. The engine runs one that is nested this deep on a thread of its own."""

    DEPTH = 65

    @staticmethod
    def forward(ctx, x, depth, threads):
        ctx.depth, ctx.threads = depth, threads
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.threads.add(threading.get_ident())
        if ctx.depth:
            with torch.enable_grad():
                inner = Recomputed.apply(torch.ones(1, requires_grad=True), ctx.depth - 1, ctx.threads)
            inner.backward()
        return gradient, None, None


@pytest.mark.parametrize("outer", ["direct", "part of forward"])
def test_a_nested_pass_on_autograds_thread_is_not_the_training_thread(watch, outer):
    watched = watch(gpu=True)
    threads, x = set(), torch.ones(1, requires_grad=True)
    output = Recomputed.apply(x, Recomputed.DEPTH, threads)
    if outer == "direct":
        run_engine(output, torch.ones(1))
    else:
        torch.autograd.grad(output, x, create_graph=True)
    assert len(threads) == 2
    timeline = watched.context.timeline
    assert (timeline.thread, timeline.passes) == (threading.get_ident(), int(outer == "direct"))


def role_of(watched, schedule):
    """The role after one step of receives, sends, and backward passes from a gradient (B) or from a loss (L)."""
    watched.context.reset()
    weights = torch.ones(WIDTH, requires_grad=True)  # Flat, so that shapes tell no stage from another.
    optimizer = torch.optim.SGD([weights], lr=0.1)
    for action in schedule:
        if action in "rs":
            watched.context.topology.see_transfer("recv" if action == "r" else "send")
        else:
            output = (weights * 2).sum() if action == "L" else weights * 2
            run_engine(output, torch.ones_like(output))
    watched.context.joined = True
    optimizer.step()
    return watched.context.info.role


@pytest.mark.parametrize(
    "stages",
    [
        ("ssssrBrBrBrB", "rsrsrsrBsrsrBsrBsrBs", "rsrsrBsrsrBsrsrBsrBs", "rLsrLsrLsrLs"),
        ("ssrsrsrBsrBs", "rsrsrsrBsrBs", "rsrsrBsrsrBs", "rsrsrLsrLsrB"),
        ("ssrLrL", "rsrsrLsrLs", "rsrsrLsrLs", "rLsrLs"),
    ],
    ids=["1F1B", "interleaved", "a surrogate loss on every stage"],
)
def test_the_last_stage_is_told_from_the_middle_ones(watched, stages):
    first, second, third, last = (role_of(watched, schedule) for schedule in stages)
    assert second == third
    assert len({first, second, last}) == 3
