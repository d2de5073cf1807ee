"""Times `torch.compile`'s compilations, and notes which function is compiled most often, and why."""

from time import monotonic
from types import CodeType
from typing import Any

from rankwatch.base.text import encodable
from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook
from rankwatch.probe.script_notes import notes_of
from rankwatch.probe.timing.clock import COMPILE_SECONDS
from rankwatch.schema.script_facts import Recompiles

MAX_FUNCTIONS = 4096  # A large model with graph breaks has some hundreds.
MAX_TEXT_CHARACTERS = 160
_REASONS = "get_and_maybe_log_recompilation_reasons"


def install(context: HookContext, hook: Hook) -> None:
    notes = notes_of(context)
    compiles: dict[int, int] = {}  # By the id of the code, so that no code is kept alive.
    reason: str | None = None

    def before(args: tuple[Any, ...], _kwargs: object) -> tuple[object, float]:
        nonlocal reason
        reason = None
        return args[0] if args else None, monotonic()

    def after_reasons(_token: bool, reasons: object) -> None:
        nonlocal reason
        if isinstance(reasons, list) and reasons:  # Such as "0/3: scale == 0.5  # a line of source".
            text = str(reasons[0]).partition("\n")[0].partition("  #")[0]
            reason = encodable(text.split(": ", 1)[-1].strip()[:MAX_TEXT_CHARACTERS])

    def after(token: tuple[object, float], _result: object) -> None:
        code, seconds = token[0], monotonic() - token[1]
        context.timeline.clock.count_runtime(COMPILE_SECONDS, seconds)
        if not isinstance(code, CodeType) or (len(compiles) == MAX_FUNCTIONS and id(code) not in compiles):
            return
        count = compiles[id(code)] = compiles.get(id(code), 0) + 1
        if context.timeline.steps:
            notes.charge_caller("compile_line", seconds)
            if notes.facts.recompiles is None or count > notes.facts.recompiles.compiles:
                function = encodable(code.co_name[:MAX_TEXT_CHARACTERS])
                notes.note(recompiles=Recompiles(function=function, compiles=count, reason=reason))

    def wrap(module: Any) -> None:
        hook.bracket(module, "_compile", before, after)
        if hasattr(module, _REASONS):
            hook.bracket(module, _REASONS, lambda *_: True, after_reasons)

    context.when_imported("torch._dynamo.convert_frame", hook, wrap)
