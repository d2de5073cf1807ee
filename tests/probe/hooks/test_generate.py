"""Generation, on stand-ins for transformers and TRL. It takes 32 ms, forward 2, backward 4 and the optimizer 8."""

import sys
from itertools import islice
from types import ModuleType, SimpleNamespace

import pytest
import torch
from support.training import WIDTH, CostlySGD, Layer, train_step
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import rankwatch

COMPUTE = {"forward": 2, "backward": 4, "optimizer": 8}
ROLLOUTS, LENGTH = 6, 10


@pytest.fixture
def start(watch, world, monkeypatch):
    def module(name, **members):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))
        vars(sys.modules[name]).update(members)

    def start(wrapped=True, gpu=False):
        class GenerationMixin:
            @torch.no_grad()
            def generate(self, _prompts=None):
                for _ in range(16):
                    self(torch.ones(ROLLOUTS, 1, dtype=torch.int64))
                return torch.ones(ROLLOUTS, LENGTH, dtype=torch.int64)

        class GRPOTrainer:
            def _generate(self, prompts):
                self.model.generate(prompts)
                return [[1, 2]] * ROLLOUTS, [[3] * length for length in range(1, ROLLOUTS + 1)], None

        module("transformers.generation.utils", GenerationMixin=GenerationMixin)
        module("trl.trainer.grpo_trainer", GRPOTrainer=GRPOTrainer)
        watched = watch(gpu=gpu)
        spend = watched.device.spend if gpu else watched.spend
        policy = type("Policy", (nn.Sequential, GenerationMixin), {})(
            nn.Embedding(4, WIDTH), Layer(0.002, 0.004, spend)
        )
        trainer = GRPOTrainer()
        trainer.model = policy
        model = DistributedDataParallel(policy) if wrapped else policy
        optimizer = CostlySGD(policy.parameters(), 0.008, spend)
        return watched, SimpleNamespace(policy=policy, model=model, optimizer=optimizer, trainer=trainer)

    return start


def prompts(count):
    return DataLoader(torch.ones(2 * count, 4, dtype=torch.int64), batch_size=2)


@pytest.mark.parametrize("wrapped", [True, False])
@pytest.mark.parametrize("source", [prompts, range])
def test_rollouts_are_generate_and_are_what_is_counted(start, wrapped, source):
    watched, job = start(wrapped)
    for prompt in source(5):
        rollouts = job.policy.generate(prompt)
        train_step(job.model, job.optimizer, rollouts)
    assert [watched.milliseconds(step) for step in range(2, 6)] == [COMPUTE | {"generate": 32}] * 4
    assert [watched.size(step) for step in range(1, 6)] == [(ROLLOUTS, ROLLOUTS * LENGTH)] * 5


def test_rollouts_are_timed_on_the_device(start):
    watched, job = start(gpu=True)
    for prompt in prompts(4):
        train_step(job.model, job.optimizer, job.policy.generate(prompt))
    watched.device.item()
    watched.context.timeline.clock.device.read()
    assert watched.milliseconds(4) == COMPUTE | {"generate": 32}


def test_rollouts_of_several_prompts_feed_one_pass(start):
    watched, job = start()
    source = iter(prompts(9))
    for _ in range(3):
        train_step(job.model, job.optimizer, torch.cat([job.policy.generate(each) for each in islice(source, 3)]))
    assert (watched.milliseconds(3), watched.size(3)[0]) == (COMPUTE | {"generate": 96}, 3 * ROLLOUTS)


def test_a_new_loader_over_the_rollouts(start):
    watched, job = start()
    for _ in range(2):
        for batch in DataLoader(job.policy.generate(), batch_size=3):
            train_step(job.model, job.optimizer, batch)
    assert watched.milliseconds(3) == COMPUTE | {"generate": 32}


@pytest.mark.parametrize("how", ["over a loader", "in a section", "a sample"])
@pytest.mark.parametrize("source", [prompts, lambda count: iter(prompts(count).dataset.split(2))])
def test_generation_that_trains_nothing_is_eval(start, how, source):
    watched, job = start()
    for step, batch in enumerate(source(5), 1):
        train_step(job.model, job.optimizer, batch)
        if step == 3 and how == "over a loader":
            for prompt in prompts(1):
                job.policy.generate(prompt)
        elif step == 3 and how == "in a section":
            with rankwatch.section("eval"), rankwatch.section("generate"):
                job.policy.generate()
        elif step == 3:
            job.policy.generate()
    assert (watched.milliseconds(4), watched.size(4)) == (COMPUTE | {"eval": 32}, (2, 8))


def test_a_section_marks_rollouts_from_a_server(start):
    watched, job = start()
    for _ in prompts(3):
        with rankwatch.section("generate"):
            watched.time.sleep(0.032)
        train_step(job.model, job.optimizer, torch.ones(ROLLOUTS, LENGTH, dtype=torch.int64))
    assert (watched.milliseconds(3), watched.size(3)) == (COMPUTE | {"generate": 32}, (ROLLOUTS, ROLLOUTS * LENGTH))


def test_trls_tokens_leave_out_padding(start):
    watched, job = start()
    sampler = [[0, 1], [2, 3], [4, 5]]  # Shared, as if the second loader's had been given the address of the first's.
    for batch in DataLoader([{"prompt": "a b"}] * 6, batch_sampler=sampler, collate_fn=list):
        job.trainer._generate(batch)
        for half in torch.ones(ROLLOUTS, LENGTH, dtype=torch.int64).chunk(2):
            job.model(input=half).sum().backward()
        job.optimizer.step()
    assert watched.milliseconds(3)["generate"] == 32
    assert [watched.size(step) for step in (1, 2, 3)] == [(ROLLOUTS, 2 * ROLLOUTS + 21)] * 3
    for batch in DataLoader(prompts(3).dataset, batch_sampler=sampler):
        train_step(job.model, job.optimizer, batch)
    assert watched.size(4) == (2, 8)
