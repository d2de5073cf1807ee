from hypothesis import given, settings
from hypothesis import strategies as st

from rankwatch.agent.requests.sample_stacks import summarise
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
