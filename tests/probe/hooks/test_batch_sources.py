"""Loops with no DataLoader, at known costs: 1 ms data, 2 forward, 4 backward, 8 optimizer, 16 other."""

import linecache
import queue
import sys
import threading
import warnings
import weakref
from itertools import cycle, islice
from types import SimpleNamespace

import pytest
import torch
from support.training import BATCH, WIDTH, CostlySGD, Layer, loader, train_step
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rankwatch
from rankwatch.schema.phases import PHASES
from rankwatch.schema.slot import Column, Live

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="lines are followed from Python 3.11 on")

PLAIN = {"data": 1, "forward": 2, "backward": 4, "optimizer": 8}
LOGGED = PLAIN | {"other": 16}
STEPS = 6
get_tool = sys.monitoring.get_tool if sys.version_info >= (3, 12) else str


def make_job(watched, wrap=lambda model: model, spend=None):
    model = wrap(Layer(0.002, 0.004, spend or watched.spend))

    def get_batch(seconds=0.001):
        watched.time.sleep(seconds)
        return torch.ones(BATCH, WIDTH)

    def log(*_values):
        watched.time.sleep(0.016)
        return torch.ones(BATCH, WIDTH)  # As an image grid might be: it looks like a batch, and nothing takes it.

    optimizer = CostlySGD(model.parameters(), 0.008, spend or watched.spend)
    return SimpleNamespace(model=model, optimizer=optimizer, get_batch=get_batch, log=log)


@pytest.fixture(params=["plain", "ddp"])
def job(request, world, watched):
    return make_job(watched, DistributedDataParallel if request.param == "ddp" else lambda model: model)


def a_function(job):
    for _ in range(STEPS):
        x = job.get_batch()
        loss = job.model(x).sum()
        loss.backward()
        job.optimizer.step()
        x = job.log(loss)


def fetched_between_forward_and_backward(job):
    x = job.get_batch()
    for _ in range(STEPS):
        loss = job.model(x).sum()
        x = job.get_batch()
        loss.backward()
        job.optimizer.step()
        job.log(loss)


def logging_after_the_fetch(job):
    for step in range(STEPS):
        x = job.get_batch()
        job.log(step, x)
        train_step(job.model, job.optimizer, x)


def a_generator(job):
    def batches():
        while True:
            yield {"x": job.get_batch()}

    for batch in islice(batches(), STEPS):
        job.log(train_step(job.model, job.optimizer, **{"batch": batch["x"]}))


def an_argument(job):
    source = iter(job.get_batch, None)
    for _ in range(STEPS):
        loss = nn.functional.mse_loss(
            job.model(next(source)),
            torch.zeros(BATCH, WIDTH),
        )
        loss.backward()
        job.optimizer.step()
        job.log()


def rows_gathered_in_the_loop(job):
    for _ in range(STEPS):
        rows = []
        while len(rows) < 2:
            rows.append(job.get_batch(0.0005)[: BATCH // 2])
        train_step(job.model, job.optimizer, torch.cat(rows))
        job.log()


def a_trainer_class(job):
    def traced(method):
        def wrapper(*args, **kwargs):
            return method(*args, **kwargs)

        return wrapper

    class Trainer:
        @traced
        def fetch(self):
            return job.get_batch()

        @traced
        def update(self):
            job.model(self.batch).sum().backward()
            job.optimizer.step()

        def fit(self):
            for _ in range(STEPS):
                self.batch = self.fetch()
                self.update()
                self.shown = job.log()

    Trainer().fit()


def a_call_in_each_branch(job):
    for step in range(STEPS):
        if step % 2:
            x = job.get_batch()
            loss = job.model(x).sum()
        else:
            x = job.get_batch()
            loss = job.model(x).mean()
        loss.backward()
        job.optimizer.step()
        job.log()


def forward_called_directly(job):
    for _ in range(STEPS):
        x = job.get_batch()
        job.model.forward(x).sum().backward()
        job.optimizer.step()
        job.log()


def an_argument_that_the_model_does_not_take(job):
    def update(meter, x):
        train_step(job.model, job.optimizer, x)

    meter = None
    for _ in range(STEPS):
        x = job.get_batch()
        update(meter, x)
        meter = job.log()


@pytest.mark.parametrize(
    "loop",
    [
        a_function,
        fetched_between_forward_and_backward,
        logging_after_the_fetch,
        a_generator,
        an_argument,
        rows_gathered_in_the_loop,
        a_trainer_class,
        a_call_in_each_branch,
        forward_called_directly,
        an_argument_that_the_model_does_not_take,
    ],
)
def test_only_what_feeds_the_forward_pass_is_data(watched, job, loop):
    loop(job)
    assert [watched.milliseconds(step) for step in range(2, STEPS + 1)] == [LOGGED] * (STEPS - 1)
    assert [watched.size(step) for step in range(1, STEPS + 1)] == [(BATCH, 0)] * STEPS


def test_every_step_is_timed_and_not_estimated(watched, job):
    for step in range(1, 41):
        x = job.get_batch(step / 1e3)
        if step % 7 == 0:
            job.log()
        train_step(job.model, job.optimizer, x[: 1 + step % 3])
    for step in range(2, 41):
        assert watched.milliseconds(step) == PLAIN | {"data": step} | ({} if step % 7 else {"other": 16})
        assert watched.size(step) == (1 + step % 3, 0)


def test_a_last_micro_batch_that_has_lines_of_its_own(watched, job):
    for _ in range(STEPS):
        x = job.get_batch()
        job.model(x).sum().backward()
        x = job.get_batch()
        job.model(x).sum().backward()
        job.optimizer.step()
    assert watched.milliseconds(STEPS) == {"data": 2, "forward": 4, "backward": 8, "optimizer": 8}
    assert watched.size(STEPS) == (2 * BATCH, 0)


def test_a_second_pass_over_the_same_batch_adds_no_samples(watched, job):
    for _ in range(STEPS):
        x = job.get_batch()
        job.model(x).sum().backward()
        job.model(x).sum().backward()  # As in sharpness-aware minimization.
        job.optimizer.step()
    assert watched.milliseconds(STEPS) == {"data": 1, "forward": 4, "backward": 8, "optimizer": 8}
    assert [watched.size(step) for step in range(1, STEPS + 1)] == [(BATCH, 0)] * STEPS


def test_a_batch_is_data_though_a_reference_pass_without_gradients_takes_it_first(watched, job):
    for _ in range(STEPS):
        x = job.get_batch()
        with torch.no_grad():
            reference = job.model(x)
        (job.model(x) - reference).sum().backward()
        job.optimizer.step()
    assert (watched.milliseconds(STEPS), watched.size(STEPS)) == (PLAIN | {"forward": 4}, (BATCH, 0))


def test_an_evaluation_written_out_in_the_loop_is_eval(watched, job):
    for _ in range(STEPS):
        x = job.get_batch()
        job.model(x).sum().backward()
        job.optimizer.step()
        with torch.no_grad():
            for _ in range(2):
                x = job.get_batch()
                job.model(x)
    assert (watched.milliseconds(STEPS), watched.size(STEPS)) == (PLAIN | {"eval": 6}, (BATCH, 0))


def test_batches_that_cycle_replays_after_the_loader_has_run_out_are_counted(watched, job):
    for x in islice(cycle(loader(3, 0.001, watched.spend)), 9):
        job.log(train_step(job.model, job.optimizer, x))
    assert [watched.size(step) for step in range(5, 10)] == [(BATCH, 0)] * 5
    assert watched.milliseconds(9) == {"forward": 2, "backward": 4, "optimizer": 8, "other": 16}


def test_several_steps_on_each_batch_of_a_loader_count_it_once(watched, job):
    for _ in range(2):
        for x in loader(3, 0.001, watched.spend):
            for half in x.chunk(2):
                train_step(job.model, job.optimizer, half)
    assert watched.totals(12)[Column.SAMPLES] == 6 * BATCH


def test_reading_a_script_does_not_repeat_the_warnings_of_its_compilation(watched, job, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        r"""
for _ in range(STEPS):
    x = job.get_batch(len(["\d\\", f"\{_}\N{EM DASH}\"", b"\N\777"]) / 3e3)
    job.log(train_step(job.model, job.optimizer, x))
"""
    )
    with pytest.warns((DeprecationWarning, SyntaxWarning), match="invalid"):
        code = compile(script.read_text(), str(script), "exec")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        exec(code, globals() | {"job": job})
    assert ([str(each.message) for each in caught], watched.milliseconds(STEPS)) == ([], LOGGED)


def test_a_prefetch_thread_over_a_loader(watched, job):
    class Slow(queue.Queue):
        def get(self):
            shown.append(PHASES[int(watched.live[Live.PHASE])])
            watched.time.sleep(0.001)
            return super().get()

    ready, shown = Slow(), []
    thread = threading.Thread(target=lambda: [ready.put(batch) for batch in loader(STEPS, 0.0, watched.spend)])
    thread.start()
    thread.join()
    for _ in range(STEPS):
        job.log(train_step(job.model, job.optimizer, ready.get()))
    assert (watched.milliseconds(STEPS), watched.size(STEPS), shown[-1]) == (LOGGED, (BATCH, 0), "data")


@pytest.mark.parametrize("summed", [False, True])
def test_micro_batches_add_up(watched, job, summed):
    for _ in range(3):
        total = 0
        for _ in range(3):
            x = job.get_batch()
            loss = job.model(x).sum()
            if summed:
                total = total + loss
            else:
                loss.backward()
        if summed:
            total.backward()
        job.optimizer.step()
    assert watched.milliseconds(3) == {"data": 3, "forward": 6, "backward": 12, "optimizer": 8}
    assert watched.size(3) == (3 * BATCH, 0)


def test_an_unrolled_cell_counts_its_batch_once(watched):
    job = make_job(watched)
    for _ in range(3):
        state = job.get_batch()
        for shift in range(4):
            state = job.model(state + shift)
        state.sum().backward()
        job.optimizer.step()
    assert watched.size(3) == (BATCH, 0)


def test_evaluation_by_the_same_function_is_eval(watched, job):
    def run(steps, training):
        for _ in range(steps):
            x = job.get_batch()
            with torch.set_grad_enabled(training):
                loss = job.model(x).sum()
            if training:
                loss.backward()
                job.optimizer.step()

    run(3, training=True)
    run(5, training=False)
    run(2, training=True)
    assert (watched.milliseconds(4), watched.size(4)) == (PLAIN | {"eval": 15}, (BATCH, 0))
    assert watched.milliseconds(5) == PLAIN


def test_a_frozen_encoder_is_forward_and_a_transform_is_data(watched, job):
    class Transform(nn.Module):
        def forward(self, x):
            watched.time.sleep(0.032)
            return x

    encoder, transform = Layer(0.064, 0.0, watched.spend), Transform()
    for _ in range(3):
        x = transform(job.get_batch())
        with torch.no_grad():
            latents = encoder(x)
        train_step(job.model, job.optimizer, latents)
    assert (watched.milliseconds(3), watched.size(3)) == (PLAIN | {"data": 33, "forward": 66}, (BATCH, 0))


def test_a_statement_that_later_builds_a_graph_is_forward(watched, job):
    adapter = Layer(0.064, 0.0, watched.spend)
    for step in range(1, 7):
        x = job.get_batch()
        if step > 3:
            x = adapter(x)
        train_step(job.model, job.optimizer, x)
    assert watched.milliseconds(6) == PLAIN | {"forward": 66}


def test_another_loop_is_found_after_the_first(watched, job):
    a_function(job)
    for _ in range(3):
        x = job.get_batch(0.005)
        train_step(job.model, job.optimizer, x)
    assert watched.milliseconds(STEPS + 3) == PLAIN | {"data": 5}


def test_slow_preparation_of_a_loaders_batch_is_data(world, watched):
    job = make_job(watched, DistributedDataParallel)
    for batch in loader(16, 0.001, watched.spend):
        x = batch + job.get_batch(0.032)
        job.log(train_step(job.model, job.optimizer, x))
    assert (watched.milliseconds(16), watched.size(16)) == (LOGGED | {"data": 33}, (BATCH, 0))


def test_tokens_come_from_the_model_when_the_loader_gives_text(watched):
    model = nn.Embedding(10, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for texts in torch.utils.data.DataLoader(["a b c"] * 16, batch_size=4):
        watched.time.sleep(0.01)
        train_step(model, optimizer, torch.ones(len(texts), 3, dtype=torch.int64))
    assert watched.size(4) == (4, 12)


@pytest.mark.parametrize(("fetch_ms", "starved_ms"), [(5, 0), (20, 6)])
def test_on_a_gpu_data_is_the_time_that_it_starves(watch, fetch_ms, starved_ms):
    watched = watch(gpu=True)
    job = make_job(watched, spend=watched.device.spend)
    for _ in range(10):
        x = job.get_batch(fetch_ms / 1e3)
        train_step(job.model, job.optimizer, x)
    watched.device.item()
    watched.context.timeline.clock.device.read()
    assert watched.milliseconds(10).get("data", 0) == starved_ms
    assert watched.change(10)[Column.HOST_BOUND] == pytest.approx(starved_ms / 1e3, abs=1e-6)


def test_the_functions_that_the_loop_calls_are_not_traced_and_no_tensor_is_kept(watched, job):
    tracers, batches = [], []

    def get_batch():
        tracers.append(sys.gettrace())
        batch = job.get_batch()
        batches.append(weakref.ref(batch))
        return batch

    for _ in range(STEPS):
        x = get_batch()
        job.model(x).sum().backward()
        job.optimizer.step()
        del x
        assert batches[-1]() is None
    assert (tracers[1:], watched.milliseconds(STEPS)) == ([None] * (STEPS - 1), PLAIN)


def test_a_generator_of_heavy_python_runs_untraced_under_ddp(world, watched):
    def batches():
        while True:
            for _ in range(2000):
                pass
            tracers.append(sys.gettrace())
            yield job.get_batch()

    job, tracers = make_job(watched, DistributedDataParallel), []
    for x in islice(batches(), STEPS):
        job.log(train_step(job.model, job.optimizer, x))
    assert (tracers[2:], watched.milliseconds(STEPS)) == ([None] * (STEPS - 2), LOGGED)


@pytest.mark.parametrize("fetches_after", [False, True])
def test_a_long_loop_is_followed_only_if_something_for_the_model_comes_after_it(watched, job, fetches_after):
    is_traced = []
    for _ in range(STEPS):
        if not fetches_after:
            x = job.get_batch()
        elif not is_traced:
            x = torch.ones(BATCH, WIDTH)
        job.model(x).sum().backward()
        for _ in range(60):
            pass
        is_traced.append(sys.gettrace() is not None or "rankwatch" in map(get_tool, (3, 4)))
        if fetches_after:
            x = job.get_batch()
        job.optimizer.step()
    assert is_traced[-2:] == [fetches_after] * 2
    assert (watched.milliseconds(STEPS), watched.size(STEPS)[0]) == (PLAIN, BATCH)


def test_following_resumes_after_a_traceback_kept_a_frame(watched, job):
    def fails():
        raise KeyError

    kept = []
    for step in range(1, STEPS + 1):
        x = job.get_batch()
        loss = job.model(x).sum()
        if step == 3:
            try:
                fails()
            except KeyError as error:
                kept.append(error)
        loss.backward()
        job.optimizer.step()
    assert watched.milliseconds(4) == PLAIN


def test_a_loop_with_a_loader_is_never_traced(watched):
    batches, tracers = loader(STEPS, 0.001, watched.spend), []
    job = make_job(watched)
    for batch in batches:
        tracers.append(sys.gettrace())
        train_step(job.model, job.optimizer, batch)
    assert tracers == [None] * STEPS


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="only Python 3.11 has one tracer for all tools")
def test_a_debugger_keeps_its_tracer_and_the_user_is_told(watched, capfd):
    def debugger(*_event):
        return None

    sys.settrace(debugger)
    try:
        job = make_job(watched)
        for _ in range(12):
            train_step(job.model, job.optimizer, job.get_batch())
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(None)
    assert capfd.readouterr().err.count('rankwatch.section("data")') == 1


def test_a_script_with_no_source_is_counted_and_the_user_is_told(watched, capfd):
    names = {"job": make_job(watched)}
    exec("for _ in range(3):\n x = job.get_batch()\n job.model(x).sum().backward()\n job.optimizer.step()", names)
    assert watched.milliseconds(3) == {"other": 1, "forward": 2, "backward": 4, "optimizer": 8}
    assert watched.size(3) == (BATCH, 0)
    assert capfd.readouterr().err.count("can't read the source") == 1


@pytest.mark.parametrize("compiled", ["model", "in place", "step"])
def test_compiling_gains_no_graph_and_no_warning(watch, compiled):
    def run(sleep):
        torch._dynamo.reset()
        graphs = []

        def backend(graph, _inputs):
            graphs.append(graph)
            return graph.forward

        class Model(nn.Linear):
            def forward(self, x):
                return super().forward(x).relu()

        model = Model(WIDTH, WIDTH)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if compiled == "in place":
            model.compile(backend=backend, fullgraph=True)
        model = torch.compile(model, backend=backend, fullgraph=True) if compiled == "model" else model
        step = torch.compile(train_step, backend=backend) if compiled == "step" else train_step
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(STEPS):
                x = torch.ones(BATCH, WIDTH) + (sleep(0.01) or 0)
                step(model, optimizer, x)
        return len(graphs), {str(warning.message) for warning in caught}

    graphs, warned = run(lambda _: None)
    watched = watch()
    watched_graphs, watched_warned = run(watched.time.sleep)
    assert watched_graphs == graphs and watched_warned <= warned
    assert (watched.milliseconds(STEPS), watched.size(STEPS)) == ({"data": 10}, (BATCH, 0))


def test_a_data_section_around_a_loader_keeps_its_samples(watched):
    source = iter(loader(3, 0.001, watched.spend))
    job = make_job(watched)
    for _ in range(3):
        with rankwatch.section("data"):
            x = next(source) + job.get_batch(0.032)
        job.log(train_step(job.model, job.optimizer, x))
    assert watched.milliseconds(3) == LOGGED | {"data": 33}
    assert [watched.size(step) for step in (1, 2, 3)] == [(BATCH, 0)] * 3


@pytest.mark.parametrize("ahead", [1, 3])
@pytest.mark.parametrize("early", [False, True], ids=["before forward", "before the optimizer"])
def test_a_loaders_fetch_under_no_grad_is_data_if_it_trains(watched, ahead, early):
    source = iter(loader(99, 0.001, watched.spend))
    job = make_job(watched)
    fetch = torch.no_grad()(lambda: list(islice(source, ahead)))
    batches = fetch()
    for step in range(4):
        for batch in batches if early or not step else fetch():
            job.model(batch).sum().backward()
        batches = fetch() if early else None
        job.optimizer.step()
    assert watched.milliseconds(4) == {"data": ahead, "forward": 2 * ahead, "backward": 4 * ahead, "optimizer": 8}
    assert watched.size(4) == (ahead * BATCH, 0)


def test_the_agent_is_told_which_lines_make_the_batches(watched, job):
    @rankwatch.section("data")
    def decorated():
        pass

    for _ in range(3):
        decorated()
        with rankwatch.section("data"):
            job.log()
        x = job.get_batch()
        train_step(job.model, job.optimizer, x)
    lines = watched.context.info.loop.data_lines
    assert [[line.strip() for line in linecache.getlines(file)[first - 1 : last]] for file, first, last in lines] == [
        ['@rankwatch.section("data")', "def decorated():", "pass"],
        ['with rankwatch.section("data"):', "job.log()"],
        ["x = job.get_batch()"],
    ]
