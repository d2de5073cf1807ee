import copy
import gc
import pickle
import weakref
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.memory import Residual, measured_peak, residual_chain
from torch import nn

from rankwatch import plan_recompute
from rankwatch.planning.blocks import Block, install

WIDTH = 8


class Averaging(nn.Module):
    """It uses a buffer that it replaces, one that it changes unseen, and numbers that it draws unseen."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones(1, WIDTH))
        self.register_buffer("scale", torch.ones(1, WIDTH))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.mean = (self.mean + x.detach().mean(0)) / 2
        self.scale.data.mul_(0.9)
        with torch.random.fork_rng():
            return x * (self.mean + self.scale + torch.rand(WIDTH))


LAYERS = [
    lambda: Residual(WIDTH),
    lambda: nn.BatchNorm1d(WIDTH),
    lambda: nn.BatchNorm1d(WIDTH, momentum=None),
    lambda: nn.Dropout(0.3),
    lambda: nn.Identity(),
    lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    lambda: Averaging(),
]


def whole(model):
    return (tuple(Block(name, type(module).__name__) for name, module in model.named_children()),)


def train(model, autocast=False):
    """Everything that two steps leave behind. Each has two forward passes, and a penalty on a gradient."""
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        x = torch.randn(32, WIDTH, requires_grad=True)
        model.train()
        with torch.autocast("cpu", enabled=autocast):
            loss = model(x).square().mean() + model(x * 2).mean()
        model.eval()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + slope.square().sum()).backward()
        optimizer.step()
    gradients = [weight.grad for weight in model.parameters()]
    return model.state_dict(), gradients, x.grad, torch.get_rng_state(), [getattr(m, "calls", 0) for m in model]


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(LAYERS), st.integers(0, 3)), min_size=1, max_size=7), st.booleans())
def test_any_segments_leave_training_bit_for_bit_the_same(layers, autocast):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), *(make() for make, _ in layers))
    plain, segments = copy.deepcopy(model), [[]]
    for block, (_, role) in zip(whole(model)[0][1:], layers, strict=True):
        if role < 2:
            segments.append([])
        if role > 0:
            segments[-1].append(block)
    install(model, segments)
    assert list(model.state_dict()) == list(plain.state_dict())
    assert_same(train(model, autocast), train(plain, autocast))


@dataclass(slots=True)
class Notes:
    outputs: list


class Noting(Residual):
    def forward(self, x, *, notes):
        notes.outputs.append(len(notes.outputs) + 1)
        return super().forward(x.relu_() / notes.outputs[-1]).tanh().tanh() + 1


class Loop(nn.ModuleList):
    def forward(self, x):
        notes = Notes([])
        x = x + 0
        for block in self:
            x = block(x, notes=notes)
        return x


def test_blocks_may_overwrite_their_inputs_and_change_their_arguments():
    model = Loop(Noting(WIDTH) for _ in range(8))
    plain = copy.deepcopy(model)
    plan = plan_recompute(model, torch.randn(256, WIDTH))
    assert max(map(len, plan.segments)) > 1
    assert_same(train(plan.apply(model)), train(plain))


def test_a_plan_is_copied_with_its_model_and_can_be_replaced_or_removed():
    model, x = residual_chain(12, WIDTH), torch.randn(512, WIDTH)

    def peak(model):
        return measured_peak(model, lambda: model(x).mean().backward())

    unplanned, plan = peak(model), plan_recompute(model, x)
    planned = peak(plan.apply(plan.apply(model)))
    assert planned < 0.5 * unplanned
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert peak(twin) == planned
        assert all(weight.grad.any() for weight in twin.parameters())
    assert plan_recompute(model, x) == plan
    with torch.inference_mode():
        assert_same(model(x), plan.remove(model)(x))
    assert peak(model) == unplanned


@pytest.mark.parametrize("backward", [False, True])
def test_nothing_outlives_the_graph_even_without_the_collector(backward):
    model = nn.Sequential(Residual(WIDTH), nn.Identity(), Residual(WIDTH))
    install(model, whole(model))
    x = torch.randn(4, WIDTH)
    memory = weakref.ref(x.untyped_storage())
    gc.disable()
    try:
        loss = model(x).sum()
        del x
        assert memory() is not None
        if backward:
            loss.backward()
        else:
            del loss
        assert memory() is None
    finally:
        gc.enable()


def test_what_cannot_be_recomputed_is_an_error_and_not_a_wrong_gradient():
    model, x = residual_chain(2, WIDTH), torch.randn(4, WIDTH)
    install(model, whole(model))
    loss = model(x).sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match=r"recompute 0 \(Residual\): its input was changed in place"):
        loss.backward()
    for forward, words in ((torch.neg, "fewer tensors"), (lambda x: x[:2].tanh(), "the first time")):
        loss = model(x).sum()
        model[1].forward = forward
        with pytest.raises(RuntimeError, match=rf"recompute 1 \(Residual\): .*{words}"):
            loss.backward()
        del model[1].forward


@pytest.mark.xfail(torch.__version__ < "2.10", reason="Dynamo passes over a module's own _call_impl", strict=True)
def test_a_compiled_model_recomputes_in_one_graph():
    model = nn.Sequential(*(nn.Sequential(Residual(WIDTH), nn.BatchNorm1d(WIDTH)) for _ in range(2)))
    plain, x = copy.deepcopy(model), torch.randn(256, WIDTH)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    plan_recompute(compiled, x).apply(compiled)
    for each in (compiled, plain):
        each(x).square().mean().backward()
    assert ["checkpoint" in code for code in graphs] == [True]
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    torch.testing.assert_close([w.grad for w in model.parameters()], [w.grad for w in plain.parameters()])
