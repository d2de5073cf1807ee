"""Times the garbage collector."""

from __future__ import annotations

import gc
from time import monotonic
from typing import TYPE_CHECKING

from rankwatch.probe.guard import Hook
from rankwatch.probe.timing.clock import GC_SECONDS

if TYPE_CHECKING:
    from rankwatch.probe.probe import Probe


def install(probe: Probe, hook: Hook) -> None:
    started_at = 0.0

    def on_collection(stage: str, _details: object) -> None:
        nonlocal started_at
        if stage == "start":
            started_at = monotonic()
        elif started_at:
            probe.timeline.clock.counts[GC_SECONDS] += monotonic() - started_at
            started_at = 0.0

    gc.callbacks.append(hook.guarded(on_collection))
