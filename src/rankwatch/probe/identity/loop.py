"""Finds where the training loop runs: on which thread, and whether inside an installed trainer."""

import sys
import threading
from dataclasses import replace
from traceback import walk_stack
from types import MethodType

from rankwatch.base.frames import TrainingLoop, is_installed, is_users
from rankwatch.probe.background.failures import frames_of

LOOKS = 8  # Two looks usually settle it. The rest allow for a trainer whose first calls take one step each.
LOOK_AGAIN_STEPS = 500  # A script may call its trainer again from another line.


def _mark(*_arguments: object) -> None:
    """Set as a frame's `f_trace`, to recognise the frame later. Python calls it only while a debugger traces."""


class LoopFinder:
    """Looks at the stack as steps end.

    If a line of the user's is still in the same call to an installed package one step later, the loop is in there.
    That call's frame is marked and not kept, since a kept frame would keep its tensors alive.
    """

    def __init__(self) -> None:
        self._looks = self._again_at = 0
        self._tracers: list[object] = []  # A traced frame has a bound method of its own, which serves as its mark.

    def look(self, known: TrainingLoop, steps: int) -> TrainingLoop:
        """Call it on the training thread after a step. Returns `known`, brought up to date."""
        if steps >= self._again_at:
            self._looks, self._again_at, self._tracers = 0, steps + LOOK_AGAIN_STEPS, []
        if self._looks == LOOKS:
            return known
        self._looks += 1
        known = replace(known, thread=threading.current_thread().name)
        called = None  # The outermost frame of an installed package since the last frame of the user's.
        for frame, line in walk_stack(sys._getframe()):
            if is_installed(frame.f_code.co_filename):
                called = frame
            elif called is not None and is_users(frame.f_code.co_filename):
                if any(called.f_trace is mark for mark in (_mark, *self._tracers)):
                    return replace(known, trainer_call=frames_of([(frame, line)])[0])
                called.f_trace = called.f_trace or _mark
                if isinstance(called.f_trace, MethodType):
                    self._tracers.append(called.f_trace)
                called = None
        return known
