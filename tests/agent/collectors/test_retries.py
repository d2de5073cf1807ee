import textwrap

import pytest

from rankwatch.agent.collectors.blocking import ThreadUse
from rankwatch.agent.collectors.retries import retry_of
from rankwatch.agent.collectors.work import Look, sign_of_work
from rankwatch.base.frames import Frame
from rankwatch.schema.stack_request import Stack

RETRIES = {
    "backoff": "while True:\n try:\n  return get()\n except OSError:\n  time.sleep(1)",
    "spin": "while True:\n try:\n  return get()\n except OSError:\n  continue",
    "attempts": "for n in itertools.count():\n try:\n  x = get()\n  break\n except OSError:\n  log(n)",
    "flag": "while x is None:\n try:\n  x = get()\n except OSError:\n  log()",
    "suppressed": "while True:\n with contextlib.suppress(OSError):\n  return get()",
    "mirrors": "for host in hosts:\n try:\n  return get(host)\n except OSError:\n  log()",
    "busy_wait": "while not exists(path):\n pass\n continue",
    "checks": "while True:\n if get():\n  break",
}
POLLS = {
    "file": "while not exists(path):\n log()\n time.sleep(1)",
    "status": "for n in range(10**6):\n x = get()\n if x:\n  return x\n backoff(n)",
}
WORK = {
    "skips_bad_items": "for item in items:\n try:\n  use(item)\n except ValueError:\n  continue",
    "stops_at_a_limit": "for n, x in enumerate(xs):\n if n > most:\n  break\n try:\n  use(x)\n except OSError:\n  pass",
    "drains": "while items:\n try:\n  use(items.pop())\n except ValueError:\n  log()",
    "iterates": "while True:\n try:\n  use(next(items))\n except StopIteration:\n  break",
    "paced": "for item in items:\n use(item)\n time.sleep(1)",
    "trains": "while True:\n try:\n  loss.backward()\n except MemoryError:\n  time.sleep(1)",
}


def stacks_in(tmp_path, source):
    """A stack at each line of a loop."""
    path = tmp_path / "script.py"
    path.write_text("def run():\n" + textwrap.indent(source, " ") + "\ndef tokenize():\n for x in xs:\n  a()\n  b()\n")
    return [(Frame(str(path), line + 2, "run"),) for line in range(source.count("\n") + 1)]


def sign(stacks, *, cpu_share=0.0, bytes_per_second=0, calls_per_second=0):
    return sign_of_work(
        [
            Look(
                at=at,
                frames=frames,
                use=ThreadUse(cpu_share * at),
                moved={"process 1": bytes_per_second * at},
                io_calls=calls_per_second * at,
            )
            for at, frames in enumerate(stacks * 2)
        ]
    )


@pytest.mark.parametrize("source", RETRIES.values(), ids=RETRIES)
def test_a_retry_loop_is_no_work_however_busy(tmp_path, source):
    assert sign(stacks_in(tmp_path, source), cpu_share=1.0) is None


@pytest.mark.parametrize("source", POLLS.values(), ids=POLLS)
def test_a_loop_that_pauses_is_work_only_if_it_computes(tmp_path, source):
    stacks = stacks_in(tmp_path, source)
    assert (sign(stacks), sign(stacks, cpu_share=0.9)) == (None, "its stack is moving")


@pytest.mark.parametrize("source", WORK.values(), ids=WORK)
def test_other_loops_are_work(tmp_path, source):
    assert sign(stacks_in(tmp_path, source)) == "its stack is moving"


def test_work_inside_a_retry_loop_is_work(tmp_path):
    (attempt,) = stacks_in(tmp_path, RETRIES["backoff"])[2]
    assert sign([(Frame(attempt.file, line, "tokenize"), attempt) for line in (8, 9, 10)]) == "its stack is moving"


def test_a_clients_own_frames_are_part_of_the_retry(tmp_path):
    (attempt,) = stacks_in(tmp_path, RETRIES["backoff"])[2]
    inner = Frame("/venv/lib/python3.11/site-packages/urllib3/util/connection.py", 73, "create_connection")
    assert retry_of((inner, attempt)).loop.line == 2


def test_a_retry_loops_log_is_no_transfer_and_its_download_is(tmp_path):
    stacks = stacks_in(tmp_path, RETRIES["spin"])
    assert sign(stacks, bytes_per_second=10**6, calls_per_second=10**4) is None
    assert sign(stacks, bytes_per_second=10**6, calls_per_second=16) == "moving 1.0 MB/s"


COMPUTES = "while tokens < limit:\n tokens += sample()"


@pytest.mark.parametrize(
    ("source", "cpu_share", "waits_in", "caller", "works"),
    [
        (COMPUTES, 0.9, "threading", "threading", True),
        (COMPUTES, 0.9, "socket", "socketserver", True),
        (COMPUTES, 0.9, "socket", "threading", False),
        (COMPUTES, 0.0, "threading", "threading", False),
        ("while True:\n spin()", 0.9, "threading", "threading", False),
        (RETRIES["spin"], 0.9, "threading", "threading", False),
    ],
    ids=["fills a queue", "serves a request", "is not awaited", "is idle", "never ends", "retries"],
)
def test_a_thread_in_a_short_loop(tmp_path, source, cpu_share, waits_in, caller, works):
    frames = (*stacks_in(tmp_path, source)[1], Frame(f"/lib/python3.11/{caller}.py", 1, "run"))
    looks = [
        Look(
            at=at,
            frames=(Frame(f"/lib/python3.11/{waits_in}.py", 1, "wait"),),
            reading="socket 5" if waits_in == "socket" else None,
            helpers={7: (Stack(thread="rollouts", is_main=False, frames=frames), cpu_share * at)},
        )
        for at in range(4)
    ]
    assert sign_of_work(looks) == ("its thread rollouts is busy" if works else None)


def test_a_function_that_retries_by_calling_itself_is_no_work():
    asleep, again = Frame("/gone.py", 5, "get"), Frame("/gone.py", 6, "get")
    assert sign([(asleep, *[again] * depth) for depth in range(1, 6)]) is None
