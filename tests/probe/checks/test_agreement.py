"""The real hooks, slot, reader and detectors on real DDP, FSDP and DTensor. The ranks take turns in this process."""

from itertools import islice

import pytest
import torch
import torch.distributed as dist
from support.fake_ranks import HANG_TIMEOUT, LONG, SPEED_KINDS, STEP_SECONDS, WIDTH, ddp, gist, net, sgd
from support.versions import needs_fsdp2_on_the_cpu
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import rankwatch
from rankwatch.probe.checks import checks
from rankwatch.schema.checks import Topic
from rankwatch.schema.settings import read_settings


def test_a_healthy_job_with_two_models_of_one_design_and_zero_is_compared_and_silent(run):
    def script(rank):
        critic, generator = ddp(), ddp()
        optimizers = sgd(critic), ZeroRedundancyOptimizer(generator.parameters(), torch.optim.SGD, lr=0.0)
        for step, batch in enumerate(rank.batches(40)):
            rank.train(critic, optimizers[0], batch)
            if step % 4 == 0:
                rank.train(generator, optimizers[1], torch.randn(8, WIDTH))  # The same noise on every rank.

    assert run(script) == []
    assert len({check.key for check in run.ranks[0].reports[-4].checks if check.topic is Topic.WEIGHT}) == 8
    assert run.job.check_results.compared == {"0.weight", "0.bias", "1.weight", "1.bias"}
    assert len(run.job.check_results.rounds[-1].batches) == 2


# Weights


@pytest.mark.parametrize("gpu", [False, True])
def test_one_changed_value_in_a_deep_model_names_its_rank_and_parameter(run, gpu):
    def script(rank):
        model = ddp(net(9))
        optimizer = sgd(model)
        for step, batch in enumerate(rank.batches(), 1):
            if step == 3 and rank.number == 1:
                model.module[7].bias.data[2] += 1e-3
            rank.train(model, optimizer, batch)

    findings = run(script, ranks=3, gpu=gpu)
    assert gist(findings) == [("weight_divergence", "critical", (1,))]
    assert findings[0].summary == "7.bias differs between rank 1 and ranks 0, 2, first seen at step 3"
    assert findings[0].evidence["parameters"] == ["7.bias"] and len(run.job.check_results.compared) == 18


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_loop_that_bypasses_ddp_blames_no_rank(run, by_hand):
    def script(rank):
        model = ddp()
        optimizer = None if by_hand else sgd(model)
        for batch in rank.batches():
            if not by_hand:
                rank.train(model.module, optimizer, batch)
                continue
            with model.no_sync():
                model(batch).sum().backward()
            model.module[0].bias.data -= 0.01 * batch.mean()
            rankwatch.step()
            rank.tick()

    (finding,) = run(script)
    assert (finding.kind.value, finding.ranks, finding.step) == ("weight_divergence", (), 1)


def with_head(make_head, prepare=lambda rank, model, head: None):
    def script(rank):
        model, head = ddp(), make_head(rank)
        optimizer = sgd(model, head)
        prepare(rank, model, head)
        for batch in rank.batches():
            rank.train(lambda x: head(model(x)), optimizer, batch)

    return script


@pytest.mark.parametrize("head", [lambda _: nn.Linear(WIDTH, 1), lambda _: nn.PReLU()], ids=["random", "constant"])
def test_one_small_layer_outside_ddp_is_a_warning(run, head):
    findings = run(with_head(head))
    assert gist(findings) == [("weight_divergence", "warning", ())]
    assert findings[0].evidence["parameter"] in ("Linear.weight", "PReLU.weight")


def test_a_user_can_exempt_a_parameter(run):
    assert run(with_head(lambda _: nn.Linear(WIDTH, 1)), exempt_weights="Linear.*") == []
    assert "0.weight" in run.job.check_results.compared


def own_expert(rank):
    torch.manual_seed(rank.number + 1)
    expert = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH))  # The norm begins the same everywhere.
    nn.init.zeros_(expert[0].bias)
    return expert


def marked_shard(_rank):
    shard = nn.Linear(WIDTH, WIDTH, bias=False)
    shard.weight.tensor_model_parallel = True
    return shard


def exchange(_rank, _model, _head):
    dist.all_to_all_single(torch.zeros(2), torch.zeros(2))


@pytest.mark.parametrize(
    "script",
    [with_head(own_expert), with_head(marked_shard), with_head(lambda _: net(1), exchange)],
    ids=["expert", "shard", "experts that began equal"],
)
def test_experts_and_hand_made_shards_may_differ(run, script):
    assert run(script) == []
    assert "1.weight" in run.job.check_results.compared


def test_flat_shards_of_a_sharded_optimizer_may_differ_beside_a_ddp_model(run):
    def script(rank):
        model, shard = ddp(), torch.zeros(WIDTH, requires_grad=True)  # Biases, which begin equal on every rank.
        optimizer = torch.optim.SGD([shard], lr=0.1)
        for batch in rank.batches():
            (model(batch).sum() + (shard * batch).sum()).backward()
            optimizer.step()
            rank.tick()

    assert run(script) == []


def test_a_model_that_was_built_before_init_is_found(run):
    def script(rank):
        rank.watched.probe._turn_off()
        model = ddp()
        for hook in rank.watched.probe.hooks:
            hook.on = True
        rank.watched.context.checks.configure(read_settings({}, {}))
        optimizer = sgd(model)
        for batch in rank.batches():
            rank.train(model.module, optimizer, batch)

    assert run(script)[0].evidence["parameter"] == "0.weight"


def test_what_ddp_is_told_to_ignore_may_differ(run):
    def script(rank):
        module = net()
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["1.weight", "1.bias"])
        model = ddp(module)
        optimizer = sgd(model)
        for batch in rank.batches():
            rank.train(model, optimizer, batch)

    assert run(script) == []
    assert run.job.check_results.compared == {"0.weight", "0.bias"}


@pytest.mark.parametrize("how", ["by hand", "averager"])
def test_periodic_averaging_is_no_fault(run, how):
    def script(rank):
        model = ddp()
        optimizer = sgd(model)
        averager = PeriodicModelAverager(1000, 1000) if how == "averager" else None
        for step, batch in enumerate(rank.batches(), 1):
            with model.no_sync():
                rank.train(model, optimizer, batch)
            if averager:
                averager.average_parameters(model.parameters())
            elif step % HANG_TIMEOUT == 0:
                dist.all_reduce(nn.utils.parameters_to_vector(model.parameters()).detach())

    assert run(script) == []


@pytest.mark.parametrize(("placement", "found"), [(Replicate(), ["weight_divergence"]), (Shard(0), [])])
def test_a_dtensor_is_compared_only_where_it_is_replicated(run, placement, found):
    def script(rank):
        mesh = init_device_mesh("cpu", (2,))
        weight = nn.Parameter(DTensor.from_local(torch.ones(WIDTH, 2), mesh, [placement]))
        optimizer = torch.optim.SGD([weight], lr=0.01)
        weight._local_tensor.data += rank.number
        for _ in range(LONG):
            optimizer.step()
            rank.tick()

    assert [finding.kind.value for finding in run(script)] == found


def test_hsdp_compares_each_shard_with_its_replica(run):
    def script(rank):
        model = net(1)
        names = "replicate", f"shard{rank.number}"  # Torch would take an equal mesh from the last rank's caches.
        fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=names))
        model[0].bias._local_tensor.data += rank.number == 3
        optimizer = sgd(model)
        for _ in range(LONG):
            optimizer.step()
            rank.tick()

    (finding,) = run(script, ranks=4)
    assert finding.summary == "0.bias differs among ranks 1, 3, first seen at step 1"


def test_a_wrong_rate_is_one_finding_with_the_effective_rate(run):
    def script(rank):
        model = ddp()
        optimizer = sgd(model)
        batches = iter(rank.batches(2 * LONG + 16))
        for step in range(1, LONG + 9):
            optimizer.param_groups[0]["lr"] = torch.tensor(0.005 if rank.number == 0 and step >= 5 else 0.01)
            with model.no_sync():
                model(next(batches)).sum().backward()
            rank.train(model, optimizer, next(batches))

    findings = run(script)
    assert gist(findings) == [("lr_mismatch", "critical", (0,))] and findings[0].step == 5
    assert run.job.check_results.diverged
    assert findings[0].details[2] == (
        "effect",
        "0.000156 a sample on rank 0, with 2 accumulated batches of 8 samples a step on each of 2 replicas",
    )


# Steps


@pytest.mark.parametrize(
    ("skipped", "deed"),
    [
        ("batch", "skipped 1 batch"),
        ("backward", "skipped 1 backward pass"),
        ("step", "skipped the optimizer's step after 1 backward pass"),
    ],
)
@pytest.mark.parametrize("culprit", [0, 1])
def test_a_skip_is_one_finding_even_of_two_ranks_under_a_schedule(run, skipped, deed, culprit):
    def script(rank):
        model = ddp()
        optimizer = sgd(model)
        for index, batch in enumerate(rank.batches(30), 1):
            skips = skipped if (rank.number, index) == (culprit, 20) else None
            if skips == "batch":
                continue
            optimizer.param_groups[0]["lr"] = 0.01 if skipped == "batch" else 0.01 / index
            loss = model(batch).sum()
            if skips != "backward":
                loss.backward()
            if skips != "step":
                optimizer.step()
            rank.tick()

    (finding,) = run(script)
    assert finding.summary == f"rank {culprit} {deed} and rank {1 - culprit} didn't, at step 20"


def test_a_rank_may_evaluate_look_at_a_batch_split_one_and_have_a_pass_of_its_own(run):
    def script(rank):
        model, batches = ddp(), rank.batches(40)
        optimizer = sgd(model)
        for step, batch in enumerate(batches, 1):
            if rank.number == 0 and step % 10 == 0:
                with model.no_sync():
                    model(batch[:4]).sum().backward()
            rank.train(model, optimizer, batch)
            if rank.number == 0 and step % 18 == 0:
                for seen in [next(iter(batches)), *islice(batches, 3), *rank.batches(3)]:
                    model.module(seen)
                torch.ones(1, requires_grad=True).sum().backward()

    assert run(script) == []
    assert len(run.job.check_results.rounds[-1].cohorts[0]) == 2


def test_ranks_that_pack_batches_at_random_or_all_skip_together_are_in_step(run):
    def script(packs):
        def train(rank):
            model, batches = ddp(), iter(rank.batches(200))
            optimizer = sgd(model)
            extras = torch.randint(3, (40,), generator=torch.Generator().manual_seed(rank.number))
            for step, extra in enumerate(extras.tolist()):
                list(islice(batches, extra if packs else int(step == 20)))
                rank.train(model, optimizer, next(batches))

        return train

    assert run(script(True), ranks=3) == run(script(False)) == []


def test_a_rank_that_steps_an_optimizer_of_its_own_is_no_longer_compared(run):
    def script(rank):
        model, probe = ddp(), net(1)
        optimizer, own = sgd(model), sgd(probe)
        for step, batch in enumerate(rank.batches(30)):
            rank.train(model, optimizer, batch)
            for _ in range(5 * (rank.number == 0 and step == 10)):
                rank.train(probe, own, batch)

    assert run(script) == []


# Data


@pytest.mark.parametrize(("loader", "gpu"), [(True, False), (False, True)])
def test_ranks_with_the_same_batches_are_named(run, loader, gpu):
    def script(rank):
        model, batches = ddp(), rank.batches(40, seed=rank.number % 2)
        optimizer = sgd(model)
        for batch in batches if loader else batches.dataset.split(8):
            rank.train(model, optimizer, batch)

    findings = run(script, ranks=3, gpu=gpu)
    assert gist(findings) == [("duplicate_data", "warning", (0, 2))] and findings[0].step == 2
    assert findings[0].details[1] == ("cost", "33% of each step's samples are copies")


def feeding(batch_of, use=lambda rank, batch: batch, mesh=None):
    def script(rank):
        model = ddp()
        optimizer = sgd(model)
        rank.mesh = mesh and init_device_mesh("cpu", (2,), mesh_dim_names=(mesh,))
        for batch in DataLoader([batch_of(rank, step) for step in range(40)], batch_size=None):
            rank.train(model, optimizer, use(rank, batch))
            for validation in rank.batches(2, seed=9):  # The same on every rank.
                model.module(validation)

    return script


def drawn(seed):
    return torch.randn(8, 6, WIDTH, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    "script",
    [
        feeding(lambda rank, step: {"mask": drawn(step) > 0, "x": drawn(step * 9 + rank.number)}, lambda _, b: b["x"]),
        feeding(lambda _, step: drawn(step), lambda rank, batch: batch.chunk(2, dim=1)[rank.number]),
        feeding(lambda _, step: drawn(step), mesh="cp"),
        feeding(lambda _, step: drawn(0)),
    ],
    ids=["equal masks", "a part of each sequence", "a context mesh", "a fixed batch"],
)
def test_batches_that_are_rightly_equal(run, script):
    assert run(script) == []


@needs_fsdp2_on_the_cpu
def test_fsdp_ranks_with_the_same_batches_are_named_and_their_shards_are_not(run):
    def script(rank):
        model = net(1)
        fully_shard(model, mesh=init_device_mesh("cpu", (2,), mesh_dim_names=(f"shard{rank.number}",)))
        optimizer = sgd(model)
        for batch in rank.batches(36, seed=0):
            rank.train(model, optimizer, batch)

    assert gist(run(script, ignore=SPEED_KINDS + ",nonfinite")) == [
        ("duplicate_data", "warning", (0, 1))
    ]  # Nothing is really gathered.


def test_the_layout_says_who_may_share(run):
    script = feeding(lambda _, step: drawn(step))
    assert gist(run(script, layout="dp=2")) == [("duplicate_data", "warning", (0, 1))]
    assert run(script, layout="tp=2") == []


def test_only_digests_leave_the_rank(run):
    run(feeding(lambda _, step: (drawn(step), "a secret"), lambda _, batch: batch[0]))
    sent = [check for report in run.ranks[0].reports for check in report.checks if check.topic is Topic.BATCH]
    assert len({check.key for check in sent}) == 39
    assert {(check.values, check.name) for check in sent} == {((0.0,) * 5, "")}


@pytest.mark.parametrize(
    ("shuffle", "sets_epoch", "augments", "found"),
    [(True, False, False, True), (True, False, True, True), (True, True, True, False), (False, False, False, False)],
)
def test_a_shuffled_epoch_that_repeats(run, shuffle, sets_epoch, augments, found):
    def collate(samples):
        x, y = torch.utils.data.default_collate(samples)
        return x + augments * torch.randn(()), y

    def script(rank):
        model, data = ddp(), TensorDataset(torch.randn(96, WIDTH), torch.randint(10, (96,)))
        optimizer, sampler = sgd(model), DistributedSampler(data, shuffle=shuffle)
        loader = DataLoader(data, 8, sampler=sampler, collate_fn=collate)
        model(next(iter(loader))[0]).sum().backward()  # A trial.
        for epoch in range(3):
            sampler.set_epoch(epoch * sets_epoch)
            for x, _ in loader:
                rank.train(model, optimizer, x)

    findings = run(script)
    assert gist(findings) == [("repeated_epoch", "info", (0, 1))] * found
    assert [finding.step for finding in findings] == [7] * found


# Losses


def poisoned(is_bad, scaler=False, passes=1, steps=20, bad=float("nan")):
    def script(rank):
        model, batches = ddp(), iter(rank.batches(steps * passes))
        optimizer = sgd(model)
        scale = torch.amp.GradScaler("cpu", enabled=scaler).scale
        for step in range(1, steps + 1):
            for index in range(passes):
                loss = model(next(batches)).sum() + (bad if index == 0 and is_bad(rank.number, step) else 0)
                scale(loss).backward()
                loss.detach().fill_(float("nan"))  # As an all-reduce for logging may.
            optimizer.step()
            rank.tick()

    return script


@pytest.mark.parametrize(("gpu", "passes", "bad"), [(False, 1, "nan"), (False, 3, "-inf"), (True, 2, "nan")])
def test_the_rank_whose_loss_was_first_bad_is_named_alone(run, gpu, passes, bad):
    findings = run(poisoned(lambda rank, step: step >= 8 - (rank == 1), passes=passes, bad=float(bad)), 3, gpu)
    assert gist(findings) == [("nonfinite", "critical", (1,))]
    assert findings[0].summary == "the loss turned NaN or infinite on rank 1, at step 7"


def test_a_loss_scaler_may_overflow_but_not_for_good(run):
    assert run(poisoned(lambda rank, step: step < 12 or step % 9 == rank, scaler=True, steps=40)) == []
    findings = run(poisoned(lambda rank, step: step >= 5 if rank else step == 4, scaler=True, steps=40))
    assert gist(findings) == [("nonfinite", "critical", (1,))]


def test_a_bad_loss_that_does_no_harm_is_forgotten(run):
    assert run(poisoned(lambda rank, step: (rank, step) == (0, 3))) == []
    findings = run(poisoned(lambda rank, step: (rank, step) == (0, 3) or step >= 12 - rank))
    assert gist(findings) == [("nonfinite", "critical", (1,))]


# No harm


def test_nothing_is_read_before_the_device_has_finished_or_during_capture(run):
    def script(rank):
        model, device = ddp(), rank.watched.device
        optimizer = sgd(model)
        for step, batch in enumerate(rank.batches(12), 1):
            if step == 4:
                device.spend("forward", 4.5 * STEP_SECONDS)
            rank.train(model, optimizer, batch)
            with device.capture():
                model.module(batch).sum().backward()

    assert run(script, gpu=True) == []
    heard = [max((check.step for check in report.checks), default=None) for report in run.ranks[0].reports]
    assert heard[3:8] == [None] * 5 and heard[8] >= 8


def test_weights_and_random_state_are_untouched_and_nothing_is_kept_alive(run):
    def script(rank):
        model = nn.Sequential(ddp(), nn.Dropout(), nn.Linear(WIDTH, 4096))
        optimizer = sgd(model)
        for batch in DataLoader(torch.randn(80, WIDTH), 8, shuffle=True):
            rank.train(model, optimizer, batch)
        rank.state = [value.tolist() for value in (*model.parameters(), torch.get_rng_state())]
        optimizer.zero_grad()
        torch.utils.swap_tensors(model[2].weight, nn.Parameter(torch.zeros(1)))  # It refuses if anything refers to it.

    run(script)
    watched = run.ranks[0]
    run(script, ignore="nonfinite,step_mismatch,weight_divergence,duplicate_data,repeated_epoch,not_learning")
    assert run.ranks[0].state == watched.state
    assert {check.topic for report in watched.reports for check in report.checks} == set(Topic) - {Topic.AVERAGED}
    assert not any(report.checks for report in run.ranks[0].reports)


def test_a_fault_in_a_check_leaves_the_timing_on(watch, monkeypatch):
    watched = watch(world_size=2, faults=("checks",))
    monkeypatch.setattr(checks, "index_parameters", lambda _: 1 / 0)
    model = net()
    optimizer = sgd(model)
    for _ in range(3):
        watched.time.sleep(1)
        model(torch.ones(WIDTH)).sum().backward()
        optimizer.step()
    assert watched.steps == 3
