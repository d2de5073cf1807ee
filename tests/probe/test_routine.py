"""The short path must leave in the slot what the hooks would, whatever interrupts a run of like steps."""

import io
import random
from contextlib import nullcontext, suppress
from itertools import chain, groupby, islice, repeat

import pytest
import torch
import torch.distributed as dist
from support.training import WIDTH, Layer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import rankwatch
from rankwatch.probe.checks import reuse
from rankwatch.schema.checks import CheckLive
from rankwatch.schema.phases import OPERATIONS, PHASES, Phase
from rankwatch.schema.slot import COLLECTIVE_BYTES_AT, FIGURES_AT, SEQUENCES_AT, Column, Live

ODDITIES = (
    *("evaluation", "checkpoint", "accumulation", "unused batch", "two batches", "no batch", "text", "data section"),
    *("second call", "second optimizer", "closure", "failed update", "skipped update", "tensor rate", "count"),
    *("nan", "kept graph", "penalty", "recomputation", "collective", "generation", "update in backward"),
)
SETTLED_STEPS = 130  # Early in a run, most steps are ones that some hook must see.


class Script:
    def __init__(self, watched, ddp):
        self.watched, self.seen, self.odd, self.routine = watched, [], None, []
        self.layer = Layer(0.0002, 0.0004, self.spend)
        self.model = DistributedDataParallel(self.layer) if ddp else self.layer
        script = self

        class Optimizer(torch.optim.Optimizer):
            def step(self, closure=None):
                if closure:
                    closure()
                script.spend("optimizer", 0.0003)
                if script.odd == "failed update":
                    raise MemoryError

        self.optimizer, self.other = (Optimizer(self.layer.parameters(), {"lr": 0.1}) for _ in range(2))
        train = DataLoader(range(453), 4, collate_fn=self.collate)
        self.batches = chain.from_iterable(repeat(train))
        self.held_out = DataLoader(range(8), 4, collate_fn=self.collate)

    def collate(self, rows):
        self.spend("data", 0.0001)
        return ["text"] * len(rows) if self.odd == "text" else [torch.ones(len(rows), WIDTH)]

    def spend(self, phase, seconds):
        """Also note what a hang at this point would show."""
        live = self.watched.live
        self.seen.append((phase, live[Live.PHASE], live[Live.OPERATION], live[Live.STEPS]))
        (self.watched.device if self.watched.device and phase != "data" else self.watched).spend(phase, seconds)

    def loss(self):
        with rankwatch.section("data") if self.odd == "data section" else nullcontext():
            [x] = [torch.ones(3, WIDTH)] if self.odd == "no batch" else next(self.batches)[:1]
        if self.odd == "generation":
            with rankwatch.section("generate"):
                self.spend("generate", 0.0005)
        output = self.model(torch.ones(2, WIDTH) if isinstance(x, str) else x)
        if self.odd == "recomputation":
            output = checkpoint(torch.sin, output, use_reentrant=True)
        if self.odd == "update in backward":
            output.register_hook(lambda _: self.optimizer.step())
        if self.watched.context.info.world_size > 1:  # It runs where DDP waits for the gradients.
            queue = torch.autograd.Variable._execution_engine.queue_callback
            output.register_hook(lambda _: queue(lambda: self.spend("wait", 0.0006)))
        return output.sum() * (float("nan") if self.odd == "nan" else 1)

    def step(self, odd=None):
        self.odd = odd
        self.optimizer.param_groups[0]["lr"] = torch.tensor(0.5) if odd == "tensor rate" else 1 / (1 + len(self.seen))
        if odd == "closure":
            return self.optimizer.step(lambda: self.loss().backward())
        if odd == "accumulation":
            with getattr(self.model, "no_sync", nullcontext)():
                self.loss().backward()
        if odd == "unused batch":
            next(self.batches)
        loss = self.loss() + self.loss() if odd == "two batches" else self.loss()
        if odd == "penalty":
            scale = torch.ones(1, requires_grad=True)
            torch.autograd.grad((scale * scale).sum(), scale, create_graph=True)
        loss.backward(retain_graph=odd == "kept graph")
        self.spend("other", 0.00005)
        if odd == "collective":
            dist.all_reduce(torch.ones(5))
        if odd == "count":
            rankwatch.count(tokens=77)
        self.routine.append(self.watched.context.timeline.is_routine)
        if odd not in ("skipped update", "update in backward"):
            with suppress(MemoryError):
                self.optimizer.step()
        if odd in ("second call", "second optimizer"):
            (self.optimizer if odd == "second call" else self.other).step()
        if odd == "evaluation":
            with torch.no_grad():
                for [x] in self.held_out:
                    self.model(x)
        if odd == "checkpoint":
            with rankwatch.section("checkpoint"):
                self.watched.time.sleep(0.003)
        if self.watched.device:
            self.watched.device.item()
        live = self.watched.live
        self.seen.append((self.watched.context.timeline.batches.counts(), live[CheckLive.NONFINITE_STEP]))
        return None


def run(watch, plan, *, short_path, ddp, **options):
    watched = watch(**options)
    next(hook for hook in watched.probe.hooks if hook.name == "routine").on = short_path
    script = Script(watched, ddp)
    for odd in plan:
        script.step(odd)
    watched.context.timeline.close()
    watched.probe._turn_off()
    steps = [(watched.milliseconds(n), watched.size(n), watched.rates(n)) for n in range(2, watched.steps + 1)]
    return script, (steps, script.seen, list(watched.live[COLLECTIVE_BYTES_AT:SEQUENCES_AT]))


@pytest.mark.parametrize(("ddp", "gpu", "world_size"), [(False, False, 1), (True, False, 2), (True, True, 2)])
def test_both_paths_give_the_same_steps(world, watch, ddp, gpu, world_size):
    generator = random.Random(world_size + gpu)
    # After these two, the hooks look at the model's input in every step, so they come last.
    lasting = ["text", "generation"][:: 1 if gpu else -1]
    oddities = [odd for odd in generator.sample(ODDITIES, len(ODDITIES)) if odd not in lasting] + lasting
    plan = [None] * SETTLED_STEPS
    for odd in oddities:
        plan += [odd] * generator.choice((1, 1, 2)) + [None] * generator.randrange(7, 12)
    short, results = run(watch, plan, short_path=True, ddp=ddp, gpu=gpu, world_size=world_size)
    full, expected = run(watch, plan, short_path=False, ddp=ddp, gpu=gpu, world_size=world_size)
    assert sum(short.routine) > len(plan) / 3 and not any(full.routine)
    assert results == expected


def test_a_routine_step_shows_the_wait_for_gradients_and_the_first_nan(world, watch):
    script = Script(watch(world_size=2), ddp=True)
    while script.routine[-2:] != [False, True] or len(script.routine) < SETTLED_STEPS:
        script.step()
    step = script.watched.steps
    assert ("wait", PHASES.index(Phase.BACKWARD), OPERATIONS.index("gradient reduction"), step - 1) in script.seen
    assert script.watched.context.timeline.is_routine
    script.step("nan")
    assert script.watched.live[CheckLive.NONFINITE_STEP] == step + 1


def test_the_checks_see_the_passes_of_a_routine_step_that_never_ends(watch, monkeypatch):
    script, losses = Script(watch(), ddp=False), []
    while not script.watched.context.timeline.is_routine:
        script.step()
    monkeypatch.setattr(script.watched.context.checks, "see_backward", losses.append)
    for _ in range(10):
        script.step("skipped update")
    assert len(losses) == 9


def test_a_repeated_batch_is_followed_up_at_once_though_the_gpu_shows_it_in_a_routine_step(watch):
    watched, model = watch(gpu=True), torch.nn.Linear(4, 4)
    optimizer, rows = torch.optim.SGD(model.parameters(), lr=1e-6), torch.randn(2, 4)
    loader = DataLoader(range(20_000), 2, collate_fn=lambda _: rows if watched.steps > 500 else torch.randn(2, 4))
    for batch in loader:
        model(batch).sum().backward()
        watched.device.spend("backward", 0.002)
        if watched.steps % 8 == 7:
            watched.device.item()
        optimizer.step()
        if watched.context.info.symptoms:
            break
    [symptom] = watched.context.info.symptoms
    assert symptom.found_step - symptom.since_step < reuse.MIN_STEPS + 16


@pytest.mark.parametrize("gpu", [False, True])
def test_steps_of_ordinary_length_take_the_short_path_and_keep_every_loss_and_round(world, watch, monkeypatch, gpu):
    def train(short_path):
        watched = watch(gpu=gpu, world_size=2)
        next(hook for hook in watched.probe.hooks if hook.name == "routine").on = short_path
        torch.manual_seed(0)
        model, routine_steps, rounds = DistributedDataParallel(torch.nn.Linear(4, 4)), 0, []
        optimizer, checks = torch.optim.SGD(model.parameters(), lr=1e-3), watched.context.checks
        checks._run_round, listed = rounds.append, []
        checks.data._samples._write = lambda *listing: listed.append(listing)
        for x in DataLoader(torch.randn(1280, 4), 2):
            model(x).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            watched.time.sleep(0.07)
            if gpu:
                watched.device.item()
            optimizer.step()
            routine_steps += watched.context.timeline.is_routine
        watched.probe._turn_off()
        return routine_steps, rounds, bytes(watched.live[FIGURES_AT:]), listed

    monkeypatch.setattr("rankwatch.probe.checks.checks.thread_time", float)  # Rounds are spaced by what they cost.
    monkeypatch.setattr("rankwatch.probe.figures.writer.monotonic", float)
    (routine_steps, *results), (_, *expected) = train(True), train(False)
    assert routine_steps > 400 and len(results[2]) == 512
    assert results == expected and results[0][-2:] == [624, 640] and any(results[1])


def routine_steps_of_40_ms(watched, rows=lambda: 2):
    """Yields the optimizer after each step, from the first routine one on."""
    model, has_begun = DistributedDataParallel(torch.nn.Linear(4, 4)), False
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for x in DataLoader(torch.randn(8000, 4), 8):
        model(x[: rows()]).square().mean().backward()
        watched.time.sleep(0.04)
        optimizer.step()
        if has_begun := has_begun or watched.context.timeline.is_routine:
            yield optimizer


def test_routine_steps_read_the_size_of_the_models_input_every_few_steps(world, watched):
    sizes = [
        watched.totals(watched.steps)[Column.INPUT_ELEMENTS]
        for _ in routine_steps_of_40_ms(watched, lambda: 1 + watched.steps % 7)
    ]
    assert len(sizes) > 400 and max(len(list(run)) for _, run in groupby(sizes)) <= 4


def test_routine_steps_after_a_save_are_published_within_half_a_second(world, watched):
    steps = routine_steps_of_40_ms(watched)
    optimizer = next(each for each in steps if watched.steps == 642)
    assert watched.context.timeline.is_routine
    torch.save(optimizer.state_dict(), io.BytesIO())
    list(islice(steps, 12))
    assert len(watched.context.info.checkpoints.checkpoints[-1].batches.whole) == 3
    assert watched.context.timeline.is_routine


def test_long_steps_always_go_through_the_hooks(watch):
    script = Script(watch(), ddp=False)
    for _ in range(SETTLED_STEPS):
        script.step()
    assert any(script.routine)
    for _ in range(40):
        script.watched.time.sleep(0.3)
        script.step()
    assert not any(script.routine[-30:])


def test_a_fault_on_the_short_path_leaves_the_hooks_to_it(watch, monkeypatch):
    script = Script(watch(faults=("routine",)), ddp=False)
    while not script.watched.context.timeline.is_routine:
        script.step()
    monkeypatch.setattr("rankwatch.probe.routine.batch_size", lambda *_: 1 / 0)
    before = script.watched.steps
    for _ in range(5):
        script.step()
    assert script.watched.steps == before + 5
    assert script.watched.milliseconds(before + 5) == {
        "data": 0.1,
        "forward": 0.2,
        "backward": 0.4,
        "other": 0.05,
        "optimizer": 0.3,
    }
