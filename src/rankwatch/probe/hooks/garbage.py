"""Times the garbage collector."""

import gc
from time import monotonic

from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook
from rankwatch.probe.timing.clock import GC_SECONDS


def install(context: HookContext, hook: Hook) -> None:
    started_at = 0.0

    def on_collection(stage: str, _details: object) -> None:
        nonlocal started_at
        if stage == "start":
            started_at = monotonic()
        elif started_at:
            context.timeline.clock.counts[GC_SECONDS] += monotonic() - started_at
            started_at = 0.0

    gc.callbacks.append(hook.guarded(on_collection))
