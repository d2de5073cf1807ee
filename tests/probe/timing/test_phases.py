"""Loops as people write them, with known costs: 1 ms data, 2 forward, 4 backward, 8 optimizer, 16 other."""

import copy
import io
import pickle
import threading
from contextlib import nullcontext, suppress
from itertools import islice

import numpy as np
import pytest
import torch
from support.training import BATCH, WIDTH, CostlySGD, Layer, loader, train_step
from torch.nn.parallel import DistributedDataParallel

import rankwatch
from rankwatch.schema.phases import PHASES, Phase
from rankwatch.schema.slot import MAX_RATES, MAX_SECTIONS, Column, Live

PLAIN = {"data": 1, "forward": 2, "backward": 4, "optimizer": 8}


@pytest.fixture
def parts(watched):
    model = Layer(0.002, 0.004, watched.spend)
    return model, CostlySGD(model.parameters(), 0.008, watched.spend), lambda n: loader(n, 0.001, watched.spend)


def test_a_plain_loop(watched, parts):
    model, optimizer, batches = parts
    watched.time.sleep(60)  # Start-up is in no step.
    for batch in batches(3):
        train_step(model, optimizer, batch)
        watched.time.sleep(0.016)
    assert watched.steps == 3
    assert watched.milliseconds(1) == PLAIN
    assert watched.milliseconds(3) == PLAIN | {"other": 16}
    assert watched.size(3) == (BATCH, 0)


@pytest.mark.parametrize("fetched_ahead", [False, True])
def test_accumulation(watched, parts, fetched_ahead):
    model, optimizer, batches = parts
    source = iter(batches(9))
    for _ in range(3):
        for batch in list(islice(source, 3)) if fetched_ahead else islice(source, 3):
            model(batch).sum().backward()
        optimizer.step()
    for step in (1, 3):
        assert watched.milliseconds(step) == {"data": 3, "forward": 6, "backward": 12, "optimizer": 8}
        assert watched.size(step) == (3 * BATCH, 0)


@pytest.mark.parametrize("gather", [iter, list], ids=["as Accelerate does", "as Trainer does"])
@pytest.mark.parametrize(("passes", "steps"), [(1, 3), (2, 2), (1, 6), (2, 3)])
def test_a_batch_fetched_ahead_counts_only_once_it_is_trained_on(watched, world, parts, passes, steps, gather):
    def one_ahead(loader):
        source = iter(loader)
        held = next(source)
        for following in source:
            yield held
            held = following
        yield held

    model, optimizer, batches = parts
    model, source = DistributedDataParallel(model), one_ahead(batches(6))
    for _ in range(steps):
        for batch in gather(islice(source, passes)):
            model(batch).sum().backward()
        optimizer.step()
    assert [watched.size(step) for step in range(1, steps + 1)] == [(passes * BATCH, 0)] * steps


def test_losses_summed_over_batches_before_one_backward(watched, parts):
    model, optimizer, batches = parts
    source = iter(batches(8))
    for _ in range(2):
        sum(model(batch).sum() for batch in islice(source, 4)).backward()
        optimizer.step()
    assert watched.milliseconds(2) == {"data": 4, "forward": 8, "backward": 16, "optimizer": 8}
    assert watched.size(2) == (4 * BATCH, 0)


def test_two_loaders_feed_one_step(watched, parts):
    model, optimizer, batches = parts
    for first, second in zip(batches(3), batches(3), strict=True):
        train_step(model, optimizer, first + second)
    assert watched.milliseconds(2) == PLAIN | {"data": 2}
    assert watched.size(2) == (2 * BATCH, 0)


def test_a_batch_fetched_between_backward_and_the_optimizer(watched, parts):
    model, optimizer, batches = parts
    source = iter(batches(9))
    batch = next(source)
    for _ in range(3):
        model(batch).sum().backward()
        batch = next(source)
        optimizer.step()
    assert watched.milliseconds(3) == PLAIN
    assert watched.size(3) == (BATCH, 0)


@pytest.mark.parametrize("count", [1, 5])
@pytest.mark.parametrize("no_grad", ["around", "inside", "forgotten"])
def test_evaluation(watched, parts, no_grad, count):
    model, optimizer, batches = parts
    for step, batch in enumerate(batches(4), 1):
        train_step(model, optimizer, batch)
        if step == 2:
            with torch.no_grad() if no_grad == "around" else nullcontext():
                for held_out in batches(count):
                    with torch.inference_mode() if no_grad == "inside" else nullcontext():
                        model(held_out)
    assert watched.milliseconds(3) == PLAIN | {"eval": 3 * count}
    assert watched.size(3) == (BATCH, 0)
    assert watched.milliseconds(4) == PLAIN


def test_evaluation_on_the_training_iterator(watched, parts):
    model, optimizer, batches = parts
    source = iter(batches(20))
    train_step(model, optimizer, next(source))
    for batch in islice(source, 5):
        with torch.no_grad():
            model(batch)
    train_step(model, optimizer, next(source))
    assert watched.milliseconds(2) == PLAIN | {"eval": 15}
    assert watched.size(2) == (BATCH, 0)


def test_a_new_epoch_is_no_evaluation(watched, parts):
    model, optimizer, batches = parts
    epoch = batches(2)
    for _ in range(2):
        for batch in epoch:
            train_step(model, optimizer, batch)
        watched.time.sleep(0.016)
    assert watched.milliseconds(3) == PLAIN | {"other": 16}


def test_what_follows_the_last_step_is_kept(watched, parts):
    model, optimizer, batches = parts
    for batch in batches(2):
        train_step(model, optimizer, batch)
    with torch.no_grad():
        for batch in batches(4):
            model(batch)
    watched.time.sleep(5)
    watched.context.timeline.close()
    assert watched.milliseconds("closing") == {"eval": 12}


def test_a_checkpoint(watched, parts):
    class SlowFile(io.BytesIO):
        def write(self, data):
            if not self.tell():
                watched.time.sleep(0.032)
            return super().write(data)

    model, optimizer, batches = parts
    for batch in batches(2):
        train_step(model, optimizer, batch)
        torch.save(model.state_dict(), SlowFile())
    assert watched.milliseconds(2) == PLAIN | {"checkpoint": 32}


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_closure(watched, parts, by_keyword):
    model, optimizer, batches = parts
    for batch in batches(2):

        def closure(batch=batch):
            for _ in range(2):
                model(batch).sum().backward()
            return "loss"

        assert (optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)) == "loss"
    assert watched.steps == 2
    assert watched.milliseconds(2) == PLAIN | {"forward": 4, "backward": 8}
    assert watched.size(2) == (BATCH, 0)


def test_two_optimizers_make_one_step(watched, parts):
    model, optimizer, batches = parts
    critic = Layer(0.002, 0.004, watched.spend)
    second = CostlySGD(critic.parameters(), 0.008, watched.spend)
    second.param_groups[0]["lr"] = 0.5
    for batch in batches(4):
        train_step(model, optimizer, batch)
        train_step(critic, second, batch)
    assert watched.steps == 4
    assert watched.milliseconds(4) == {"data": 1, "forward": 4, "backward": 8, "optimizer": 16}
    assert watched.rates(4) == {("CostlySGD", 0): 0.01, ("CostlySGD-2", 0): 0.5}


def test_a_later_optimizer_takes_over(watched, parts):
    model, optimizer, batches = parts
    later = torch.optim.Adam(model.parameters())
    for step, batch in enumerate(batches(10)):
        train_step(model, optimizer if step < 3 else later, batch)
    assert watched.steps == 9  # Its first step is not yet known to be one.
    assert sum(watched.size(step)[0] for step in range(1, 10)) == 10 * BATCH


def test_an_optimizer_that_raises_leaves_the_next_steps_right(watched, parts):
    model, optimizer, batches = parts
    for step, batch in enumerate(batches(5)):
        optimizer.seconds = None if step == 1 else 0.008
        with suppress(TypeError):
            train_step(model, optimizer, batch)
    assert watched.steps == 4
    assert watched.milliseconds(4) == PLAIN


def test_a_gradient_penalty_is_forward(watched, parts):
    model, optimizer, batches = parts
    for batch in batches(2):
        torch.autograd.grad(model(batch.requires_grad_()).sum(), batch, create_graph=True)
        train_step(model, optimizer, batch)
    assert watched.milliseconds(2) == PLAIN | {"forward": 8}


def test_reentrant_checkpointing_is_one_backward(watched, parts):
    model, optimizer, batches = parts
    for batch in batches(2):
        torch.utils.checkpoint.checkpoint(model, batch.requires_grad_(), use_reentrant=True).sum().backward()
        optimizer.step()
    assert watched.milliseconds(2) == PLAIN | {"backward": 6}


def test_no_loader_under_ddp(world, watched, parts):
    model, optimizer, _ = parts
    wrapped = DistributedDataParallel(model)
    for _ in range(3):
        watched.time.sleep(0.016)
        train_step(wrapped, optimizer, torch.ones(5, WIDTH))
    with torch.no_grad():
        for _ in range(3):
            wrapped(torch.ones(5, WIDTH))
    train_step(wrapped, optimizer, torch.ones(5, WIDTH))
    assert watched.milliseconds(3) == {"other": 16, "forward": 2, "backward": 4, "optimizer": 8}
    assert watched.milliseconds(4) == {"eval": 6, "forward": 2, "backward": 4, "optimizer": 8}
    assert watched.size(3) == watched.size(4) == (5, 0)


def test_another_threads_loader_is_not_the_ranks_time(watched, parts):
    model, optimizer, batches = parts
    for batch in batches(2):
        thread = threading.Thread(target=list, args=[loader(3, 0.0, watched.spend)])
        thread.start()
        thread.join()
        train_step(model, optimizer, batch)
    assert watched.milliseconds(2) == PLAIN
    assert watched.size(2) == (BATCH, 0)


def test_every_step_is_written_however_short(watched):
    model = Layer(0.0001, 0.0002, watched.spend)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step, batch in enumerate(loader(21, 0.0, watched.spend), 1):
        loss = model(batch).sum()
        assert PHASES[int(watched.live[Live.PHASE])] == "forward"
        loss.backward()
        optimizer.step()
        assert watched.steps == watched.live[Live.PUBLISHED] == step
        assert watched.milliseconds(step) == {"forward": 0.1, "backward": 0.2}
    assert watched.totals(21)[Column.SAMPLES] == 21 * BATCH


@pytest.mark.parametrize("phase", Phase, ids=lambda phase: phase.value)
def test_a_section_sets_a_phase_only_if_the_phase_is_declared_so(watched, parts, phase):
    model, optimizer, batches = parts
    for batch in batches(2):
        with rankwatch.section(phase.value):
            watched.time.sleep(0.032)
        train_step(model, optimizer, batch)
    charged = phase.value if phase.spec.set_by_section else "forward"
    assert watched.milliseconds(2) == PLAIN | {charged: PLAIN.get(charged, 0) + 32}
    assert watched.sections() == {phase.value: 64}


def test_rates_are_those_that_the_step_used(watched):
    weights = [torch.nn.Parameter(torch.ones(1)) for _ in range(2)]
    optimizer = torch.optim.SGD([{"params": weights[:1]}, {"params": weights[1:], "lr": torch.tensor(0.5)}], lr=1.0)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(2):
        watched.time.sleep(0.01)
        optimizer.step()
        schedule.step()
    assert watched.rates(1) == {("SGD", 0): 1.0, ("SGD", 1): 0.5}
    assert watched.rates(2) == {("SGD", 0): 0.5, ("SGD", 1): 0.25}


def test_too_many_groups_is_said_once(watched, capfd):
    optimizer = torch.optim.SGD([{"params": [torch.nn.Parameter(torch.ones(1))]} for _ in range(MAX_RATES + 5)], lr=1)
    for _ in range(2):
        watched.time.sleep(0.01)
        optimizer.step()
    assert len(watched.rates(2)) == MAX_RATES
    assert capfd.readouterr().err.count(f"only the first {MAX_RATES}") == 1


def test_steps_by_hand(watched, parts):
    model, _, batches = parts
    for batch in batches(3):
        model(batch).sum().backward()
        watched.time.sleep(0.016)
        rankwatch.step(tokens=100)
    assert watched.steps == 3
    assert watched.milliseconds(3) == {"data": 1, "forward": 2, "backward": 4, "other": 16}
    assert watched.size(3) == (BATCH, 100)


def test_steps_by_hand_beside_an_optimizer_count_once(watched, parts):
    model, optimizer, batches = parts
    for batch in batches(4):
        train_step(model, optimizer, batch)
        rankwatch.step(samples=50)
    assert watched.steps == 4
    assert sum(watched.size(step)[0] for step in range(1, 5)) == 200


def test_counts_add_up_and_replace_the_batch(watched, parts, capfd):
    model, optimizer, batches = parts
    for batch in batches(2):
        rankwatch.count(samples=3, tokens=torch.tensor(10))
        rankwatch.count(samples=4)
        rankwatch.count(samples="many", tokens=-1)
        rankwatch.count(samples=10**400, tokens=np.array([1, 2]))
        train_step(model, optimizer, batch)
    assert watched.size(2) == (7, 10)
    assert capfd.readouterr().err.count("ignoring") == 2


def test_sections(watched, parts):
    model, optimizer, batches = parts

    @rankwatch.section("augment")
    def augment(depth):
        watched.time.sleep(0.032)
        return depth and augment(depth - 1)

    for batch in batches(2):
        augment(1)
        with rankwatch.section("eval"):
            train_step(model, optimizer, next(iter(batches(1))))
        with suppress(KeyError), rankwatch.section("checkpoint"):
            watched.time.sleep(0.016)
            raise KeyError
        train_step(model, optimizer, batch)
    assert watched.steps == 2
    assert watched.milliseconds(2) == PLAIN | {"forward": 66, "eval": 15, "checkpoint": 16}
    assert watched.sections() == {"augment": 128, "eval": 30, "checkpoint": 32}


def test_section_names_are_bounded(watched, capfd):
    for number in range(MAX_SECTIONS + 10):
        with rankwatch.section(f"step {number}"):
            pass
    assert len(watched.sections()) == MAX_SECTIONS
    assert capfd.readouterr().err.count("section names") == 1


def test_the_model_and_random_state_are_untouched(watched):
    model = torch.nn.Linear(WIDTH, 1)
    optimizer = torch.optim.Adam(model.parameters())
    attributes, state = (set(vars(model)), set(vars(optimizer))), torch.get_rng_state()
    watched.time.sleep(0.01)
    train_step(model, optimizer, torch.ones(2, WIDTH))
    assert watched.steps == 1
    assert (set(vars(model)), set(vars(optimizer))) == attributes
    assert torch.equal(state, torch.get_rng_state())
    assert b"rankwatch" not in pickle.dumps((copy.deepcopy(model), optimizer, torch.save))


def test_a_bug_in_a_hook_turns_it_off_once(watch, monkeypatch, capfd):
    watched = watch(faults=("loader",))
    monkeypatch.setattr("rankwatch.probe.hooks.loader.batch_size", lambda *_: 1 / 0)
    model = Layer(0.002, 0.004, watched.spend)
    optimizer = CostlySGD(model.parameters(), 0.008, watched.spend)
    for batch in loader(4):
        train_step(model, optimizer, batch)
    assert watched.milliseconds(4) == {"forward": 2, "backward": 4, "optimizer": 8}
    assert capfd.readouterr().err.splitlines() == [
        "[rankwatch] turned off the loader hook on rank 0 (ZeroDivisionError: division by zero). Training goes on."
    ]


@pytest.mark.parametrize("compiled", ["model", "step"])
def test_compiling_adds_no_graph_and_counts_steps(watch, compiled):
    def run():
        torch._dynamo.reset()
        graphs = []

        def backend(graph, _inputs):
            graphs.append(graph)
            return graph.forward

        class Model(torch.nn.Linear):
            def forward(self, x):
                with rankwatch.section("inside"):
                    return super().forward(x).relu()

        model = Model(WIDTH, WIDTH)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model = torch.compile(model, backend=backend, fullgraph=True) if compiled == "model" else model
        step = torch.compile(train_step, backend=backend) if compiled == "step" else train_step
        for batch in loader(4):
            step(model, optimizer, batch)
        return len(graphs)

    unwatched = run()
    watched = watch()
    assert run() == unwatched
    watched.context.timeline.close()
    assert watched.steps == 4
