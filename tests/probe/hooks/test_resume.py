"""Two attempts of a real training loop: the second's checkpoint is found, and a bad resume gets its cause."""

import gc
import os
import pickle
import shutil
import threading
import weakref
from copy import deepcopy
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import count
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from support.history import attempt
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import rankwatch
from rankwatch.detectors.consistency.resume_mismatch import detect
from rankwatch.probe.resume import readings
from rankwatch.probe.resume.readings import mark_file
from rankwatch.schema.history import AttemptCheckpoints, Origin
from rankwatch.schema.settings import Settings
from rankwatch.state.job import Job
from rankwatch.state.lineage import Resumption, find_origin

pytestmark = pytest.mark.filterwarnings("ignore:.*(distributed is disabled|TypedStorage|existing checkpoint)")
EPOCH_STEPS = 20
DATA = TensorDataset(*torch.randn(2, 8 * EPOCH_STEPS, 4, generator=torch.Generator().manual_seed(0)))
ALL = frozenset({"model", "optimizer", "scheduler", "epoch", "position"})


def wait_for_a_later_file_time(folder):
    """Steps here take no real time, so two files could otherwise get the same time from the file system's clock."""
    (marker := folder / "clock").touch()
    before = marker.stat().st_mtime_ns
    while marker.stat().st_mtime_ns == before:
        marker.touch()


class Script:
    def __init__(self, watched, path, form="torch", kind=torch.optim.AdamW, shuffle=True, seed=0, seconds=0.3):
        torch.manual_seed(seed)
        self.watched, self.path, self.form = watched, path, form
        self.model = torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Linear(64, 4))
        self.optimizer = kind(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: min((step + 1) / 15, 1))
        self.loader = DataLoader(DATA, 8, sampler=DistributedSampler(DATA, 1, 0, shuffle))
        self.epoch, self.position, self.seconds = 0, 0, seconds

    def train(self, steps, save_after=()):
        made = count(1)
        while True:
            self.loader.sampler.set_epoch(self.epoch)
            for index, (inputs, targets) in enumerate(self.loader):
                if index >= self.position:
                    self.watched.spend("forward", self.seconds)
                    self.optimizer.zero_grad()
                    torch.nn.functional.mse_loss(self.model(inputs), targets).backward()
                    self.optimizer.step()
                    self.scheduler.step()
                    self.position, step = index + 1, next(made)
                    if step in save_after:
                        self.save()
                    if step == steps:
                        return self.end()
            self.epoch, self.position = self.epoch + 1, 0

    def end(self):
        for on_close in self.watched.context.on_close:
            on_close(False)
        self.watched.probe._turn_off()
        return self.watched.context.info.checkpoints

    def save(self):
        self.path.mkdir(exist_ok=True)
        with rankwatch.section("checkpoint" if self.form == "section" else "save"):
            state = {"model": self.model.state_dict(), "scheduler": self.scheduler.state_dict()}
            state |= {"epoch": self.epoch, "position": self.position}
            if self.form != "section":
                state["optimizer"] = self.optimizer.state_dict()
            if self.form == "distributed":
                model, optimizer = get_state_dict(self.model, self.optimizer)
                dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=self.path / "shards")
            elif self.form == "safetensors":
                save_file(state["model"], self.path / "model.safetensors")
            if self.form == "thread":
                (saver := threading.Thread(target=torch.save, args=(deepcopy(state), self.path / "state"))).start()
                saver.join()
            elif self.form in ("torch", "legacy"):
                torch.save(state, self.path / "draft", _use_new_zipfile_serialization=self.form == "torch")
                (self.path / "draft").rename(self.path / "state")
            else:
                plain = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.numpy, state)
                (self.path / "state").write_bytes(pickle.dumps(plain))
        wait_for_a_later_file_time(self.path)

    def load(self, parts=ALL):
        if self.form in ("torch", "legacy", "thread"):
            state = torch.load(self.path / "state")
        else:
            plain = pickle.loads((self.path / "state").read_bytes())
            state = torch.utils._pytree.tree_map_only(type(torch.zeros(1).numpy()), torch.tensor, plain)
        if self.form == "distributed":
            model, optimizer = get_state_dict(self.model, self.optimizer)
            wanted = {"model": model} | ({"optimizer": optimizer} if "optimizer" in parts else {})
            dcp.load(wanted, checkpoint_id=self.path / "shards")
            if "optimizer" in parts:
                set_state_dict(self.model, self.optimizer, model_state_dict=model, optim_state_dict=optimizer)
            state["model"], parts = model, parts - {"optimizer"}
        elif self.form == "safetensors":
            state["model"] = load_file(self.path / "model.safetensors")
        for name in sorted(parts & state.keys()):
            if name in ("epoch", "position"):
                setattr(self, name, state[name])
            else:
                getattr(self, name).load_state_dict(state[name])
        if "scheduler" in parts:
            self.optimizer.param_groups[0]["lr"] = self.scheduler.get_last_lr()[0]
        return self


@pytest.fixture
def script(watch, tmp_path):
    return lambda gpu=False, **options: Script(watch(gpu=gpu), tmp_path / "checkpoint", **options)


def judge(first, second, steps=50, **facts):
    """The step that the second attempt resumed from, and the causes of its findings."""
    earlier = (
        attempt("a", 0, steps),
        AttemptCheckpoints(process_started_at=0, start=first.start, checkpoints=first.checkpoints),
    )
    origin, checkpoint = find_origin(second.start, [earlier])
    if checkpoint is None:
        return origin
    job = Job(Settings())
    job.attempt.resumption = Resumption(
        start=second.start, checkpoint=checkpoint, beginning=first.start, attempt_number=1, **facts
    )
    return origin.step, [finding.cause for finding in detect(job, [])]


@pytest.mark.parametrize("form", ["torch", "legacy", "distributed", "safetensors", "thread", "pickle"])
def test_a_right_resume_is_found_and_silent_in_any_format(script, form):
    first = script(form=form).train(35, save_after=(10, 30))
    assert judge(first, script(form=form, seed=1).load().train(4)) == (30, [])


def test_safe_open_can_still_be_used_as_a_class(watched, tmp_path):
    from safetensors.torch import safe_open

    save_file({"weight": torch.ones(2)}, tmp_path / "model")
    opened = safe_open(tmp_path / "model", framework="pt")
    assert opened.keys() == ["weight"]
    assert isinstance(opened, safe_open) and not isinstance("model", safe_open)
    assert isinstance(None, safe_open | None)  # As in an annotation.


def test_a_section_is_a_checkpoint_whatever_it_writes(script):
    options = {"form": "section", "kind": torch.optim.SGD}
    assert judge(script(**options).train(35, save_after=(10, 30)), script(**options).load().train(4)) == (30, [])


@pytest.mark.parametrize("steps", [35, 30], ids=["killed later", "stopped at the save"])
@pytest.mark.parametrize(
    ("forgotten", "causes"),
    [
        ("", []),
        ("scheduler", ["learning_rate"]),
        ("optimizer", ["optimizer_state"]),
        ("position", ["data_order"]),
        ("epoch position", ["data_order"]),
        ("model", ["loss"]),
        ("scheduler optimizer epoch position", ["learning_rate", "optimizer_state", "data_order"]),
    ],
)
def test_what_was_not_restored_is_the_cause(script, steps, forgotten, causes):
    first = script().train(steps, save_after=(10, 30))
    assert judge(first, script().load(ALL - set(forgotten.split())).train(4)) == (30, causes)


@pytest.mark.parametrize(("forgotten", "causes"), [(set(), []), ({"epoch", "position"}, ["data_order"])])
def test_steps_so_short_that_most_hooks_are_skipped(script, forgotten, causes):
    first = script(seconds=0.001).train(115, save_after=(110,))
    assert judge(first, script(seconds=0.001).load(ALL - forgotten).train(4), steps=115) == (110, causes)


def test_an_optimizer_that_distributed_checkpointing_only_primed_is_empty(script):
    first = script(form="distributed").train(35, save_after=(30,))
    assert judge(first, script(form="distributed").load(ALL - {"optimizer"}).train(4)) == (30, ["optimizer_state"])


@pytest.mark.parametrize("steps", [45, 40])
def test_after_a_whole_epoch_unshuffled_data_rightly_starts_again(script, steps):
    first = script(shuffle=False).train(steps, save_after=(40,))
    assert judge(first, script(shuffle=False).load().train(4)) == (40, [])


def test_after_a_whole_epoch_shuffled_data_should_not(script):
    first = script().train(40, save_after=(40,))
    assert judge(first, script().load(ALL - {"epoch", "position"}).train(4)) == (40, ["data_order"])


def test_a_rate_that_was_lowered_on_purpose_is_no_finding(script):
    first, second = script().train(35, save_after=(30,)), script().load()
    second.scheduler.base_lrs[0] = second.optimizer.param_groups[0]["lr"] = 0.005
    assert judge(first, second.train(4)) == (30, [])


def test_a_decay_that_passes_the_rates_of_the_warm_up_is_no_finding(script):
    def decaying():
        own = script()
        own.scheduler.lr_lambdas[0] = lambda step: min((step + 1) / 15, (38 - step) / 40)
        return own

    first = decaying().train(30, save_after=(30,))  # As on preemption, so no step after the save was seen.
    assert judge(first, decaying().load().train(4), steps=30) == (30, [])


@pytest.mark.parametrize("seeds", [(1, 2), (1, 1)], ids=["another model", "the same model, downloaded again"])
def test_a_pretrained_model_as_large_as_the_checkpoint_is_not_the_checkpoint(script, tmp_path, seeds):
    def fine_tune(name, seed, steps):
        torch.manual_seed(seed)
        (path := tmp_path / name / "model.safetensors").parent.mkdir()
        save_file(torch.nn.Sequential(torch.nn.Linear(4, 64), torch.nn.Linear(64, 4)).state_dict(), path)
        own = script(form="safetensors")
        own.model.load_state_dict(load_file(path))
        return own.train(steps, save_after=(10,))

    first, second = fine_tune("one", seeds[0], 12), fine_tune("other", seeds[1], 4)
    assert second.start.files[0].size_bytes == first.checkpoints[0].files[0].size_bytes
    assert judge(first, second) == (Origin() if seeds[0] == seeds[1] else None)


def test_a_copy_of_the_checkpoint_is_known_by_its_size_if_it_restored_the_optimizer(script, tmp_path):
    kind = partial(torch.optim.SGD, momentum=0.9)  # It keeps no count of steps.
    first, second = script(kind=kind).train(12, save_after=(10,)), script(kind=kind)
    second.path = shutil.copytree(second.path, tmp_path / "copy", copy_function=shutil.copy)
    os.utime(second.path / "state", (0, 0))
    assert judge(first, second.load(ALL - {"model"}).train(4)) == (10, ["loss"])


@pytest.mark.parametrize("seed", [0, 1])
def test_a_start_with_nothing_loaded_is_from_the_beginning(script, seed):
    assert judge(script().train(12, save_after=(10,)), script(seed=seed).train(4)) == Origin()


def test_a_save_that_was_never_reported_is_placed_by_the_optimizers_count(script):
    first = script().train(35, save_after=(10, 30))
    unseen = replace(first, checkpoints=first.checkpoints[:1])
    assert judge(unseen, script().load().train(4)) == Origin(attempt="a", step=30)


def test_trial_steps_before_the_load_are_not_the_start(script):
    first, second = script().train(35, save_after=(30,)), script()
    second.model(torch.ones(1, 4)).sum().backward()
    second.optimizer.step()
    assert judge(first, second.load().train(4)) == (30, [])


@pytest.mark.parametrize(
    ("after", "causes"), [((4.0, 3.9, 3.8), ["loss"]), ((9.0, 2.0, 2.1), []), ((2.4, 2.5, 2.4), []), ((1, 1, 1), [])]
)
def test_a_jump_in_loss_must_be_large_and_last(script, after, causes):
    first, second = script().train(12, save_after=(10,)), script().load().train(4)
    assert judge(first, second, losses_before=(2.0, 2.1, 1.9, 2.05), losses_after=after) == (10, causes)


@pytest.mark.parametrize(("restores", "causes"), [(True, []), (False, ["data_order"])])
@pytest.mark.parametrize("wrapped", [False, True], ids=["plain", "in DDP"])
def test_batches_that_no_loader_makes(script, world, wrapped, restores, causes):
    def train(own, steps, generator):
        model = torch.nn.parallel.DistributedDataParallel(own.model) if wrapped else own.model
        for step in range(1, steps + 1):
            inputs = torch.randn(8, 4, generator=generator)
            own.watched.spend("forward", 0.3)
            loss = model(inputs).square().mean()
            own.optimizer.zero_grad()
            loss.backward()
            own.optimizer.step()
            own.scheduler.step()
            if step == 30:
                own.save()
                states.append(generator.get_state())
        return own.end()

    states, generator = [], torch.Generator()
    first = train(script(), 36, generator.manual_seed(0))
    second = train(script().load(), 6, generator.set_state(states[0]) if restores else generator.manual_seed(0))
    assert judge(first, second) == (30, causes)


@pytest.mark.parametrize("tick_seconds", [1, 100], ids=["saved at different times", "within one tick of the clock"])
@pytest.mark.parametrize("loaded", [10, 20, 30])
def test_with_no_optimizer_the_file_shows_the_checkpoint(watch, tmp_path, monkeypatch, loaded, tick_seconds):
    def stamp_and_mark(target):
        """Date the file as a file system with this tick would, if each step took a second."""
        seconds = int(Path(target).stem) // tick_seconds * tick_seconds
        os.utime(target, (seconds, seconds))
        return mark_file(target)

    def train(steps, load=None):
        watched = watch()
        weights = torch.load(tmp_path / load) if load else torch.zeros(4)
        for step in range(1, steps + 1):
            watched.spend("forward", 0.3)
            rankwatch.step()
            if step % 10 == 0:
                torch.save(weights + step, tmp_path / f"{step}.pt")
        watched.probe._turn_off()
        return watched.context.info.checkpoints

    monkeypatch.setattr(readings, "mark_file", stamp_and_mark)
    assert judge(train(35), train(5, load=f"{loaded}.pt")) == (loaded, [])


def test_a_script_that_logs_from_state_dict_soon_stops_counting_as_saving(script):
    own = script()
    own.scheduler.step = own.optimizer.state_dict
    assert own.train(40, save_after=(35,)).checkpoints[-2].step == 16


def test_the_hook_stays_if_another_thread_may_be_running_the_hooks(script):
    own = script()
    other = threading.Thread(target=torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1).step)
    other.start()
    other.join()
    own.train(10)
    assert -1 in import_module("torch.optim.optimizer")._global_optimizer_pre_hooks


def test_a_second_optimizer_takes_over_from_one_that_steps_no_more(script):
    own = script()
    first = own.optimizer
    own.model(torch.ones(1, 4)).sum().backward()
    first.step()
    own.optimizer = torch.optim.AdamW(own.model.parameters())
    [checkpoint] = own.train(35, save_after=(30,)).checkpoints
    assert [(each.name, each.steps) for each in checkpoint.optimizers] == [("AdamW-2", 30)]
    assert -1 not in import_module("torch.optim.optimizer")._global_optimizer_pre_hooks


def test_it_never_waits_for_the_gpu(script):
    """The `watch` fixture fails a test in which the simulated device is misused."""
    assert judge(script(gpu=True).train(15, save_after=(10,)), script().load().train(4)) == (10, [])


def test_nothing_is_left_on_the_other_steps_and_no_iterator_is_kept_alive(script):
    own = script()
    hooks = import_module("torch.optim.optimizer")._global_optimizer_pre_hooks
    batches, tapped = iter(own.loader), []
    for step in range(1, 19):
        own.watched.spend("forward", 0.3)
        own.model(next(batches)[0]).sum().backward()
        own.optimizer.step()
        tapped += [step] * (-1 in hooks or "_next_data" in vars(batches))
        if step in (10, 18):
            own.save()
    assert tapped == [1, 2, 3, 11, 12, 13]
    alive = weakref.ref(batches)
    gc.disable()
    del batches
    is_freed = alive() is None
    gc.enable()
    assert is_freed
