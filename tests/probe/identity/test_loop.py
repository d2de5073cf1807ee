import threading

import pytest
import torch

from rankwatch.base.frames import Frame, TrainingLoop, where_of

COACH = "/env/site-packages/coach.py"
SOURCE = """
def step(optimizer, spend):
    spend("step", 0.1)
    optimizer.step()

def fit(optimizer, spend):
    for _ in range(4):
        step(optimizer, spend)

def fit_with_no_loader(model, optimizer, make_batch, spend):
    for _ in range(12):
        spend("step", 0.1)
        model(make_batch(2, 2)).sum().backward()
        optimizer.step()
"""


@pytest.fixture
def coach():
    exec(compile(SOURCE, COACH, "exec"), functions := {})
    return functions


def optimizer():
    return torch.optim.SGD([torch.nn.Parameter(torch.ones(1))], lr=0.1)


def test_a_call_that_lasts_for_many_steps_is_a_trainer(watched, coach):
    coach["fit"](optimizer(), watched.spend)
    call = watched.context.info.loop.trainer_call
    assert (call.file, call.function) == (__file__, "test_a_call_that_lasts_for_many_steps_is_a_trainer")


def test_a_trainer_whose_lines_the_probe_follows_is_found_too(watched, coach):
    model = torch.nn.Linear(2, 2)
    coach["fit_with_no_loader"](model, torch.optim.SGD(model.parameters()), torch.randn, watched.spend)
    assert watched.context.info.loop.trainer_call.file == __file__


def test_a_call_for_each_step_is_not(watched, coach):
    own = optimizer()
    for _ in range(4):
        coach["step"](own, watched.spend)
    call = watched.context.info.loop.trainer_call  # If any, the line that started pytest.
    assert watched.steps == 4
    assert call is None or call.file != __file__


def test_the_thread_that_steps_is_named(watched):
    def train():
        own = optimizer()
        own.param_groups[0]["params"][0].sum().backward()
        own.step()

    thread = threading.Thread(target=train, name="worker")
    thread.start()
    thread.join()
    assert watched.context.info.loop.thread == "worker"


TORCH, SOCKET = Frame("/env/site-packages/torch/a.py", 1, "a"), Frame("/usr/lib/python3.11/socket.py", 1, "b")
INSTALLED, CALL, OWN = Frame(COACH, 1, "fit"), Frame("/src/train.py", 9, "main"), Frame("/src/train.py", 3, "load")


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        ([SOCKET, INSTALLED, OWN, INSTALLED, CALL], OWN),
        ([SOCKET, TORCH, INSTALLED, CALL], INSTALLED),
        ([SOCKET, TORCH, INSTALLED], INSTALLED),
        ([TORCH, CALL, INSTALLED], CALL),
        ([SOCKET, TORCH], None),
    ],
)
def test_where(frames, expected):
    assert where_of(frames, TrainingLoop(trainer_call=CALL)) == expected
