"""Reading a script's source from the agent's threads."""

import ast
import linecache
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from support.jobs import wait_for

from rankwatch.agent.collectors.retries import retry_of
from rankwatch.agent.collectors.source import source_lines
from rankwatch.agent.collectors.statements import unneeded_lines
from rankwatch.base.frames import Frame

POLLS = 'while not re.match("\\d", status()):\n    time.sleep(1)\n'  # The escape is invalid.


@pytest.fixture
def frame(tmp_path):
    (tmp_path / "train.py").write_text(POLLS)
    return Frame(str(tmp_path / "train.py"), 2, "<module>")


def test_two_threads_never_parse_at_once(frame, monkeypatch):
    both, parse, overlaps = threading.Barrier(2, timeout=0.5), ast.parse, []

    def parse_with_the_other(text):
        with suppress(threading.BrokenBarrierError):
            overlaps.append(both.wait())
        return parse(text)

    with monkeypatch.context() as patch, ThreadPoolExecutor() as threads:
        patch.setattr(ast, "parse", parse_with_the_other)
        calls = threads.submit(retry_of, [frame]), threads.submit(unneeded_lines, frame.file, frozenset([2]))
    assert all(call.result() for call in calls)
    assert not overlaps


def test_parsing_a_script_warns_of_nothing(frame):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        assert retry_of([frame])
    assert not warned


def test_a_loop_is_found_once_a_slow_read_has_ended(frame, monkeypatch):
    answers, getlines = threading.Event(), linecache.getlines
    with monkeypatch.context() as patch:
        patch.setattr(linecache, "getlines", lambda file: answers.wait(60) and getlines(file))
        before = retry_of([frame])
    answers.set()
    wait_for(lambda: source_lines(frame.file), "the read")
    assert before is None
    assert retry_of([frame])
