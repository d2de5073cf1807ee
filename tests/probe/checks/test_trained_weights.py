"""`weight_divergence` for parameters that begin to train after the model was wrapped, and for small groups."""

import pytest
import torch
import torch.distributed as dist
from support.fake_ranks import SPEED_KINDS, WIDTH, ddp, net, sgd
from support.versions import needs_fsdp2_on_the_cpu
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def verdicts(findings):
    return [
        (finding.cause, finding.severity.value, finding.evidence.get("parameter"))
        for finding in findings
        if finding.severity.value != "info"
    ]


def changing(change, wraps_again=False):
    """The first layer is frozen at first. `change` may return a head to apply after the wrapper."""

    def script(rank):
        module = net()
        module[0].requires_grad_(False)
        model, optimizer, head = ddp(module), sgd(module), None
        for step, batch in enumerate(rank.batches(22)):
            if step == 4:
                head = change(module, optimizer)
                if wraps_again:
                    del model
                    model = ddp(module)
            optimizer.zero_grad()
            (head or torch.clone)(model(batch)).square().mean().backward()
            optimizer.step()
            rank.tick()

    return script


def unfreeze(module, _optimizer):
    module.requires_grad_(True)


def add_layer(module, optimizer):
    optimizer.add_param_group({"params": module.append(nn.Linear(WIDTH, WIDTH))[2].parameters()})


def add_head(_module, optimizer):
    head = nn.Linear(WIDTH, 2)
    optimizer.add_param_group({"params": head.parameters()})
    return head


@pytest.mark.parametrize(
    ("change", "gpu", "found"),
    [
        (unfreeze, False, ("unfrozen_after_wrapping", "critical", "0.weight")),
        (add_layer, False, ("added_after_wrapping", "warning", "2.weight")),
        (add_head, True, ("outside_wrapper", "warning", "Linear.weight")),
    ],
)
def test_a_parameter_that_begins_to_train_later_is_named_with_the_reason(run, change, gpu, found):
    findings = run(changing(change), gpu=gpu)
    assert verdicts(findings) == [found]
    assert any("DDP" in dict(finding.details).get("reason", "") for finding in findings)


@pytest.mark.parametrize(("change", "name"), [(unfreeze, "0.weight"), (add_layer, "2.weight")])
def test_wrapping_again_is_right(run, change, name):
    assert verdicts(run(changing(change, wraps_again=True))) == []
    assert name in run.job.check_results.compared


def test_a_second_model_that_starts_late(run):
    def script(rank):
        model, critic = ddp(), nn.Sequential(nn.Tanh(), nn.Linear(WIDTH, 1))
        optimizers = sgd(model), sgd(critic)
        for step, batch in enumerate(rank.batches(22)):
            optimizers[1].zero_grad()
            critic(model(batch)).square().mean().backward()
            for optimizer in optimizers[: 1 + (step > 3)]:
                optimizer.step()
            rank.tick()

    assert verdicts(run(script)) == [("outside_wrapper", "warning", "1.weight")]


@needs_fsdp2_on_the_cpu
def test_a_head_that_fsdp_was_not_given(run):
    def script(rank):
        model = net()
        fully_shard(model[1], mesh=init_device_mesh("cpu", (2,), mesh_dim_names=(f"head{rank.number}",)))
        optimizer = sgd(model)
        for batch in rank.batches(18):
            optimizer.zero_grad()
            model[1](batch).sum().backward()
            rank.train(model[0], optimizer, batch)

    findings = run(script, ignore=SPEED_KINDS + ",nonfinite")  # Nothing is really gathered.
    assert verdicts(findings) == [("outside_wrapper", "warning", "0.weight")]


def in_pairs(seed_of=lambda pair: 0, data_of=lambda number: number):
    """Four ranks, of which DDP joins each two."""

    def script(rank):
        pair = rank.number // 2
        group = [dist.new_group([0, 1]), dist.new_group([2, 3])][pair]
        torch.manual_seed(seed_of(pair))
        model = ddp(net(1), process_group=group)
        optimizer = sgd(model)
        for batch in rank.batches(16, seed=data_of(rank.number)):
            rank.train(model, optimizer, batch)
            model.module[0].weight.data += 0.01 * pair  # What each pair's own gradients would do.

    return script


def test_groups_that_began_equal_and_drift_apart(run):
    (finding,) = run(in_pairs(), ranks=4)
    assert (finding.cause, finding.ranks, dict(finding.details)["groups"]) == (
        "small_group",
        (),
        "ranks 0-1; ranks 2-3",
    )


@pytest.mark.parametrize(
    ("script", "settings"),
    [
        (in_pairs(seed_of=lambda pair: pair), {}),
        (in_pairs(data_of=lambda number: number % 2), {}),
        (in_pairs(), {"layout": "tp=2,dp=2"}),
    ],
    ids=["shards that began unequal", "shards that share their batches", "a stated layout"],
)
def test_groups_that_rightly_differ(run, script, settings):
    assert run(script, ranks=4, **settings) == []
