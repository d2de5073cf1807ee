import os
import subprocess
import sys

import pytest

from rankwatch.agent.collectors.cores import pinned_among
from rankwatch.agent.requests.sample_stacks import summarise
from rankwatch.schema.report import Pinned

MAIN = "thread (7): MainThread;<module> (/src/train.py:10)"
WORKER = f"{MAIN};_worker_loop (/env/site-packages/torch/utils/data/_utils/worker.py:1)"
POOL = "thread (8): pool;_bootstrap (/lib/threading.py:1);_worker (/lib/concurrent/futures/thread.py:2)"
QUEUE = "get (/lib/python3.11/multiprocessing/queues.py:3)"


@pytest.mark.parametrize(
    ("threads", "worker", "ratio"),
    [
        ("", f"{WORKER};fetch (/src/data.py:1) 60\n{WORKER};{QUEUE} 30\n{WORKER} 10", 0.6),
        ("", f"{WORKER};fetch (/src/data.py:1);{QUEUE} 50", 1.0),
        (f"{POOL} 75\n{POOL};decode (/src/data.py:1) 25", "", 0.25),
        ("", f"{WORKER};fetch (/src/data.py:1) 3", None),
        ("", f"{MAIN};serve (/src/server.py:1) 100", None),
    ],
    ids=["a worker", "a data set with its own queue", "a pool", "too few samples", "another child"],
)
def test_how_busy_a_loader_is(threads, worker, ratio):
    assert summarise(f"{MAIN} 100\n{threads}", worker).loader_busy_ratio == ratio


def test_only_starved_processes_with_a_narrow_affinity_are_pinned(monkeypatch):
    core = min(os.sched_getaffinity(0))
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as child:
        os.sched_setaffinity(child.pid, [core])
        monkeypatch.setattr(os, "cpu_count", lambda: 8)
        found = [pinned_among({child.pid: 0.5, os.getpid(): 0.01}), pinned_among({child.pid: 0.05})]
        monkeypatch.setattr(os, "cpu_count", lambda: 1)
        found.append(pinned_among({child.pid: 0.5}))
        child.communicate(b"\n")
    assert found == [Pinned(1, (core,)), None, None]
    assert pinned_among({child.pid: 0.5}) is None
