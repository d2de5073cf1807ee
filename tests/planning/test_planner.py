import copy
import subprocess
import sys

import pytest
import torch
from support.jobs import python_path
from support.memory import Residual, measured_peak, residual_chain
from torch import nn

from rankwatch import PlanError, plan_recompute


def chain_peak(model, x):
    labels = torch.zeros(len(x), dtype=torch.long)
    return measured_peak(model, lambda: nn.functional.cross_entropy(model(x), labels).backward())


class Inception(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(nn.Conv2d(8, 4, kernel, padding=kernel // 2), nn.BatchNorm2d(4), nn.GELU())
            for kernel in (1, 3)
        )

    def forward(self, x):
        return torch.cat([branch(x) for branch in self.branches], 1)


def test_memory_grows_with_the_root_of_depth_as_predicted():
    x = torch.randn(512, 16)
    measured = {}
    for depth in (64, 256):
        model = residual_chain(depth, 16)
        unplanned = chain_peak(model, x)
        plan = plan_recompute(model, x)
        measured[depth] = chain_peak(plan.apply(model), x)
        assert unplanned == pytest.approx(plan.baseline_bytes, rel=0.05)
        assert measured[depth] == pytest.approx(plan.planned_bytes, rel=0.15)
        assert 0.9 < plan.recompute_ratio <= 1
    assert measured[256] < 2.3 * measured[64]
    assert unplanned > 10 * measured[256]


def test_a_budget_gets_the_least_recomputation_that_fits():
    model, x = residual_chain(16, 16), torch.randn(512, 16)
    free = plan_recompute(model, x, budget=2**40)
    assert (free.segments, free.recompute_ratio, free.planned_bytes) == ((), 0, free.baseline_bytes)
    assert "fits the budget" in str(free)
    # A block holds two tensors like x, and a segment one. So 11 fewer take 6 blocks, and 12 fewer take 7.
    for fewer, blocks in ((11, 6), (12, 7)):
        budget = free.baseline_bytes - fewer * x.nbytes
        plan = plan_recompute(model, x, budget=budget)
        assert plan.recompute_ratio <= blocks / 16
        assert chain_peak(plan.apply(model), x) <= plan.planned_bytes <= budget


def test_an_impossible_budget_names_the_least():
    model, x = residual_chain(6, 16), torch.randn(512, 16)
    least = plan_recompute(model, x).planned_bytes
    with pytest.raises(PlanError, match=rf"can't be met: the least is .* \({least} bytes\)") as raised:
        plan_recompute(model, x, budget=least - 1)
    assert plan_recompute(model, x, budget=raised.value.least_bytes).planned_bytes == least


@pytest.mark.parametrize("budget", [-1, float("nan"), "8GB", True])
def test_a_budget_is_a_number_of_bytes(budget):
    with pytest.raises(PlanError, match="budget must be a number of bytes"):
        plan_recompute(nn.Linear(2, 2), torch.ones(2), budget=budget)


def test_a_model_that_fits_no_machine_is_planned_and_printed():
    with torch.device("meta"):
        model, x = residual_chain(9, 2**18), torch.empty(2**20, 2**18)
    plan = plan_recompute(model, x)
    assert plan.planned_bytes < 0.6 * plan.baseline_bytes
    assert plan.baseline_bytes // 2**40 == 21  # Two of 1 TiB for each block, and three for the loss.
    lines = str(plan).splitlines()
    assert "instead of 21 TiB" in lines[0]
    rows = [line.split() for line in lines[2:] if "%" in line]
    assert len(rows) >= 3
    assert [float(row[1]) for row in rows] == sorted((float(row[1]) for row in rows), reverse=True)
    assert rows[-1][-2:] == ["this", "plan"]
    assert "2.3 TiB of weights" in lines[-1]


def test_a_branching_model_is_planned_by_its_submodules():
    model, x = nn.Sequential(*(Inception() for _ in range(4))), torch.randn(8, 8, 24, 24)
    plan = plan_recompute(model, x)
    assert plan.planned_bytes < 0.8 * plan.baseline_bytes
    unplanned = measured_peak(model, lambda: model(x).mean().backward())
    assert measured_peak(plan.apply(model), lambda: model(x).mean().backward()) < 0.8 * unplanned


def test_segments_run_through_layers_that_work_in_place_or_do_nothing():
    layers = [(nn.Linear(16, 16), nn.ReLU(inplace=True), nn.Identity(), nn.Flatten()) for _ in range(16)]
    model, x = nn.Sequential(*(layer for group in layers for layer in group)), torch.randn(512, 16)
    plan = plan_recompute(model, x)
    assert chain_peak(plan.apply(model), x) <= plan.planned_bytes < 0.5 * plan.baseline_bytes


def test_a_layer_that_is_called_many_times_is_planned_call_by_call():
    model, x = nn.Sequential(*[Residual(16)] * 16), torch.randn(512, 16)
    plan = plan_recompute(model, x)
    plan.apply(model)
    with pytest.raises(RuntimeError):
        model(torch.ones(1, 3))  # It leaves the count of calls at one.
    assert chain_peak(model, x) <= plan.planned_bytes < 0.4 * plan.baseline_bytes
    assert "0 [call 1] to 0 [call" in str(plan)


@pytest.mark.parametrize("model", [nn.Linear(16, 16), nn.Sequential(nn.Linear(16, 16))])
def test_the_plan_says_where_nothing_can_be_saved(model):
    plan = plan_recompute(model, torch.randn(64, 16))
    assert (plan.planned_bytes, plan.recompute_ratio) == (plan.baseline_bytes, 0)
    assert "nothing can be saved" in str(plan)


class Gate(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


@pytest.mark.parametrize(
    ("layer", "x", "words"),
    [
        (nn.Linear(4, 2), torch.ones(3, 5), r"\(Linear\), with a weight of float32 \[2, 4\], .* float32 \[3, 5\]"),
        (nn.Linear(4, 2), torch.ones(3, 4).double(), r"\(Linear\).* float64 \[3, 4\].* can't be mixed"),
        (nn.Conv2d(3, 4, 3), torch.ones(2, 1, 8, 8), r"\(Conv2d\).* \[4, 3, 3, 3\].* \[2, 1, 8, 8\]"),
        (nn.Embedding(5, 3), torch.tensor([1, 7]), r"\(Embedding\).* index 7 is outside its 5 rows"),
        (Gate(), torch.ones(2), r"\(Gate\) depends on a tensor's values"),
        (nn.LazyLinear(2), torch.ones(2), r"\(LazyLinear\) is lazy"),
    ],
)
def test_a_misfit_names_its_layer_and_prints_nothing(layer, x, words, capfd):
    with pytest.raises(PlanError, match=rf"^layer 1\.0 {words}"):
        plan_recompute(nn.Sequential(nn.Identity(), nn.Sequential(layer)), x)
    assert capfd.readouterr().err == ""


def test_other_mistakes_are_named():
    with pytest.raises(PlanError, match=r"must be a torch\.nn\.Module, not function"):
        plan_recompute(lambda x: x, torch.ones(2))
    with pytest.raises(PlanError, match=r"the model \(Residual\) can't take .*missing 1 required"):
        plan_recompute(Residual(2))
    with pytest.raises(PlanError, match="no output of the model needs a gradient"):
        plan_recompute(Residual(2).requires_grad_(False), torch.ones(2))
    plan = plan_recompute(residual_chain(6, 16), torch.ones(512, 16))
    other = residual_chain(2, 16)
    with pytest.raises(PlanError, match="the plan is for another model"):
        plan.apply(other)
    assert vars(other[0]).keys() == vars(Residual(16)).keys()


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(4, momentum=None)  # It reads its counter's value.
        self.body = nn.Sequential(nn.Dropout(), nn.utils.spectral_norm(nn.Linear(4, 4)), nn.Linear(4, 4))
        self.seen = []

    def forward(self, x, lengths):
        self.seen.append(x.shape)
        self.last = self.norm(x[: int(lengths.add_(1).max())])
        return self.body(self.last if torch.rand([]) < 2 else x)


@pytest.mark.parametrize("budget", [None, 1])
def test_planning_leaves_the_model_the_inputs_and_the_generator_untouched(budget):
    model, lengths = Remembering(), torch.tensor([3, 63])
    x, state = torch.randn(64, 4), copy.deepcopy(model.state_dict())
    attributes, random = [dict(vars(module)) for module in model.modules()], torch.get_rng_state()
    with torch.no_grad():
        if budget:
            with pytest.raises(PlanError, match="can't be met"):
                plan_recompute(model, x, lengths=lengths, budget=budget)
        else:
            assert plan_recompute(model, x, lengths=lengths).baseline_bytes > x.nbytes
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [vars(module) for module in model.modules()] == attributes
    assert (model.seen, lengths.tolist()) == ([], [3, 63])
    assert all(weight.grad is None for weight in model.parameters())
    assert torch.get_rng_state().equal(random)


def test_the_names_need_no_torch():
    script = "import sys; from rankwatch import PlanError, benchmark, plan_recompute; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], env={"PYTHONPATH": python_path()}).returncode == 0


class Tagger(nn.Module):
    def __init__(self, recurrent, *, uses_it=True):
        super().__init__()
        self.encoder, self.head, self.uses_it = recurrent(8, 8), nn.Linear(8, 3), uses_it

    def forward(self, x):
        return self.head(self.encoder(x)[0] if self.uses_it else x)


@pytest.mark.parametrize("recurrent", [nn.LSTM, nn.GRU])
def test_a_plan_for_a_recurrent_layer_says_that_it_cannot_be_trusted(recurrent):
    named = f"layer encoder ({recurrent.__name__})"
    with pytest.warns(UserWarning, match="can't be trusted") as warned:
        plan = plan_recompute(Tagger(recurrent), torch.randn(3, 4, 8), budget=2**30)
    assert plan.unmeasured_layers == (named,)
    assert named in repr(plan).splitlines()[1]
    assert [each.filename for each in warned if "trusted" in str(each.message)] == [__file__]


def test_a_recurrent_layer_that_never_runs_is_no_reason_for_a_warning():
    assert plan_recompute(Tagger(nn.LSTM, uses_it=False), torch.randn(3, 4, 8)).warning is None
