"""Finds where the training loop runs: on which thread, and whether inside an installed trainer."""

import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from traceback import walk_stack
from types import FrameType

from rankwatch.base.frames import Frame, TrainingLoop, is_installed, is_users
from rankwatch.probe.background.failures import frames_of

LOOKS = 8  # Two looks usually settle it. The rest allow for a trainer whose first calls take one step each.
LOOK_AGAIN_STEPS = 500  # A script may call its trainer again from another line.


class LoopFinder:
    """Looks at the stack as steps end.

    If a line of the user's is still in the same call to an installed package one step later, the loop is in there.
    That call's frame is marked and not kept, since a kept frame would keep its tensors alive. The mark is the flag
    `f_trace_opcodes`, which changes nothing unless the frame is traced. `f_trace` belongs to `timing/line_events.py`.
    """

    def __init__(self) -> None:
        self._looks = self._again_at = 0

    def look(self, known: TrainingLoop, steps: int) -> TrainingLoop:
        """Call it on the training thread after a step. Returns `known`, brought up to date."""
        if steps >= self._again_at:
            self._looks, self._again_at = 0, steps + LOOK_AGAIN_STEPS
        if self._looks == LOOKS:
            return known
        self._looks += 1
        known = replace(known, thread=threading.current_thread().name)
        calls = list(_calls_of_installed_code())
        lasting = next((caller for caller, called in calls if called.f_trace_opcodes), None)
        for _, called in calls:
            called.f_trace_opcodes = lasting is None and self._looks < LOOKS
        if lasting is None:
            return known
        self._looks = LOOKS
        return replace(known, trainer_call=lasting)


def _calls_of_installed_code() -> Iterator[tuple[Frame, FrameType]]:
    """Each line of the user's on the stack that calls an installed package, innermost first, with the called frame."""
    called = None
    for frame, line in walk_stack(sys._getframe(1)):
        if is_installed(frame.f_code.co_filename):
            called = frame
        elif called is not None and is_users(frame.f_code.co_filename):
            yield frames_of([(frame, line)])[0], called
            called = None
