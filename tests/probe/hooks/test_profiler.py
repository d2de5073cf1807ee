"""The real profiler on real models, in this process."""

import copy
import json
import os
import tempfile
import threading
import time
import warnings
import zlib
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest
import torch
from support.jobs import DEADLINE_SECONDS, python_path, wait_for
from support.versions import needs_fsdp2_on_the_cpu
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.modules import module as torch_module
from torch.utils.checkpoint import checkpoint

import rankwatch
from rankwatch.agent.requests.captures import Captures
from rankwatch.base.node_folder import NodeFolder
from rankwatch.probe.hooks import profiler
from rankwatch.profiling import capture_files, libtorch, recording, window
from rankwatch.schema.profile import ORDER_FILE, ProfileOrder, SavedProfile
from rankwatch.schema.slot import Live
from rankwatch.views.profile import table_of

WIDTH = 8
needs_libtorch = pytest.mark.skipif(not libtorch.is_supported(), reason="this torch's profiler can't be detached")


class Rig:
    """A probe, and the agent's end of its channel."""

    def __init__(self, watched, path):
        self.context, self.folder = watched.context, NodeFolder(path)
        self.agent = Captures(self.folder)
        self.join(profile_every=0)

    def join(self, profile_every):
        self.context.settings = replace(self.context.settings, profile_every=profile_every)
        for on_join in self.context.on_join:
            on_join(self.folder)

    def poll(self):
        for task in self.context.background_tasks:
            task()

    def close(self, failed=False):
        for on_close in self.context.on_close:
            on_close(failed)

    def ask(self, steps, number=1):
        """Leave an order as the agent does. The first window's first step is the seventh."""
        order = ProfileOrder(id=number, after_step=0, steps=steps, ranks=(0,))
        self.folder.write(ORDER_FILE, msgspec.json.encode(order))
        self.poll()

    @property
    def capture(self):
        join_stopper()
        wait_for(self.agent.waiting, "the capture")
        (capture,) = self.agent.waiting()
        return capture

    def rows(self, unfold=False):
        table = table_of(SavedProfile(captures=(self.capture,)), None, unfold=unfold)
        return {(row.name, row.pass_): row for row in table.rows}

    def calls(self, unfold=False):
        return {key: row.calls for key, row in self.rows(unfold).items() if not key[0].startswith("(o")}


def stoppers():
    return [thread for thread in threading.enumerate() if thread.name == "rankwatch-profile"]


def join_stopper():
    for thread in stoppers():
        thread.join()


def has_global_hooks():
    return bool(torch_module._global_forward_pre_hooks or torch_module._global_forward_hooks)


@pytest.fixture
def rig(watch, tmp_path):
    yield (made := Rig(watch(), tmp_path))
    made.close()
    assert not torch.autograd._profiler_enabled()
    assert not has_global_hooks()


@pytest.fixture(params=["as this torch allows", "without libtorch"])
def either_way(request, monkeypatch):
    if request.param == "without libtorch":
        monkeypatch.setattr(libtorch, "RELEASES", ())


@pytest.fixture
def held(monkeypatch):
    """An event for which the stopper waits before it begins. A thread that joins the stopper sets it."""
    event, stopped_profiler, join = threading.Event(), libtorch.stopped_profiler, threading.Thread.join

    @contextmanager
    def late():
        assert event.wait(DEADLINE_SECONDS)
        with stopped_profiler() as save:
            yield save

    monkeypatch.setattr(libtorch, "stopped_profiler", late)
    monkeypatch.setattr(threading.Thread, "join", lambda *arguments: (event.set(), join(*arguments)))
    return event


def trainer(model, forward=None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step():
        optimizer.zero_grad()
        (forward or model)(torch.ones(4, WIDTH, requires_grad=True)).square().mean().backward()
        optimizer.step()

    return step


def repeat(step, times):
    for _ in range(times):
        step()


def both(**calls):
    return {(name, way): count for name, count in calls.items() for way in ("forward", "backward")}


class Sleep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer = layer
        layer.sleep("forward")
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.layer.sleep("backward")
        return gradient, None


class Sleeper(nn.Module):
    def __init__(self, slept=None, **seconds):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))
        self.slept, self.seconds = slept, seconds

    def sleep(self, way):
        if torch.autograd._profiler_enabled() and way in self.seconds:
            started = time.monotonic()
            time.sleep(self.seconds[way])
            self.slept[way] += time.monotonic() - started

    def forward(self, x):
        return Sleep.apply(x, self) * self.weight


class Block(nn.Module):
    def __init__(self, self_attn=None, mlp=None):
        super().__init__()
        self.self_attn, self.mlp = self_attn or nn.Linear(WIDTH, WIDTH), mlp or nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.mlp(self.self_attn(x).relu_())


class Stack(nn.Module):
    def __init__(self, blocks, call=lambda block, x: block(x)):
        super().__init__()
        self.layers, self.call = nn.ModuleList(blocks), call

    def forward(self, x):
        for layer in self.layers:
            x = self.call(layer, x)
        return x


class Model(nn.Module):
    def __init__(self, *arguments):
        super().__init__()
        self.encoder = Stack(*arguments)

    def forward(self, x):
        return self.encoder(x)


def test_twelve_layers_over_twenty_steps_are_240_calls(rig, either_way):
    rig.ask(20)
    repeat(trainer(Model([Block() for _ in range(12)])), 30)
    inner = {"encoder.layers.*": 240, "encoder.layers.*.self_attn": 240, "encoder.layers.*.mlp": 240}
    assert rig.calls() == both(Model=20, encoder=20, **inner)
    assert [(row.name, row.depth) for row in rig.rows().values() if row.pass_ == "forward"] == [
        ("Model", 0),
        ("encoder", 1),
        ("encoder.layers.*", 2),
        ("encoder.layers.*.self_attn", 3),
        ("encoder.layers.*.mlp", 3),
        ("(optimizer)", 0),
        ("(other)", 0),
    ]
    # The window ends inside the last call, and older releases drop a range that is still open.
    assert rig.rows()["(optimizer)", "forward"].calls in ({20} if torch.__version__ >= "2.13" else {19, 20})
    assert rig.calls(unfold=True)["encoder.layers.11.mlp", "backward"] == 20
    assert (rig.capture.first_step, rig.capture.steps, rig.capture.notes) == (7, 20, ())
    assert rig.context.info.profiled_steps == ((6, 28),)


def test_known_sleeps(rig):
    attention, mlp = Counter(), Counter()
    blocks = [Block(Sleeper(attention, forward=0.04, backward=0.08), Sleeper(mlp, forward=0.06)) for _ in range(2)]
    rig.ask(3)
    repeat(trainer(Model(blocks)), 9)
    rows = rig.rows()
    for name, way, seconds in (
        ("encoder.layers.*.self_attn", "forward", attention["forward"]),
        ("encoder.layers.*.self_attn", "backward", attention["backward"]),
        ("encoder.layers.*.mlp", "forward", mlp["forward"]),
    ):
        row = rows[name, way]
        assert (row.self_cpu_seconds, row.cpu_total_seconds, row.cpu_avg_seconds * 6) == pytest.approx(
            [seconds] * 3, 0.1
        )
    whole = rows["Model", "forward"]
    assert whole.cpu_total_seconds == pytest.approx(attention["forward"] + mlp["forward"], rel=0.1)
    assert rows["Model", "backward"].cpu_total_seconds == pytest.approx(attention["backward"], rel=0.1)
    assert whole.self_cpu_seconds < 0.1 * whole.cpu_total_seconds
    assert sum(row.self_cpu_ratio for row in rows.values()) == pytest.approx(1)
    assert {(row.self_cuda_seconds, row.cuda_memory_bytes, row.self_cuda_ratio) for row in rows.values()} == {
        (None,) * 3
    }


def test_memory_is_charged_to_the_layer_that_keeps_it(rig, either_way):
    kept = []

    class Hoarder(nn.Module):
        def forward(self, x):
            kept.append(torch.empty(1000, dtype=torch.uint8))
            torch.empty(50_000)
            return x

    rig.ask(2)
    repeat(trainer(Model([Block(Hoarder()) for _ in range(3)], lambda block, x: block.mlp(block.self_attn(x)))), 8)
    rows = rig.rows()
    assert rows["encoder.layers.*.self_attn", "forward"].self_cpu_memory_bytes == 6000
    encoder = rows["encoder", "forward"]
    assert (encoder.cpu_memory_bytes, encoder.self_cpu_memory_bytes) == (6000 + 6 * 4 * WIDTH * 4, 0)


def test_sections_nest_as_they_run_even_across_a_steps_end(rig):
    model = Model([Block()], rankwatch.section("inner")(lambda block, x: block(x)))
    step = rankwatch.section("whole step")(trainer(model))
    rig.ask(3)
    with rankwatch.section("epoch"):
        repeat(step, 10)
    rows = [(row.name, row.depth, row.calls) for row in rig.rows().values() if row.pass_ == "forward"]
    assert rows[:6] == [
        ("epoch", 0, 0),
        ("whole step", 1, 3),
        ("Model", 2, 3),
        ("encoder", 3, 3),
        ("inner", 4, 3),
        ("encoder.layers.0", 5, 3),
    ]
    assert rig.rows()["whole step", "forward"].cpu_total_ratio > rig.rows()["Model", "forward"].cpu_total_ratio
    assert ("inner", "backward") not in rig.rows()


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_backward_time_and_no_further_call(rig, reentrant):
    slept = Counter()
    blocks = [Block(Sleeper(slept, forward=0.03)) for _ in range(2)]
    rig.ask(2)
    repeat(trainer(Model(blocks, lambda block, x: checkpoint(block, x, use_reentrant=reentrant))), 8)
    inner = {"encoder.layers.*": 4, "encoder.layers.*.self_attn": 4, "encoder.layers.*.mlp": 4}
    assert rig.calls() == both(Model=2, encoder=2, **inner)
    rows = rig.rows()
    assert min(rows["encoder.layers.*.self_attn", way].self_cpu_seconds for way in ("forward", "backward")) > 0.12
    assert rows["encoder.layers.*.mlp", "backward"].cpu_total_seconds < 0.12


def test_a_collective_in_a_layer_is_a_row_of_its_own(world, rig):
    class Reducing(nn.Linear):
        def forward(self, x):
            torch.distributed.all_reduce(torch.ones(2))
            return super().forward(x)

    step = trainer(Reducing(WIDTH, 1))
    rig.ask(2)
    repeat(step, 10)
    assert [row.calls for (name, _), row in rig.rows().items() if "(waiting in all_reduce)" in name] == [2]


def test_weights_and_random_state_are_as_without_it(rig):
    model = Model([Block(nn.Dropout()), Block(nn.BatchNorm1d(WIDTH))])
    results = []
    rig.ask(3)
    for own in (copy.deepcopy(model), model):
        torch.manual_seed(0)
        repeat(trainer(own), 10)
        results.append(([value.tolist() for value in own.state_dict().values()], torch.rand(1).item()))
    assert rig.capture.steps == 3
    assert results[0] == results[1]


class CallsItsBase(Block):
    def __call__(self, x):  # As Hugging Face's layers do, which makes Dynamo trace torch's handling of hooks.
        return super().__call__(x)


@pytest.mark.parametrize("how", ["model", "blocks", "in place", "step"])
def test_compiled_code_is_one_row_and_is_not_compiled_again(rig, how):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager" if how == "model" else "eager")
    model = Model([CallsItsBase(), CallsItsBase()])
    expected = both(Model=2, encoder=2, **{"encoder.layers.*": 4})
    if how == "model":
        model, expected = torch.compile(model, backend=counter, fullgraph=True), both(Model=2)
    for index, block in enumerate(model.encoder.layers):
        if how == "blocks":
            model.encoder.layers[index] = torch.compile(block, backend=counter)
        elif how == "in place":
            block.compile(backend=counter)
    step = rankwatch.section("all")(trainer(model)) if how == "step" else trainer(model)
    if how == "step":
        step, expected = torch.compile(step, backend=counter), both(**{"(compiled step)": 2})
    repeat(step, 4)
    before = counter.frame_count, torch._dynamo.utils.counters["frames"]["total"]
    rig.ask(2)
    with warnings.catch_warnings(), torch._dynamo.config.patch(error_on_recompile=True):
        warnings.simplefilter("error")
        repeat(step, 6)
    assert counter.frame_count and (counter.frame_count, torch._dynamo.utils.counters["frames"]["total"]) == before
    assert {key: calls for key, calls in rig.calls().items() if key[0] != "all"} == expected


def test_what_is_first_compiled_in_a_window_outlives_it(rig):
    torch._dynamo.reset()
    counter, model = CompileCounterWithBackend("eager"), Model([CallsItsBase()])
    rig.ask(2)
    repeat(trainer(model), 7)
    repeat(trainer(torch.compile(model, backend=counter, fullgraph=True)), 4)
    assert (counter.frame_count, rig.calls()["Model", "forward"]) == (1, 2)


def theirs(**options):
    return torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], **options)


def linear_calls(found):
    return sum(event.name == "aten::linear" for event in found.events())


def test_it_does_not_start_while_the_scripts_profiler_warms_up_or_runs(rig):
    step = trainer(nn.Linear(WIDTH, 1))
    rig.ask(2)
    with theirs(schedule=torch.profiler.schedule(wait=0, warmup=6, active=3, repeat=1)) as found:
        for _ in range(9):
            step()
            found.step()
    assert linear_calls(found) == 3
    assert (rig.capture.layers, rig.capture.notes) == ((), ("the script's own profiler is on",))
    assert rig.context.info.profiled_steps == ()


@pytest.mark.parametrize(("before", "recorded"), [(5, 0), (8, 2)], ids=["warming up", "recording"])
def test_it_stops_when_the_scripts_profiler_starts_and_works_again_after(rig, before, recorded):
    step = trainer(nn.Linear(WIDTH, 1))
    rig.ask(5)
    repeat(step, before)
    with theirs() as found:
        repeat(step, 3)
    assert linear_calls(found) == 3
    assert rig.capture.notes == (f"stopped after {recorded} of 5 steps, as the script's own profiler started",)
    rig.agent.delivered()
    rig.ask(2, number=2)
    repeat(step, 4)
    assert rig.calls() == both(Linear=2)


def test_a_forked_worker_inherits_no_profiler_and_the_window_begins_again(rig):
    step = trainer(nn.Linear(WIDTH, 1))
    rig.ask(2)
    repeat(step, 6)
    assert torch.autograd._profiler_enabled()
    if not (child := os.fork()):
        os._exit(torch.autograd._profiler_enabled() or has_global_hooks())
    assert os.waitpid(child, 0)[1] == 0
    repeat(step, 4)
    assert (rig.calls(), rig.capture.notes) == (both(Linear=2), ())


def test_between_windows_nothing_is_hooked_or_called(rig):
    rig.join(profile_every=20)
    timeline, woken, hooked = rig.context.timeline, [], []
    wake, step = timeline.on_wake, trainer(nn.Linear(WIDTH, 1))
    timeline.on_wake = lambda: (woken.append(timeline.steps), wake())
    for number in range(1, 51):
        hooked += [number] * bool(torch_module._global_forward_hooks or "begin_wait" in vars(timeline))
        step()
    join_stopper()
    assert woken == [*range(20, 27), *range(40, 47)]
    assert hooked == [*range(22, 27), *range(42, 47)]
    assert [(capture.first_step, capture.steps) for capture in rig.agent.waiting()] == [(22, 5), (42, 5)]


def test_captures_do_not_pile_up_for_an_absent_agent(rig):
    rig.join(profile_every=5)
    repeat(trainer(nn.Linear(WIDTH, 1)), 28)
    join_stopper()
    assert [capture.first_step for capture in rig.agent.waiting()] == [17, 22, 27]


def test_limits_keep_the_whole_steps_and_say_so(rig, monkeypatch):
    monkeypatch.setattr(profiler, "MAX_RANGES", 22)
    monkeypatch.setattr(recording, "MAX_ROWS", 6)
    monkeypatch.setattr(recording, "MAX_RANK_TRACE_EVENTS", 20)
    rig.ask(10)
    repeat(trainer(Model([Block(), Block()])), 12)
    capture = rig.capture
    assert (capture.steps, len(capture.layers), len(capture.notes)) == (2, 6, 3)
    assert sum(event["ph"] == "X" for event in json.loads(b"[%b]" % zlib.decompress(capture.trace))) == 22


def test_a_layer_that_raises_ends_its_range(rig):
    class Fails(nn.Module):
        def forward(self, x):
            raise torch.OutOfMemoryError

    def tolerant(block, x):
        with suppress(torch.OutOfMemoryError):
            return block(x)
        return x

    rig.ask(2)
    repeat(trainer(Model([Fails(), nn.Linear(WIDTH, WIDTH)], tolerant)), 8)
    rows = rig.rows()
    assert [
        (rows[f"encoder.layers.{n}", "forward"].depth, rows[f"encoder.layers.{n}", "forward"].calls) for n in (0, 1)
    ] == [(2, 2)] * 2


def test_a_fault_in_the_profiler_leaves_training_as_it_was(watch, tmp_path, monkeypatch):
    rig = Rig(watch(faults=("profiler",)), tmp_path)
    monkeypatch.setattr(window.Window, "end_step", lambda *_: 1 / 0)
    rig.ask(2)
    repeat(trainer(nn.Linear(WIDTH, 1)), 10)
    assert rig.context.timeline.steps == 10
    assert not torch.autograd._profiler_enabled() and not has_global_hooks()


def test_a_failed_rank_leaves_without_reading_its_events(rig):
    rig.ask(5)
    repeat(trainer(nn.Linear(WIDTH, 1)), 8)
    rig.close(failed=True)
    assert (torch.autograd._profiler_enabled(), rig.agent.waiting()) == (False, ())


def test_odd_names_reach_the_agent(rig):
    step = rankwatch.section("a\udc80\n" + "b" * 500)(trainer(nn.Linear(WIDTH, 1)))
    rig.ask(1)
    repeat(step, 7)
    assert max(len(layer.name) for layer in rig.capture.layers) == 200
    assert msgspec.msgpack.encode(rig.capture)


@needs_fsdp2_on_the_cpu
def test_fsdp(rig, world):
    from torch.distributed.fsdp import fully_shard

    model = Model([Block(), Block()])
    for module in (*model.encoder.layers, model):
        fully_shard(module)
    rig.ask(2)
    repeat(trainer(model), 8)
    assert rig.calls().items() >= both(Model=2, **{"encoder.layers.*": 4, "encoder.layers.*.mlp": 4}).items()


def test_steps_that_are_ended_by_hand_with_no_backward_pass(rig):
    model = Model([Block(), Block()])
    rig.ask(2)
    for _ in range(8):
        with torch.inference_mode():
            model(torch.ones(WIDTH))
        rankwatch.step()
    assert {way for _, way in rig.rows()} == {"forward"}
    assert rig.calls()["encoder.layers.*.mlp", "forward"] == 4


def test_one_step_that_is_over_the_limit_gives_its_start(rig, monkeypatch):
    monkeypatch.setattr(profiler, "MAX_RANGES", 8)
    rig.ask(2)
    repeat(trainer(Model([Block() for _ in range(5)])), 8)
    assert rig.calls()["encoder.layers.*", "forward"] == 2
    assert "only the start of that step" in rig.capture.notes[0]


@pytest.mark.parametrize(("seconds", "progress"), [(60, True), (200, False)])
def test_reading_the_events_is_progress_for_a_while(rig, monkeypatch, seconds, progress):
    stop, seen = window.Window.stop, []

    def slow_stop(self, wait):
        later = time.monotonic() + seconds
        with monkeypatch.context() as patch:
            patch.setattr(profiler, "monotonic", lambda: later)
            rig.poll()
        seen.append(rig.context.slot.live[Live.STEP_AT] == later)
        stop(self, wait=wait)

    monkeypatch.setattr(window.Window, "stop", slow_stop)
    monkeypatch.setattr(libtorch, "RELEASES", ())
    rig.ask(1)
    repeat(trainer(nn.Linear(WIDTH, 1)), 7)
    assert seen == [progress]


def test_a_large_recording_is_built_by_another_process_into_the_same_table(rig, monkeypatch, either_way):
    step = trainer(Model([Block(), Block()]))
    rig.ask(2)
    repeat(step, 10)
    in_the_rank = rig.calls(unfold=True)
    rig.agent.delivered()

    monkeypatch.setenv("PYTHONPATH", python_path())
    monkeypatch.setattr(capture_files, "MAX_EVENTS_IN_THE_RANK", 0)
    monkeypatch.delattr(recording.Recording, "capture")
    rig.ask(2, number=2)
    repeat(step, 5)
    rig.close()
    assert len(rig.agent.waiting()) == 1  # A rank that exits waits for it.
    assert rig.calls(unfold=True) == in_the_rank != {}


@needs_libtorch
def test_training_goes_on_unrecorded_while_another_thread_stops_the_profiler(held, rig):
    rig.ask(2)
    repeat(trainer(nn.Linear(WIDTH, 1)), 20)
    assert (rig.context.timeline.steps, len(stoppers()), rig.agent.waiting()) == (20, 1, ())
    assert not (torch.autograd._profiler_enabled() or torch.autograd.profiler._is_profiler_enabled)
    assert rig.calls() == both(Linear=2)


@needs_libtorch
@pytest.mark.parametrize("what", ["the script's profiler", "the next window", "a fork", "an exit", "a failure"])
def test_what_needs_the_profiler_stopped_waits_for_that(held, rig, what):
    step = trainer(nn.Linear(WIDTH, 1))
    rig.ask(2)
    repeat(step, 8)
    assert stoppers()
    if what == "the script's profiler":
        with theirs() as found:
            step()
        assert linear_calls(found) == 1
    elif what == "the next window":
        rig.ask(2, number=2)
        step()
    elif what == "a fork":
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
    else:
        rig.close(failed=what == "a failure")
    assert not stoppers()
    assert rig.calls() == both(Linear=2)


@needs_libtorch
def test_a_process_that_can_start_no_thread_stops_the_profiler_itself(rig, monkeypatch):
    def refuse(_thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(profiler, "Thread", type("Refused", (threading.Thread,), {"start": refuse}))
    rig.ask(2)
    repeat(trainer(nn.Linear(WIDTH, 1)), 8)
    assert rig.calls() == both(Linear=2)


@needs_libtorch
def test_without_a_temporary_folder_the_capture_says_so_and_the_next_profile_works(rig, monkeypatch, tmp_path):
    step = trainer(nn.Linear(WIDTH, 1))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    rig.ask(2)
    repeat(step, 8)
    assert (rig.capture.layers, rig.capture.notes) == ((), (window.NO_ROOM,))
    rig.agent.delivered()

    (tmp_path / "temporary").mkdir()
    descriptors = len(list(Path("/proc/self/fd").iterdir()))
    rig.ask(2, number=2)
    repeat(step, 4)
    assert rig.calls() == both(Linear=2)
    assert not list((tmp_path / "temporary").iterdir())
    assert len(list(Path("/proc/self/fd").iterdir())) <= descriptors
