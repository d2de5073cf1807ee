import ctypes
import gc
import os
import signal
import subprocess
import sys
import threading
from functools import partial

import pytest
import torch
from support.jobs import python_path

from rankwatch.probe.timing.clock import GC_SECONDS


def take_step():
    weight = torch.ones(2, requires_grad=True)
    weight.sum().backward()
    torch.optim.SGD([weight], lr=0.1).step()


def on_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


def drop_a_cycle_that_signals(number):
    """Its finalizer is a builtin, so the signal comes during the collection and no Python code runs there."""

    class Cycle:
        __del__ = staticmethod(partial(ctypes.CDLL(None).kill, os.getpid(), number))

    cycle = Cycle()
    cycle.itself = cycle


@pytest.mark.parametrize(
    ("handler", "error"), [(signal.default_int_handler, KeyboardInterrupt), (lambda *_: sys.exit(3), SystemExit)]
)
@pytest.mark.parametrize("began_on_a_thread", [False, True])
def test_a_signal_during_a_collection_reaches_the_script(watched, handler, error, began_on_a_thread):
    if began_on_a_thread:
        on_a_thread(take_step)
        watched.time.sleep(1)
        take_step()
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        gc.collect()
        drop_a_cycle_that_signals(signal.SIGUSR1)
        with pytest.raises(error):
            gc.collect()
    finally:
        signal.signal(signal.SIGUSR1, before)
    gc.collect(0)
    assert watched.context.timeline.clock.counts[GC_SECONDS] > 0


def test_collections_are_counted_at_once_when_another_thread_trains(watched):
    def train():
        take_step()
        before = counts[GC_SECONDS]
        gc.collect()
        added.append(counts[GC_SECONDS] - before)

    counts, added = watched.context.timeline.clock.counts, []
    on_a_thread(train)
    assert added[0] > 0


@pytest.mark.parametrize("other", ["gc.collect(0)", "on_a_thread(gc.collect)"])
def test_a_collection_while_counting_does_not_hang_a_traced_script(other):
    """It runs in a process of its own, since the fault is an endless loop that no signal's handler interrupts."""
    code = f"""
import gc, sys, threading
from collections import deque
from rankwatch.probe.hooks.garbage import _callback, _Later

def on_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()

def count():
    calls.append(None)
    if len(calls) == 1:
        {other}
    script()

def script():
    pass

calls, traced = [], []
gc.disable()
gc.callbacks.append(_callback(deque(), _Later(count).schedule))
sys.settrace(lambda frame, *_: traced.append(frame.f_code.co_name))
gc.collect(0)
script()
assert len(calls) == 2
traced.clear()
script()
assert traced == ["script"], "the script's trace function must go on working"
gc.callbacks.clear()
"""
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": python_path()}, check=True, timeout=60)
