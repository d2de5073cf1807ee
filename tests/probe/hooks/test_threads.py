import gc
import queue
import sys
import threading
import time
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.jobs import wait_for


@pytest.fixture(autouse=True)
def _own_excepthook(watched, monkeypatch):
    monkeypatch.setattr(threading, "excepthook", lambda _: None)


def die(channel):
    raise ValueError("cut short")


def run(target, *arguments):
    (thread := threading.Thread(target=target, args=arguments, name="prefetch")).start()
    thread.join()


def get(channel):
    channel.get()


def poll(channel):
    while not channel:
        time.sleep(0.01)


def explained(watched, wait, channel, step=0):
    """What is said of a thread that waits on the channel."""
    (thread := threading.Thread(target=wait, args=(channel,))).start()
    line = wait.__code__.co_firstlineno + (2 if wait is poll else 1)

    def is_waiting():
        frame = sys._current_frames()[thread.ident]
        return frame.f_code.co_name == "wait" or (frame.f_lineno == line and not isinstance(channel, queue.Queue))

    wait_for(is_waiting, "the wait")
    dead = watched.context.dead_threads.explain(thread.ident, step)
    (channel.append if wait is poll else channel.put)(1)
    thread.join()
    return dead


@pytest.mark.parametrize(("kind", "wait"), [(queue.Queue, get), (queue.SimpleQueue, get), (deque, poll), (list, poll)])
def test_the_thread_that_held_the_awaited_channel_is_blamed(watched, kind, wait):
    run(die, channel := kind())
    dead = explained(watched, wait, channel, step=1000)
    assert (dead.name, dead.failure.error, dead.is_awaited) == ("prefetch", "ValueError: cut short", True)
    assert dead.failure.where.function == "die"


def test_another_thread_is_only_mentioned_and_only_if_it_has_just_died(watched):
    run(die, queue.Queue())
    assert not explained(watched, get, queue.Queue()).is_awaited
    assert explained(watched, get, queue.Queue(), step=1000) is None


def test_an_exception_that_a_future_swallows_is_seen(watched):
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(die, channel := queue.Queue())
    assert explained(watched, get, channel).is_awaited
    assert isinstance(future.exception(), ValueError)


def test_the_scripts_hook_is_called_and_nothing_is_kept_alive(watched, monkeypatch):
    seen = []
    monkeypatch.setattr(threading, "excepthook", lambda arguments: seen.append(arguments.exc_type))
    reference = weakref.ref(channel := queue.Queue())
    run(die, channel)
    del channel
    gc.collect()
    assert (seen, reference()) == ([ValueError], None)
