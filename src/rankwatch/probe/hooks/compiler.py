"""Times `torch.compile`'s compilations."""

from __future__ import annotations

from time import monotonic
from typing import TYPE_CHECKING

from rankwatch.probe.guard import Hook
from rankwatch.probe.timing.clock import COMPILE_SECONDS

if TYPE_CHECKING:
    from rankwatch.probe.probe import Probe


def install(probe: Probe, hook: Hook) -> None:
    def after(started_at: float, _result: object) -> None:
        probe.timeline.clock.counts[COMPILE_SECONDS] += monotonic() - started_at

    probe.when_imported(
        "torch._dynamo.convert_frame",
        hook,
        lambda module: hook.bracket(module, "_compile", lambda *_: monotonic(), after),
    )
