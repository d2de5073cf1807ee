"""Decides when the hub's state is written to the run folder."""

import math
import time
from collections.abc import Callable, Mapping

from rankwatch.base.guard import StageGuard
from rankwatch.runs.recorder import Recorder

SAVE_SECONDS = 2.0  # A kill loses this much, plus the wait for a report. A finding is saved at once.
SAVE_SECONDS_PER_RANK = 0.002  # So that saving takes the same share of a core in a job of any size.
TURN_SECONDS = 0.1  # CPU time for saving in one tick. Files left over wait for the next, so reports aren't held up.


class StateSaver:
    def __init__(self, recorder: Recorder, files: Mapping[str, Callable[[], bytes]], guard: StageGuard) -> None:
        """`files` maps each file's name to a function that makes its content. The most urgent comes first."""
        self._recorder, self._files, self._guard = recorder, files, guard
        self._left: list[str] = []
        self._due_at = -math.inf

    def hurry(self) -> None:
        """Make the next tick save, as when a finding has opened or resolved."""
        self._due_at = -math.inf

    def tick(self, now: float, world_size: int, *, final: bool) -> None:
        """Queue the files for the recorder if a save is due, and go on with any that the last tick left."""
        if now >= self._due_at or final:
            self._due_at = now + max(SAVE_SECONDS, SAVE_SECONDS_PER_RANK * world_size)
            self._left = list(dict.fromkeys([next(iter(self._files)), *self._left, *self._files]))
        until = math.inf if final else time.thread_time() + TURN_SECONDS
        while self._left and time.thread_time() < until:
            name = self._left.pop(0)
            with self._guard(f"saving {name}"):
                self._recorder.save(name, self._files[name]())
