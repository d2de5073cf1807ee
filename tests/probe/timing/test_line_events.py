"""Needs no torch, so that it can be run on each release of Python: 3.11 and 3.12 use different interfaces."""

import runpy
import sys
import threading
from pathlib import Path

import pytest

# Loaded by path, since the package's other modules need torch.
MODULE = runpy.run_path(str(Path(__file__).parents[3] / "src/rankwatch/probe/timing/line_events.py"))

pytestmark = pytest.mark.skipif(sys.version_info < (3, 11), reason="lines are followed from Python 3.11 on")


def helper():
    return sys.gettrace()


def model(x):
    return x


def loop():
    tracer = helper()
    for x in range(2):
        model(x)
    return tracer


@pytest.fixture
def seen():
    return []


@pytest.fixture
def lines(seen):
    lines = MODULE["line_events"](
        lambda frame: seen.append(frame.f_lineno - frame.f_code.co_firstlineno),
        lambda frame: seen.append(f"model({frame.f_locals['x']})"),
        lambda: seen.append("overrun"),
    )
    lines.entries, lines.allowance = {model.__code__}, 1000
    yield lines
    lines.stop()


def follow(lines, run=loop, awaits=False):
    """Run a function under a followed caller, as a training loop is, and drop that caller's own lines."""

    def caller():
        lines.start({loop.__code__, caller.__code__}); lines.await_entry(awaits); return run()  # noqa: E702  # fmt: skip

    try:
        return caller()
    finally:
        lines.stop()


def test_only_the_followed_lines_are_reported_and_their_callees_run_untraced(lines, seen):
    assert follow(lines) is None
    assert seen == [1, 2, 3, 2, 3, 2, 4]


def test_an_awaited_entry_is_reported_with_its_arguments(lines, seen):
    follow(lines, awaits=True)
    assert seen == [1, 2, 3, "model(0)", 2, 3, "model(1)", 2, 4]


def test_a_search_finds_an_entry_at_any_depth(lines, seen):
    lines.start(())
    loop()
    lines.stop()
    loop()
    assert seen == ["model(0)", "model(1)"]


def test_it_stops_when_the_allowance_is_spent(lines, seen):
    lines.allowance = 3
    follow(lines)
    assert seen[-1] == "overrun" and len(seen) <= 4 and sys.gettrace() is None


def test_other_threads_are_ignored(lines, seen):
    thread = threading.Thread(target=loop)
    follow(lines, lambda: (thread.start(), thread.join()))
    assert seen == []
