"""Following lines must not be able to crash the interpreter."""

import os
import subprocess
import sys

from support.jobs import python_path

# Python 3.11 collects garbage when it makes a frame object for a trace function, which it holds no reference to. The
# collector's callback is a call too, so tracing is turned off and on again meanwhile.
SCRIPT = """
import gc
from rankwatch.probe.timing.line_events import line_events

kept, results, seen = [], [], set()

def on_collection(phase, info):
    kept[:] = [bytes(size) for size in range(1, 64)]  # Takes over any memory that was just freed.

def work():
    return [[]]

def loop():
    events.start([loop.__code__])
    for number in range(2000):
        gc.set_threshold(1 + number % 7)
        results.append(work())

events = line_events(lambda frame: seen.add(frame.f_lineno), print, print)
events.allowance = 10**9
gc.callbacks.append(on_collection)
loop()
events.stop()
print(len(seen))
"""


def test_a_garbage_collection_may_come_at_any_allocation():
    environment = os.environ | {"PYTHONPATH": python_path(), "PYTHONMALLOC": "debug"}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert int(done.stdout) > 0
