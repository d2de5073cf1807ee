"""A job with no optimizer has a step for each batch. Costs: 1 ms data, 2 forward, 4 backward, 8 optimizer."""

import copy
import gc
import pickle
import sys
import warnings

import pytest
import torch
from support.training import BATCH, WIDTH, CostlySGD, Layer, loader, train_step
from torch import nn

import rankwatch
from rankwatch.schema.phases import PHASES
from rankwatch.schema.slot import Column, Live


@pytest.fixture(autouse=True)
def no_optimizer(monkeypatch):
    """Hides other tests' optimizers. Torch marks their classes, and this process may still hold some."""
    monkeypatch.setattr("rankwatch.probe.hooks.inference.was_built", lambda _kind: False)


class Model(Layer):
    """A class that no test uses as a layer of another model."""


def shown(watched):
    return PHASES[int(watched.live[Live.PHASE])].value


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
def test_each_batch_of_a_loader_is_a_step(watched, mode):
    model = Model(0.001, 0.0, watched.spend)
    with mode():
        for _ in range(2):
            for batch in loader(3, 0.001, watched.spend):
                model(batch), model(batch.flip(0))
                assert shown(watched) == "forward"
    assert watched.steps == watched.live[Live.PUBLISHED] == 6
    for step in (2, 4, 6):
        assert watched.milliseconds(step) == {"data": 1, "forward": 2}
    assert watched.totals(6)[Column.SAMPLES] == 6 * BATCH
    assert watched.context.info.infers


def test_with_no_loader_a_step_ends_when_a_model_is_called_again(watched):
    encoder, decoder = Model(0.002, 0.0, watched.spend), nn.Sequential(Model(0.002, 0.0, watched.spend))
    with torch.no_grad():
        for _ in range(5):
            nn.Softmax(1)(decoder(encoder(x=torch.ones(3, WIDTH))))
    watched.time.sleep(30)  # Saving the results is in no step.
    watched.context.timeline.close()
    assert watched.steps == 5
    assert watched.milliseconds(2) == watched.milliseconds(5) == {"forward": 4}
    assert watched.totals(5)[Column.SAMPLES] == 15


@pytest.mark.parametrize("has_loader", [True, False])
def test_a_generation_is_one_step_however_many_tokens_it_has(watched, has_loader):
    model, inputs = Model(0.002, 0.0, watched.spend), watched.context.inputs
    for prompts in loader(4, 0.0, watched.spend) if has_loader else [torch.ones(BATCH, WIDTH)] * 4:
        resume = inputs.begin_generating()
        with torch.no_grad():
            for _ in range(5):
                model(prompts)
        inputs.end_generating(resume)
    watched.context.timeline.close()
    assert (watched.steps, watched.totals(4)[Column.SAMPLES]) == (4, 4 * BATCH)
    assert watched.milliseconds(2) == watched.milliseconds(4) == {"generate": 10}


def test_a_section_shows_the_data_of_a_loop_with_no_loader(watched):
    model = Model(0.002, 0.0, watched.spend)
    for _ in range(4):
        with rankwatch.section("data"):
            watched.time.sleep(0.001)
        model(torch.ones(BATCH, WIDTH))
    assert (watched.steps, watched.milliseconds(3)) == (3, {"data": 1, "forward": 2})


def test_training_with_no_loader_has_its_data_after_withdrawn_steps(watched):
    def make_batch():
        watched.time.sleep(0.001)
        return torch.ones(BATCH, WIDTH)

    model = Model(0.002, 0.004, watched.spend)
    with torch.no_grad():
        for _ in range(20):
            model(make_batch())
    optimizer = CostlySGD(model.parameters(), 0.008, watched.spend)
    for _ in range(4):
        batch = make_batch()
        model(batch).sum().backward()
        optimizer.step()
    assert watched.milliseconds(4) == {"data": 1, "forward": 2, "backward": 4, "optimizer": 8}
    assert (watched.steps, watched.totals(4)[Column.SAMPLES]) == (4, 4 * BATCH)


def test_batches_are_timed_on_the_device(watch):
    watched = watch(gpu=True)
    model = Model(0.002, 0.0, watched.device.spend)
    with torch.no_grad():
        for batch in loader(5, 0.0, watched.spend):
            model(batch)
    watched.device.item()
    watched.context.timeline.clock.device.read()
    assert (watched.context.info.device, watched.milliseconds(5)) == ("cuda:0", {"forward": 2})


def test_a_pass_over_the_data_with_no_model_has_no_steps(watched):
    for batch in loader(5):
        nn.Flatten()(batch).mean()
    assert (watched.steps, watched.context.info.infers) == (0, False)


def test_after_a_break_the_rank_is_no_longer_in_a_batch(watched):
    model = Model(spend=watched.spend)
    for number, batch in enumerate(loader(10)):
        model(batch)
        if number == 3:
            break
    assert shown(watched) == "other"


@pytest.mark.parametrize("built", ["before init", "before evaluating", "after evaluating"])
def test_an_evaluation_before_training_is_no_step(watch, monkeypatch, built):
    def build():
        return CostlySGD(model.parameters(), 0.008, lambda *cost: watched.spend(*cost))

    model = Model(0.002, 0.004, lambda *cost: watched.spend(*cost))
    if built == "before init":
        monkeypatch.setattr("rankwatch.probe.hooks.inference.was_built", lambda _kind: True)
        optimizer = build()
    watched = watch()
    if built == "before evaluating":
        optimizer = build()
    with torch.no_grad():
        for batch in loader(20, 0.001, watched.spend):
            model(batch)
    assert watched.steps == (20 if built == "after evaluating" else 0)
    if built == "after evaluating":
        optimizer = build()
        assert (watched.steps, watched.live[Live.PUBLISHED], shown(watched)) == (0, 0, "startup")
        assert watched.context.info.withdrawn_steps == 20
    for batch in loader(3, 0.001, watched.spend):
        train_step(model, optimizer, batch)
        with torch.no_grad():
            for held_out in loader(20, 0.001, watched.spend):
                model(held_out)
    assert (watched.steps, watched.totals(3)[Column.SAMPLES], watched.context.info.infers) == (3, 3 * BATCH, False)
    assert watched.milliseconds(3) == {"data": 1, "forward": 2, "backward": 4, "optimizer": 8, "eval": 60}
    assert vars(nn.Module)["_compiled_call_impl"] is None


def test_backward_passes_or_steps_by_hand_end_the_counting_of_batches(watch):
    watched = watch()
    model = Model(spend=watched.spend)
    for batch in loader(4):
        model(batch).sum().backward()
    assert watched.steps == 0

    watched = watch()
    for number, batch in enumerate(loader(12), 1):
        model(batch)
        if number % 4 == 0:
            rankwatch.step()
    assert watched.steps == 3


def test_the_model_looks_untouched(watched):
    model = nn.Sequential(nn.Linear(WIDTH, 1))
    attributes = set(vars(model))
    for batch in loader(3):
        model(batch)
    assert watched.steps == 3
    assert model._compiled_call_impl is None and set(vars(model)) == attributes
    assert b"rankwatch" not in pickle.dumps(copy.deepcopy(model))
    weight = torch.utils.weak.TensorWeakRef(model[0].weight)
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("in_place", [False, True])
def test_a_compiled_model_has_steps_and_one_graph(watched, in_place):
    class Block(nn.Linear):
        def __call__(self, x):  # As transformers' layers have.
            return super().__call__(x)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = Block(WIDTH, WIDTH)

        def forward(self, x):
            return self.block(x).relu()

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph.forward

    torch._dynamo.reset()
    graphs, model = [], Net()
    if in_place:
        model.compile(backend=backend, fullgraph=True)
    else:
        model = torch.compile(model, backend=backend, fullgraph=True)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for batch in loader(4):
            model(batch)
    assert (watched.steps, len(graphs)) == (4, 1)


@pytest.mark.parametrize("has_optimizer", [False, True])
@pytest.mark.parametrize("trace", [torch.jit.trace, lambda model, _: torch.fx.symbolic_trace(model)], ids=["jit", "fx"])
def test_tracing_a_model_is_no_batch_and_adds_no_warning(watched, trace, has_optimizer):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Sequential(nn.Linear(WIDTH, WIDTH)))
    optimizer = CostlySGD(model.parameters(), 0.0, watched.spend) if has_optimizer else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("error", torch.jit.TracerWarning)
        trace(model, torch.ones(1, WIDTH))
    for _ in range(4):
        train_step(model, optimizer, torch.ones(BATCH, WIDTH)) if optimizer else model(torch.ones(BATCH, WIDTH))
    assert watched.size(watched.steps) == (BATCH, 0)
    assert {type(count) for count in watched.context.timeline.clock.counts} <= {int, float}


@pytest.mark.skipif(sys.version_info < (3, 11), reason="lines are followed from Python 3.11 on")
def test_an_evaluation_with_no_loader_does_not_use_up_the_search_for_the_training_loop(watched, capfd):
    model = Model(0.002, 0.004, watched.spend)
    with torch.no_grad():
        for _ in range(30):
            model(torch.ones(BATCH, WIDTH))
    assert capfd.readouterr().err.count("in a job with no optimizer") == 1

    def get_batch():
        watched.time.sleep(0.001)
        return torch.ones(BATCH, WIDTH)

    optimizer = CostlySGD(model.parameters(), 0.008, watched.spend)
    for _ in range(4):
        train_step(model, optimizer, get_batch())
    assert watched.milliseconds(4) == {"data": 1, "forward": 2, "backward": 4, "optimizer": 8}
