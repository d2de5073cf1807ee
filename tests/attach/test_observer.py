import os
import threading
from dataclasses import replace

from rankwatch.attach import observer
from rankwatch.attach.discovery import FoundJob, Process
from rankwatch.schema.observation import Doing


def test_the_workers_of_all_blocked_ranks_are_read_at_once(monkeypatch):
    everyone = threading.Barrier(3, timeout=30)

    class Blocked:
        is_denied = False

        def __init__(self, rank, *_):
            self.rank = rank

        def poll(self):
            return True

        def summary(self, seconds):
            return replace(self.rank, doing=Doing.BLOCKED)

        def with_inner_line(self, rank):
            everyone.wait()
            return replace(rank, within="a loader worker")

    monkeypatch.setattr(observer, "_RankWatch", Blocked)
    monkeypatch.setattr(observer, "ask_ras", lambda pids: None)
    ranks = [Process(pid=os.getpid(), parent=1, env={"RANK": str(rank), "WORLD_SIZE": "3"}) for rank in range(3)]
    seen = observer.observe(FoundJob("job", tuple(ranks)), seconds=0)
    assert [(each.rank, each.within) for each in seen.ranks] == [(rank, "a loader worker") for rank in range(3)]
