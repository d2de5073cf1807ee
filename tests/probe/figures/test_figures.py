"""The loss, the gradient norm and logged values, as the agent reads them from the slot."""

import math
import threading

import numpy as np
import pytest
import torch
from torch.nn.utils import clip_grad_norm_  # Before the probe starts, as in most scripts.
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import rankwatch
from rankwatch.agent.ranks.figures import FigureReader, node_points
from rankwatch.schema.figures import MAX_VALUES, RING_POINTS


class Script:
    def __init__(self, watched):
        self.watched, self.reader = watched, FigureReader(watched.live)
        self.weight = torch.nn.Parameter(torch.ones(2))
        self.optimizer = torch.optim.SGD([self.weight], lr=0.0)

    def loss(self, value):
        return (self.weight * value).mean()

    def step(self, seconds=0.05):
        self.watched.spend("optimizer", seconds)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def latest(self, name="loss"):
        return (self.reader.latest() or {}).get(name)

    def curve(self, name="loss"):
        return {point.step: point.mean for point in node_points([self.reader]) if point.name == name}


@pytest.fixture
def script(watched):
    return Script(watched)


def one_pass(script):
    script.loss(3.0).backward()


def divided(script):
    for value in (1.0, 2.0, 6.0):
        (script.loss(value) / 3).backward()


def weighted(script):
    for value, share in ((2.0, 0.75), (6.0, 0.25)):
        (share * script.loss(value)).backward()


def undivided(script):
    for value in (1.0, 2.0, 6.0):
        script.loss(value).backward()


def undivided_with_a_branch_for_no_sync(script):
    for number, value in enumerate(DataLoader([2.0, 4.0], batch_size=None)):
        script.watched.spend("forward", 0.01)
        if number:
            script.loss(value).backward()
        else:
            script.loss(value).backward(retain_graph=False)


def two_terms(script):
    script.loss(1.0).backward()
    script.loss(2.0).backward()


def scaled_by_hand(script):
    for value in (2.0, 4.0):
        ((script.loss(value) / 2).double() * 2.0**16).backward()


def overwritten_for_logging(script):
    loss = script.loss(3.0)
    loss.backward()
    loss.detach().mul_(8)


def with_a_penalty(script):
    torch.autograd.grad(script.loss(9.0), script.weight)
    script.loss(3.0).view(1).backward()


LOOPS = [
    one_pass,
    divided,
    weighted,
    undivided,
    undivided_with_a_branch_for_no_sync,
    two_terms,
    scaled_by_hand,
    overwritten_for_logging,
    with_a_penalty,
]


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("loop", LOOPS)
def test_the_loss_is_what_the_script_would_log(watch, loop, gpu):
    script = Script(watch(gpu=gpu))
    for _ in range(3):
        loop(script)
        script.step()
    assert script.curve()[1] == script.curve()[2] == script.latest() == pytest.approx(3.0)


@pytest.mark.parametrize("divisor", [None, 2])
def test_a_grad_scaler_is_undone_even_as_it_skips_steps(script, divisor):
    scaler = torch.amp.GradScaler("cpu", init_scale=1000.0, growth_interval=1)
    for overflows in (False, True, False, False):
        for value in (2.0, 4.0):
            loss = script.loss(value + 100 * overflows)
            scaler.scale(loss / divisor if divisor else loss).backward()
        if overflows:
            script.weight.grad[0] = math.inf
        scaler.step(script.optimizer)
        scaler.update()
        script.optimizer.zero_grad()
    assert script.curve() == pytest.approx({1: 3.0, 2: 3.0, 3: 3.0})


def test_a_gan_shows_the_loss_of_the_optimizer_that_ends_the_step(script):
    generator = torch.nn.Parameter(torch.ones(()))
    other = torch.optim.SGD([generator], lr=0.0)
    for _ in range(4):
        two_terms(script)
        script.step()
        (generator * 50).backward()
        other.step()
    assert script.curve() == {1: 3.0, 2: 3.0, 3: 3.0, 4: 3.0}


def test_a_checkpointed_loss_is_not_computed_an_extra_time(script):
    calls = []

    def compute(weight):
        calls.append(1)
        return weight.mean() * torch.tensor(3.0)

    checkpoint(compute, script.weight, use_reentrant=False).backward()
    script.step()
    assert (len(calls), script.latest()) == (2, 3.0)


def test_a_pipeline_gives_the_mean_of_its_micro_batches(world, script):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    model, losses = torch.nn.Linear(2, 1), []
    optimizer, stage = torch.optim.SGD(model.parameters(), lr=0.1), PipelineStage(model, 0, 1, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 4, loss_fn=torch.nn.functional.mse_loss)
    for _ in range(2):
        schedule.step(torch.arange(16.0).view(8, 2), target=torch.ones(8, 1), losses=losses)
        optimizer.step()
    assert script.latest() == pytest.approx(torch.stack(losses).mean().item())


def test_a_pass_that_starts_from_activations_is_no_loss(script):
    (script.weight * 2).backward(torch.ones(2))
    script.step()
    assert script.reader.latest() is None


def clip_in_two_calls(weight):
    norm = torch.nn.utils.get_total_norm([weight.grad])
    torch.nn.utils.clip_grads_with_norm_([weight], 1.0, total_norm=norm)


@pytest.mark.parametrize(
    ("measure", "expected"),
    [
        (lambda weight: clip_grad_norm_([weight], 1.0), 5.0),
        (lambda weight: torch.nn.utils.get_total_norm([weight.grad]), 5.0),
        (clip_in_two_calls, 5.0),
        (lambda weight: torch.nn.utils.get_total_norm([weight]), None),
        (lambda weight: None, None),
    ],
)
def test_the_gradient_norm_is_the_scripts_own_before_clipping(script, measure, expected):
    (script.weight * torch.tensor([3.0, 4.0])).sum().backward()
    measure(script.weight)
    script.step()
    assert script.latest("gradient_norm") == expected


def test_clipping_and_logging_still_compile_whole(script):
    @torch.compile(fullgraph=True, backend="eager")
    def clip(weight):
        rankwatch.log(inside=weight.sum())
        return clip_grad_norm_([weight], 1.0)

    (script.weight * torch.tensor([3.0, 4.0])).sum().backward()
    assert clip(script.weight) == 5.0


def test_nothing_waits_for_the_device(watch):
    watched = watch(gpu=True)
    script, began = Script(watched), watched.time.now()
    for number in range(1, 6):
        watched.device.spend("forward", 1.0)
        script.loss(float(number)).backward()
        clip_grad_norm_([script.weight], 100.0)
        script.optimizer.step()
        rankwatch.log(reward=torch.tensor(number / 8))
    assert watched.time.now() - began < 0.001 and script.reader.latest() is None
    watched.time.sleep(3.5)
    rankwatch.log()
    assert (script.latest(), script.latest("value/reward")) == (3.0, 3 / 8)
    assert script.curve() == {1: 1.0, 2: 2.0, 3: 3.0} and list(script.curve("gradient_norm")) == [1, 2, 3]


def test_nothing_is_read_during_graph_capture(watch):
    watched = watch(gpu=True)
    script = Script(watched)
    with watched.device.capture():
        one_pass(script)
        clip_grad_norm_([script.weight], 1.0)
        rankwatch.log(reward=torch.ones(()))
    rankwatch.step()
    assert script.reader.latest() is None


def test_short_steps_are_read_now_and_then_but_no_logged_value_is_missed(script):
    for number in range(1, 701):
        script.loss(float(number)).backward()
        script.step(0.001)
        rankwatch.log(every=number, rare=number if number % 99 == 0 else None)
    curve = script.curve()
    assert all(step == value for step, value in curve.items())
    assert list(curve)[:32] == list(range(1, 33)) and list(curve)[-2:] == [640, 672]
    assert script.curve("value/every") == curve and script.latest("value/every") == 700
    assert list(script.curve("value/rare")) == list(range(99, 700, 99))


def test_a_value_belongs_to_the_step_whose_batch_it_describes(script):
    for number in DataLoader([1, 2, 3], batch_size=None):
        rankwatch.log(before=number)
        one_pass(script)
        script.step()
        rankwatch.log(after=0)
        rankwatch.log(after=number)
    assert script.curve("value/before") == script.curve("value/after") == {1: 1, 2: 2, 3: 3}


def test_a_value_keeps_its_step_in_a_long_run_of_equal_short_steps(script):
    for number in DataLoader(range(1, 301), batch_size=None):
        rankwatch.log(before=number if number % 33 == 0 else None)
        one_pass(script)
        script.step(0.001)
        rankwatch.log(after=number if number % 33 == 0 else None)
    assert script.curve("value/before") == script.curve("value/after") == {step: step for step in range(33, 301, 33)}


def test_an_evaluation_before_training_does_not_hide_the_first_losses(watch, monkeypatch):
    # An optimizer that an earlier test left behind would make this a training job from the start.
    monkeypatch.setattr("rankwatch.probe.hooks.inference.was_built", lambda _kind: False)
    watched = watch()
    model = torch.nn.Sequential(torch.nn.Linear(2, 1))  # The probe stops watching a class once it has been a layer.
    with torch.no_grad():
        for batch in DataLoader(torch.ones(100, 2)):
            model(batch)
    assert watched.steps > 90
    script = Script(watched)
    for _ in range(3):
        one_pass(script)
        script.step()
    assert script.curve() == {1: 3.0, 2: 3.0, 3: 3.0}


def test_log_takes_any_real_number(script):
    numbers = [2, 2.0, np.float32(2), np.array([2]), torch.tensor([[2]]), torch.tensor(2.0, requires_grad=True).half()]
    rankwatch.log(**{f"eval/é {index}": number for index, number in enumerate(numbers)}, done=True, loss=-math.inf)
    expected = {f"value/eval/é {index}": 2.0 for index in range(len(numbers))}
    assert script.reader.latest() == expected | {"value/done": 1.0, "value/loss": -math.inf}
    assert script.curve("value/loss") == {}


@pytest.mark.parametrize(
    "value", ["0.7", [1.0], 1j, 10**400, np.ones(2), torch.ones(2), torch.ones((), device="meta"), torch.tensor(1j)]
)
def test_a_bad_value_is_named_once_and_the_rest_are_logged(script, capfd, value):
    for _ in range(2):
        rankwatch.log(bad=value, good=1)
    assert script.reader.latest() == {"value/good": 1.0}
    assert capfd.readouterr().err.count("rankwatch.log() ignores bad, which is ") == 1


def test_names_are_limited_aloud(script, capfd):
    rankwatch.log(**{"a\0\ud800": 1, "x" * 129: 1})
    rankwatch.log(**{f"name_{number}": number for number in range(MAX_VALUES + 5)})
    assert len(script.reader.latest()) == MAX_VALUES
    first, second = capfd.readouterr().err.splitlines()
    assert "must be 1 to 128 bytes" in first and "at most 64 names, so it ignores name_64 " in second


def test_another_thread_may_log_numbers_but_never_touches_the_device(watch, capfd):
    script = Script(watch(gpu=True))
    thread = threading.Thread(target=lambda: rankwatch.log(number=1, tensor=torch.ones(())))
    thread.start()
    thread.join()
    assert script.reader.latest() == {"value/number": 1.0} and "another thread" in capfd.readouterr().err


def test_points_are_kept_until_delivered_and_the_ring_keeps_the_newest(script):
    for step in range(RING_POINTS // 32):
        script.step()
        rankwatch.log(**{f"name_{number}": step for number in range(MAX_VALUES)})
    steps = list(script.curve("value/name_0"))
    assert steps == list(script.curve("value/name_0")) == list(range(steps[0], 65)) and 30 < steps[0] < 40
    script.reader.delivered()
    assert node_points([script.reader]) == ()
