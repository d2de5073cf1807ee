"""Times the garbage collector, and notes the line on which its long collections start."""

import gc
from threading import get_ident
from time import monotonic

from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook
from rankwatch.probe.script_notes import notes_of
from rankwatch.probe.timing.clock import GC_SECONDS

LONG_SECONDS = 0.001  # Finding the line takes a few percent of a collection this long.


def install(context: HookContext, hook: Hook) -> None:
    notes = notes_of(context)
    started_at = 0.0

    def on_collection(stage: str, _details: object) -> None:
        nonlocal started_at
        if stage == "start":
            started_at = monotonic()
        elif started_at:
            seconds, started_at = monotonic() - started_at, 0.0
            timeline = context.timeline
            timeline.clock.count_runtime(GC_SECONDS, seconds)
            if seconds >= LONG_SECONDS and timeline.steps and get_ident() == timeline.thread:
                notes.charge_caller("gc_line", seconds)

    gc.callbacks.append(hook.guarded(on_collection))
