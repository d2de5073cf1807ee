"""Optimizer calls with no pass between them are one step. Costs: 1 ms data, 2 forward, 4 backward, 8 each call."""

import gc
import weakref

import pytest
import torch
from support.training import BATCH, WIDTH, CostlySGD, Layer, loader, train_step

from rankwatch.schema.slot import Live

PASSES = {"data": 1, "forward": 2, "backward": 4}


def step_each_group(optimizer):
    """As ZeRO 1 and 2 do."""
    groups = optimizer.param_groups
    for group in groups:
        optimizer.param_groups = [group]
        optimizer.step()
    optimizer.param_groups = groups


def step_each_sub_group(optimizer):
    """As ZeRO 3 does."""
    held = [group["params"] for group in optimizer.param_groups]
    for shown in held:
        for parameter in shown:
            for group, own in zip(optimizer.param_groups, held, strict=True):
                group["params"] = [parameter] if own is shown else []
            optimizer.step()
    for group, own in zip(optimizer.param_groups, held, strict=True):
        group["params"] = own


@pytest.mark.parametrize(("update", "calls"), [(step_each_group, 2), (step_each_sub_group, 9)])
def test_zero_makes_one_step_with_every_groups_rate(watched, update, calls):
    model = Layer(0.002, 0.004, watched.spend)
    shards = [torch.zeros(4, requires_grad=True) for _ in range(9)]
    optimizer = CostlySGD([{"params": shards[:7]}, {"params": shards[7:], "lr": 1.0}], 0.008, watched.spend)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for step, batch in enumerate(loader(4, 0.001, watched.spend), 1):
        model(batch).sum().backward()
        update(optimizer)
        assert watched.steps == watched.live[Live.PUBLISHED] == step
        assert watched.milliseconds(step) == PASSES | {"optimizer": 8 * calls}
        assert watched.rates(step) == {("CostlySGD", 0): 0.02 / 2**step, ("CostlySGD", 1): 2 / 2**step}
        assert watched.size(step) == (BATCH, 0)
        schedule.step()
        optimizer.load_state_dict(optimizer.state_dict())  # It replaces the groups.


def two_optimizers(watched, spend):
    model = Layer(0.002, 0.004, spend)
    return model, *(CostlySGD([parameter], 0.008, spend) for parameter in model.parameters())


def test_two_optimizers_back_to_back_are_timed_in_their_own_step(watched):
    model, first, second = two_optimizers(watched, watched.spend)
    for step, batch in enumerate(loader(4, 0.001, watched.spend), 1):
        second.param_groups[0]["lr"] = float(step)
        train_step(model, first, batch)
        second.step()
        assert watched.steps == step
        assert watched.milliseconds(step) == PASSES | {"optimizer": 16}
        assert watched.rates(step) == {("CostlySGD", 0): 0.01, ("CostlySGD-2", 0): step}


def test_the_calls_of_one_step_are_timed_on_the_device(watch):
    watched = watch(gpu=True)
    model, first, second = two_optimizers(watched, watched.device.spend)
    for batch in loader(4, 0.0, watched.spend):
        train_step(model, first, batch)
        second.step()
    watched.device.item()
    watched.context.timeline.clock.device.read()
    assert watched.live[Live.PUBLISHED] == 4
    assert watched.milliseconds(2) == watched.milliseconds(4) == {"forward": 2, "backward": 4, "optimizer": 16}


@pytest.mark.parametrize("has_second", ["00100100", "11101110", "11110000"])
def test_steps_with_more_or_fewer_calls_than_usual(watched, has_second):
    model, first, second = two_optimizers(watched, watched.spend)
    for flag, batch in zip(has_second, loader(8, 0.001, watched.spend), strict=False):
        train_step(model, first, batch)
        if flag == "1":
            second.step()
    watched.context.timeline.close()
    assert watched.steps == 8
    for step, flag in enumerate(has_second, 1):
        assert watched.milliseconds(step) == PASSES | {"optimizer": 8 + 8 * int(flag)}
        assert watched.size(step) == (BATCH, 0)


@pytest.mark.parametrize("in_backward", [1, 2])
def test_optimizers_stepped_inside_backward(watched, in_backward):
    model, *optimizers = two_optimizers(watched, watched.spend)
    for optimizer in optimizers[:in_backward]:
        (parameter,) = optimizer.param_groups[0]["params"]
        parameter.register_post_accumulate_grad_hook(lambda _, optimizer=optimizer: optimizer.step())
    for step, batch in enumerate(loader(4, 0.001, watched.spend), 1):
        model(batch.requires_grad_()).sum().backward()
        for optimizer in optimizers[in_backward:]:
            optimizer.step()
        assert watched.steps == step
        assert watched.milliseconds(step) == PASSES | {"optimizer": 16}


def test_a_gan_on_zero_counts_the_first_models_steps(watched):
    models = [Layer(0.002, 0.004, watched.spend) for _ in range(2)]
    optimizers = [torch.optim.SGD([{"params": [p]} for p in model.parameters()], lr=0.1) for model in models]
    for batch in loader(5):
        for model, optimizer in zip(models, optimizers, strict=True):
            model(batch).sum().backward()
            step_each_group(optimizer)
    assert watched.steps == 5
    assert len(watched.rates(5)) == 4


def test_the_same_optimizer_twice_after_one_pass(watched):
    model, optimizer, _ = two_optimizers(watched, watched.spend)
    for batch in loader(4):
        train_step(model, optimizer, batch)
        optimizer.step()
    assert watched.steps == 4


def test_each_call_is_a_step_when_a_graph_replays_the_passes(watch):
    watched = watch(gpu=True)
    model, optimizer, _ = two_optimizers(watched, watched.device.spend)
    with watched.device.capture():
        model(torch.ones(BATCH, WIDTH)).sum().backward()
    for _ in range(6):
        watched.device.spend("replay", 0.006)
        optimizer.step()
    assert watched.steps == 6


def test_a_discarded_model_is_not_kept_alive(watched):
    model, optimizer, other = two_optimizers(watched, watched.spend)
    train_step(model, optimizer, torch.ones(BATCH, WIDTH))
    weight = weakref.ref(model.linear.weight)
    del model, optimizer, other
    gc.collect()
    assert weight() is None
