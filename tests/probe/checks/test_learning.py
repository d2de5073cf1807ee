"""`not_learning` and its innocent twins, through the real hooks. The limits are lowered to keep the runs short."""

import copy

import pytest
import torch
from support.fake_ranks import SPEED_KINDS, STEP_SECONDS, WIDTH, ddp, net, sgd
from support.versions import needs_fsdp2_on_the_cpu
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from rankwatch.probe.checks import skipped_steps, stale_optimizer, zero_rate

STEPS = 26


@pytest.fixture(autouse=True)
def _short_limits(monkeypatch):
    monkeypatch.setattr(zero_rate, "MIN_STEPS", 8)
    monkeypatch.setattr(zero_rate, "WARM_UP_STEPS", 14)
    monkeypatch.setattr(skipped_steps, "MIN_SKIPS", 8)
    monkeypatch.setattr(skipped_steps, "LOOK_CALLS", 4)
    monkeypatch.setattr(skipped_steps, "SPARE_PASSES", 4)
    monkeypatch.setattr(stale_optimizer, "MIN_STEPS", 6)


def causes(findings):
    assert {finding.kind.value for finding in findings} <= {"not_learning", "work_changed"}
    return [finding.cause for finding in findings if finding.kind.value == "not_learning"]


# Rates


def scheduled(*rates_of, frozen=()):
    def script(rank):
        model = net(len(rates_of))
        for index in frozen:
            model[index].requires_grad_(False)
        optimizer = torch.optim.SGD([{"params": layer.parameters()} for layer in model], lr=1.0)
        for step, batch in enumerate(rank.batches(STEPS), 1):
            for group, rate_of in zip(optimizer.param_groups, rates_of, strict=True):
                group["lr"] = rate_of(step)
            rank.train(model, optimizer, batch)

    return script


@pytest.mark.parametrize(
    ("script", "step"),
    [
        (scheduled(lambda step: max(0.0, 0.01 * (1 - step / 5))), 5),
        (scheduled(lambda step: torch.tensor(0.01 * (step < 5))), 5),
        (scheduled(lambda step: 0.3 * 0.1**step), 9),
        (scheduled(lambda _: 0), 1),
        (scheduled(lambda _: 0.01, lambda step: 0.01 * (step < 5), frozen=[0]), 5),
    ],
    ids=["ends early", "a tensor", "decays by the batch", "never rises", "only a frozen group has a rate"],
)
def test_a_rate_that_is_zero_for_good(run, script, step):
    (finding,) = run(script, ranks=1)
    assert (finding.cause, finding.severity.value, finding.ranks, finding.step) == ("zero_rate", "critical", (), step)


@pytest.mark.parametrize(
    "script",
    [
        scheduled(lambda step: 0.001 * (step // 12)),
        scheduled(lambda step: max(0.0, 0.01 * (1 - step / 20))),
        scheduled(lambda step: 0.01 * (step % 4)),
        scheduled(lambda _: 0.0, lambda _: 0.01),
        scheduled(lambda _: 1e-10),
    ],
    ids=["a warm-up by epochs", "the end of a decay", "cycles", "a part at rate 0", "tiny all along"],
)
def test_rates_that_are_rightly_zero(run, script):
    assert causes(run(script, ranks=1)) == []


def test_a_rate_that_returns_resolves_the_finding(run):
    (finding,) = run(scheduled(lambda step: 0.01 * (not 3 <= step < 20)), ranks=1)
    assert (finding.cause, finding.state.value) == ("zero_rate", "resolved")


def test_a_zero_rate_on_one_rank_is_only_a_mismatch(run):
    def script(rank):
        model = ddp()
        optimizer = sgd(model)
        for step, batch in enumerate(rank.batches()):
            optimizer.param_groups[0]["lr"] = 0.01 * (step < 4 or rank.number == 0)
            rank.train(model, optimizer, batch)

    assert [(finding.kind.value, finding.ranks) for finding in run(script)] == [("lr_mismatch", (1,))]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(("retired", "found"), [(False, []), (True, ["zero_rate"])])
def test_only_optimizers_that_are_in_use_count(run, monkeypatch, ranks, retired, found):
    monkeypatch.setattr("rankwatch.probe.checks.optimizers.IN_USE_STEPS", 3)

    def script(rank):
        first, second = net(1), net(1)
        main, other = torch.optim.Adam(first.parameters(), lr=0.0), sgd(second)
        for step, batch in enumerate(rank.batches()):
            second(first(batch)).sum().backward()
            main.step()
            if step < 2 or not retired:
                other.step()
            rank.tick()

    assert causes(run(script, ranks=ranks)) == found


# Skipped steps


def overflowing(is_bad, *, fused=False, scaler_of=None, passes=1, scale=64.0):
    """The loss is always finite. In a bad step, its gradient isn't."""

    def script(rank):
        model, batches = net(), iter(rank.batches(STEPS * passes))
        optimizer, kept = torch.optim.Adam(model.parameters(), fused=fused), torch.amp.GradScaler("cpu", scale)
        for step in range(1, STEPS + 1):
            scaler = scaler_of(kept) if scaler_of else None
            optimizer.zero_grad()
            for _ in range(passes):
                output = model(next(batches))
                loss = (output.square() * (not is_bad(step))).sum().sqrt()
                (scaler.scale(loss) if scaler else loss).backward()
            if scaler:
                scaler.step(optimizer)
                scaler.update()
            elif model[0].weight.grad.isfinite().all():
                optimizer.step()
            rank.tick()

    return script


def kept(scaler):
    return scaler


@pytest.mark.parametrize(
    ("options", "first", "gpu"),
    [
        ({"scaler_of": kept}, 1, False),
        ({"scaler_of": kept}, 6, True),
        ({"scaler_of": kept, "fused": True}, 6, True),
        ({}, 1, False),
        ({"passes": 2}, 6, True),
    ],
)
def test_every_update_is_skipped(run, options, first, gpu):
    assert causes(run(overflowing(lambda step: step >= first, **options), ranks=1, gpu=gpu)) == ["skipped_steps"]


def test_a_scaler_that_is_built_anew_in_each_step_is_told_so(run):
    script = overflowing(lambda _: True, scaler_of=lambda _: torch.amp.GradScaler("cpu"))
    (finding,) = run(script, ranks=1)
    assert finding.evidence["loss_scale"] == 65536 and "Build the GradScaler once" in finding.advice


@pytest.mark.parametrize("options", [{"scaler_of": kept}, {"scaler_of": kept, "fused": True}, {}, {"passes": 12}])
def test_a_few_skips_at_the_start_and_now_and_then(run, options):
    assert causes(run(overflowing(lambda step: step < 7 or step % 4 == 1, **options), ranks=1)) == []


def test_a_scaler_that_begins_far_too_high_may_skip_until_it_has_found_its_scale(run):
    assert causes(run(overflowing(lambda step: step < 20, scaler_of=kept, scale=2.0**32), ranks=1)) == []


def test_skips_that_end_resolve_the_finding(run):
    (finding,) = run(overflowing(lambda step: step < 15, scaler_of=kept), ranks=1)
    assert (finding.cause, finding.state.value) == ("skipped_steps", "resolved")


def test_many_backward_passes_after_training_are_no_skips(run):
    def script(rank):
        model = net()
        optimizer = sgd(model)
        for step, batch in enumerate(rank.batches(60)):
            if step < 3:
                rank.train(model, optimizer, batch)
            else:
                model.zero_grad()
                model(batch).sum().backward()

    assert causes(run(script, ranks=1)) == []


def test_a_scaler_is_not_read_before_the_device_has_finished(run):
    def script(rank):
        rank.watched.device.spend("forward", (STEPS + 5) * STEP_SECONDS)
        overflowing(lambda _: True, scaler_of=kept, fused=True)(rank)

    assert causes(run(script, ranks=1, gpu=True)) == []


# Optimizers that were left behind


def changed(change, at=0, clears_model=False):
    """`change` gets the model and its optimizer, and returns the model to train from then on."""

    def script(rank):
        model = first = net(3)
        optimizer = torch.optim.AdamW(model.parameters())
        for step, batch in enumerate(rank.batches(STEPS)):
            if step == at:
                model = change(first, optimizer)
            (model if clears_model else optimizer).zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            rank.tick()

    return script


def assigned(model, _optimizer):
    model.load_state_dict(net(3).state_dict(), assign=True)
    return model


def new_head(model, _optimizer):
    model[2] = nn.Linear(WIDTH, 7)
    return model


def adapters(model, _optimizer):
    return model.requires_grad_(False).append(nn.Linear(WIDTH, WIDTH, bias=False))


@pytest.mark.parametrize(
    ("script", "parameter", "says"),
    [
        (changed(assigned), "2.weight", "only parameters"),
        (changed(assigned, at=5, clears_model=True), "2.weight", "only parameters"),
        (changed(lambda *_: net(3), at=5, clears_model=True), "2.weight", "only parameters"),
        (changed(lambda model, _: copy.deepcopy(model)), "2.weight", "only parameters"),
        (changed(new_head), "2.weight", "some parameters"),
        (changed(new_head, at=5, clears_model=True), "2.weight", "some parameters"),
        (changed(adapters), "3.weight", "only parameters"),
    ],
    ids=["assigned", "assigned late", "built again", "copied", "a new head", "a new head late", "adapters"],
)
def test_an_optimizer_that_was_left_behind(run, script, parameter, says):
    (finding,) = (each for each in run(script, ranks=1) if each.kind.value != "work_changed")
    assert (finding.cause, finding.evidence["parameter"]) == ("stale_optimizer", parameter) and says in finding.summary


@needs_fsdp2_on_the_cpu
def test_an_optimizer_from_before_fsdp(run):
    def script(rank):
        mesh = init_device_mesh("cpu", (2,), mesh_dim_names=(f"stale{rank.number}",))
        changed(lambda model, _: fully_shard(model, mesh=mesh))(rank)

    findings = run(script, ignore=SPEED_KINDS + ",nonfinite")  # Nothing is really gathered.
    assert causes(findings) == ["stale_optimizer"] and findings[0].ranks == ()


def test_the_one_rank_that_loaded_a_checkpoint_is_named(run):
    findings = run(lambda rank: changed(assigned if rank.number else lambda model, _: model)(rank), gpu=True)
    assert [(finding.cause, finding.ranks) for finding in findings] == [("stale_optimizer", (1,))]


def head_in_a_new_group(model, optimizer):
    optimizer.add_param_group({"params": new_head(model, optimizer)[2].parameters()})
    return model


class Distilled(nn.Module):
    """Its teacher gets gradients and is in no optimizer. A part of its student is never used."""

    def __init__(self, student, _optimizer):
        super().__init__()
        self.models = [student, net(2)]

    def forward(self, x):
        student, teacher = self.models
        return student[1](student[0](x)) - teacher(x)


class Probed(Distilled):
    def forward(self, x):
        head, backbone = self.models
        return head(backbone(x))


@pytest.mark.parametrize("change", [head_in_a_new_group, Distilled, Probed])
def test_weights_that_rightly_stay_put(run, change):
    assert causes(run(changed(change), ranks=1)) == []


def test_a_gan_with_an_average_copy_and_a_generator_that_starts_late(run):
    def script(rank):
        generator, critic = net(), net()
        average, optimizers = copy.deepcopy(generator), (sgd(critic), sgd(generator))
        for step, batch in enumerate(rank.batches(STEPS)):
            rank.train(lambda x: critic(x) - critic(generator(torch.randn_like(x))), optimizers[0], batch)
            if step > 18:
                rank.train(lambda x: critic(generator(x)), optimizers[1], torch.randn_like(batch))
            average.load_state_dict(generator.state_dict())

    assert causes(run(script, ranks=1)) == []


def test_master_weights_train_the_model_by_other_means(run):
    def script(rank):
        model = net()
        masters = [parameter.detach().clone() for parameter in model.parameters()]
        optimizer = torch.optim.SGD(masters, lr=0.01)
        for batch in rank.batches(STEPS):
            model.zero_grad()
            model(batch).square().mean().backward()
            for master, parameter in zip(masters, model.parameters(), strict=True):
                master.grad = parameter.grad.clone()
            optimizer.step()
            for master, parameter in zip(masters, model.parameters(), strict=True):
                parameter.data.copy_(master)
            rank.tick()

    assert causes(run(script, ranks=1)) == []
