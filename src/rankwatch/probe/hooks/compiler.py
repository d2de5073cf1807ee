"""Times `torch.compile`'s compilations."""

from time import monotonic

from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook
from rankwatch.probe.timing.clock import COMPILE_SECONDS


def install(context: HookContext, hook: Hook) -> None:
    def after(started_at: float, _result: object) -> None:
        context.timeline.clock.counts[COMPILE_SECONDS] += monotonic() - started_at

    context.when_imported(
        "torch._dynamo.convert_frame",
        hook,
        lambda module: hook.bracket(module, "_compile", lambda *_: monotonic(), after),
    )
