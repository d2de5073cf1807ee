import pytest

from rankwatch.agent.collectors.blocking import Blocking, Call, ThreadUse
from rankwatch.agent.collectors.work import Look
from rankwatch.attach.rank_summary import summarize
from rankwatch.base.frames import Frame
from rankwatch.schema.observation import Doing, SeenRank
from rankwatch.schema.stack_request import Stack

TORCH = "/venv/lib/python3.11/site-packages/torch"
LOOP = Frame("/job/train.py", 30, "main")
BACKWARD = (Frame(f"{TORCH}/autograd/graph.py", 9, "_engine_run_backward"), LOOP)
BARRIER = (Frame(f"{TORCH}/distributed/distributed_c10d.py", 9, "barrier"), LOOP)
LAYER = (
    Frame(f"{TORCH}/nn/modules/linear.py", 9, "forward"),
    Frame(f"{TORCH}/nn/parallel/distributed.py", 9, "forward"),
    LOOP,
)


def seen(*stacks, cpu=0.0, rounds=False, gpu=False, gil=False, sleep=None, threads=()):
    looks = [
        Look(
            at=at,
            frames=frames,
            threads=(Stack("MainThread", True, frames, holds_gil=gil), *threads),
            use=ThreadUse(cpu * at, at * rounds),
            moved={"socket 1": 50 * at * rounds},
            blocking=Blocking(Call.SLEEP if sleep else Call.LOCK, sleep_seconds=sleep),
        )
        for at, frames in enumerate(stacks * 6)
    ]
    return summarize(SeenRank(rank=0, node="n", pid=1, doing=Doing.UNREAD, on_gpu=gpu), looks)


@pytest.mark.parametrize(
    ("stacks", "options", "doing"),
    [
        ([BARRIER], {}, Doing.WAITING),
        ([BACKWARD], {}, Doing.WAITING),
        ([BACKWARD], {"rounds": True}, Doing.MOVING),
        ([BACKWARD], {"cpu": 1.0}, Doing.WORKING),
        ([BACKWARD, LAYER], {}, Doing.MOVING),
        ([LAYER], {}, Doing.BLOCKED),
        ([LAYER], {"cpu": 1.0}, Doing.WORKING),
        ([LAYER], {"cpu": 1.0, "gpu": True}, Doing.WAITING),
        ([BARRIER], {"rounds": True, "gpu": True}, Doing.WAITING),
        ([(LOOP,)], {"cpu": 1.0, "gpu": True, "gil": True}, Doing.BLOCKED),
        ([(LOOP,)], {"sleep": 25.0}, Doing.WORKING),
        ([(LOOP,)], {"sleep": 3600.0}, Doing.BLOCKED),
        ([()], {}, Doing.UNREAD),
    ],
)
def test_what_a_rank_is_doing(stacks, options, doing):
    assert seen(*stacks, **options).doing is doing


def test_a_rank_stuck_on_autograds_thread_is_not_waiting():
    hook = Frame("/job/layers.py", 7, "backward")
    rank = seen(BACKWARD, gpu=True, threads=[Stack(None, False, (hook,))])
    assert (rank.doing, rank.where) == (Doing.BLOCKED, hook)


def test_a_thread_that_never_lets_go_of_the_gil_is_the_culprit_wherever_the_rank_is():
    line = Frame("/job/upload.py", 7, "compress")
    rank = seen(BACKWARD, threads=[Stack("uploader", False, (line,), holds_gil=True)])
    assert (rank.doing, rank.where, rank.within) == (Doing.BLOCKED, line, "thread uploader")


@pytest.mark.parametrize(
    ("head", "doing"),
    [("for _ in items:", Doing.WORKING), ("while x < 9:", Doing.WORKING), ("while True:", Doing.BLOCKED)],
)
def test_a_busy_line_is_work_in_a_loop_that_can_end(tmp_path, head, doing):
    (tmp_path / "loop.py").write_text(f"{head}\n    x = compute()\n")
    assert seen((Frame(str(tmp_path / "loop.py"), 2, "<module>"),), cpu=1.0, gil=True).doing is doing
