from hypothesis import given, settings
from hypothesis import strategies as st

from rankwatch.agent.requests.sample_stacks import summarise
from rankwatch.base.frames import Frame, TrainingLoop
from rankwatch.probe import guard

TORCH = "/env/site-packages/torch"
MAIN = "thread (7): MainThread;<module> (/src/train.py:{})"
RANK = f"""\
{MAIN.format(10)};__next__ ({TORCH}/utils/data/dataloader.py:1) 20
{MAIN.format(11)};forward (/src/my (new) model.py:5);linear ({TORCH}/nn/functional.py:1) 30
{MAIN.format(12)};_engine_run_backward ({TORCH}/autograd/graph.py:1) 30
{MAIN.format(14)};Optimizer.hook.<locals>.wrapper ({TORCH}/optim/optimizer.py:1);Mine.step (/src/train.py:2) 10
{MAIN.format(13)};all_reduce ({TORCH}/distributed/distributed_c10d.py:1);wrapper ({guard.__file__}:1) 10
thread (8);hook (/src/train.py:3) 25
thread (9): logger;_bootstrap (/lib/threading.py:1);upload (/src/train.py:4) 100
"""
WORKER = f"""\
{MAIN.format(10)};_worker_loop ({TORCH}/utils/data/_utils/worker.py:1);__getitem__ (/src/data.py:8) 60
{MAIN.format(10)};_worker_loop ({TORCH}/utils/data/_utils/worker.py:2) 40
"""


def test_lines_by_phase_without_waiting_or_background_threads():
    profile = summarise(RANK, WORKER)
    assert profile.samples == 100
    assert {(str(line.frame), line.phase.value, line.inner): share for line, share in profile.shares} == {
        ("<module>, train.py:10", "data", False): 0.2,
        ("forward, my (new) model.py:5", "other", False): 0.3,
        ("<module>, train.py:12", "backward", False): 0.3,
        ("step, train.py:2", "optimizer", False): 0.1,
        ("hook, train.py:3", "backward", True): 0.25,
        ("__getitem__, data.py:8", "data", True): 0.6,
    }


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(st.integers(0, len(RANK)), st.text())
def test_output_that_is_cut_off_or_garbled_is_no_error(cut, noise):
    assert all(share > 0 for _, share in summarise(RANK[:cut] + noise, noise).shares)


def lines_of(text, loop):
    return {str(line.frame): share for line, share in summarise(text, loop=loop).shares}


def test_stopping_the_scripts_own_profiler_is_not_waiting():
    text = f"{MAIN.format(15)};__exit__ ({TORCH}/autograd/profiler.py:1);wrapper ({guard.__file__}:1) 10\n"
    assert lines_of(text, TrainingLoop()) == {"<module>, train.py:15": 1.0}


def test_time_inside_a_trainer_goes_to_its_lines_unless_it_calls_the_user_back():
    fit = f"{MAIN.format(20)};fit (/env/site-packages/coach/loop.py:7)"
    text = f"{fit};log (/env/site-packages/coach/log.py:3);dump (/usr/lib/python3.11/json/encoder.py:1) 75\n"
    text += f"{fit};forward (/src/model.py:5);mix (/env/site-packages/einops/ops.py:2) 25\n"
    loop = TrainingLoop(trainer_call=Frame("/src/train.py", 20, "<module>"))
    assert lines_of(text, loop) == {"log, log.py:3": 0.75, "forward, model.py:5": 0.25}


def test_a_loop_on_another_thread_is_sampled_in_place_of_the_main_one():
    text = "thread (7): MainThread;main_loop (/env/site-packages/ray/worker.py:1) 50\n"
    text += "thread (8): Training(f);_bootstrap (/usr/lib/python3.11/threading.py:1);f (/src/train.py:9) 50\n"
    assert lines_of(text, TrainingLoop("Training(f)")) == {"f, train.py:9": 1.0}


def test_the_statements_that_make_batches_are_data_and_so_is_the_thread_that_they_wait_for(tmp_path):
    feeder = tmp_path / "feeder.py"
    feeder.write_text("while True:\n    batch = decode()\n    ready.put(batch)\n")
    thread = "thread ({}): Thread;_bootstrap (/lib/python3.11/threading.py:1)"
    text = f"""\
{MAIN.format(10)};get (/lib/python3.11/queue.py:1);wait (/lib/python3.11/threading.py:2) 60
{MAIN.format(12)};log (/src/train.py:2) 40
{thread.format(8)};feed ({feeder}:2);decode (/src/data.py:5) 90
{thread.format(9)};heartbeat (/src/train.py:4) 100
"""
    profile = summarise(text, loop=TrainingLoop(data_lines=(("/src/train.py", 9, 10),)))
    assert {(str(line.frame), line.phase.value, line.inner) for line, _ in profile.shares} == {
        ("<module>, train.py:10", "data", False),
        ("log, train.py:2", "other", False),
        ("decode, data.py:5", "data", True),
    }
