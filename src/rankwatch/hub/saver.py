"""Decides when the hub's state is written to the run folder."""

import math
import time
from collections.abc import Callable, Mapping

from rankwatch.runs.recorder import Recorder

SAVE_SECONDS = 2.0  # With the wait for a report, what a kill can cost the run folder. A finding is saved at once.
SAVE_SECONDS_PER_RANK = 0.002  # So that saving takes the same share of a core in a job of any size.
TURN_SECONDS = 0.1  # Of CPU. Files that would hold the hub up for longer are left to the next tick.


class StateSaver:
    def __init__(self, recorder: Recorder, files: Mapping[str, Callable[[], bytes]]) -> None:
        """`files` gives the content of each, the most urgent first."""
        self._recorder, self._files = recorder, files
        self._left: list[str] = []
        self._due_at = -math.inf

    def hurry(self) -> None:
        self._due_at = -math.inf

    def tick(self, now: float, world_size: int, *, final: bool) -> None:
        if now >= self._due_at or final:
            self._due_at = now + max(SAVE_SECONDS, SAVE_SECONDS_PER_RANK * world_size)
            self._left = list(dict.fromkeys([next(iter(self._files)), *self._left, *self._files]))
        until = math.inf if final else time.thread_time() + TURN_SECONDS
        while self._left and time.thread_time() < until:
            name = self._left.pop(0)
            self._recorder.save(name, self._files[name]())
