import ctypes
import gc
import os
import signal
import sys
import threading
from functools import partial

import pytest
import torch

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
