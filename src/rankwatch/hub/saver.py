"""Decides when the hub's state is written to the run folder."""

import math
import time
from collections.abc import Callable, Mapping

from rankwatch.base.guard import StageGuard
from rankwatch.runs.recorder import Recorder

SAVE_SECONDS = 2.0  # A kill loses this much, plus the wait for a report. A finding is saved at once.
STEADY_SAVE_SECONDS = 10.0  # For a job whose reports have gaps, so that a scrape every few seconds saves less often.
SAVE_SECONDS_PER_RANK = 0.002  # So that saving takes the same share of a core in a job of any size.
TURN_SECONDS = 0.1  # CPU time for saving in one tick. Files left over wait for the next, so reports aren't held up.


class StateSaver:
    def __init__(self, recorder: Recorder, files: Mapping[str, Callable[[], bytes]], guard: StageGuard) -> None:
        """`files` maps each file's name to a function that makes its content. The most urgent comes first."""
        self._recorder, self._files, self._guard = recorder, files, guard
        self._left: list[str] = []
        self._saved_at = -math.inf

    def hurry(self) -> None:
        """Make the next tick save, as when a finding has opened or resolved."""
        self._saved_at = -math.inf

    def tick(self, now: float, world_size: int, *, final: bool, is_steady: bool = False) -> None:
        """Queue the files for the recorder if a save is due, and go on with any that the last tick left."""
        least = STEADY_SAVE_SECONDS if is_steady else SAVE_SECONDS
        if now >= self._saved_at + max(least, SAVE_SECONDS_PER_RANK * world_size) or final:
            self._saved_at = now
            self._left = list(dict.fromkeys([next(iter(self._files)), *self._left, *self._files]))
        until = math.inf if final else time.thread_time() + TURN_SECONDS
        while self._left and time.thread_time() < until:
            name = self._left.pop(0)
            with self._guard(f"saving {name}"):
                self._recorder.save(name, self._files[name]())
