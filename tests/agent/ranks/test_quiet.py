import os
import threading

from rankwatch.agent.collectors.processes import ProcessWatch
from rankwatch.agent.ranks.quiet import QUIET_AFTER_SECONDS, QuietWatch, Signs
from rankwatch.base.frames import TrainingLoop


def test_a_node_at_its_limit_of_threads_does_not_end_the_agent(monkeypatch):
    def refuse(_thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert QuietWatch(ProcessWatch(os.getpid())).observe(QUIET_AFTER_SECONDS, TrainingLoop()) == Signs()
