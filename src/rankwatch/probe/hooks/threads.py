"""Notes each exception that ends a thread, or a task of a thread pool. Neither reaches the training thread."""

import sys
import threading
from concurrent.futures import Future
from typing import Any

from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook


def install(context: HookContext, hook: Hook) -> None:
    def before_excepthook(_args: object, _kwargs: object) -> None:
        if isinstance(error := sys.exc_info()[1], Exception):
            context.dead_threads.note(error, context.timeline.steps)

    def watch(thread: threading.Thread) -> None:
        # Each thread's own way to `threading.excepthook` is wrapped, since scripts and loggers replace that function.
        if hasattr(thread, "_invoke_excepthook"):
            hook.bracket(thread, "_invoke_excepthook", before_excepthook)

    def before_start(args: tuple[Any, ...], _kwargs: object) -> None:
        watch(args[0])

    def before_set_exception(args: tuple[Any, ...], _kwargs: object) -> None:
        in_pool = threading.current_thread() is not threading.main_thread()
        if in_pool and len(args) == 2 and isinstance(args[1], Exception) and args[1] is sys.exc_info()[1]:
            context.dead_threads.note(args[1], context.timeline.steps)

    for thread in threading.enumerate():
        watch(thread)
    hook.bracket(threading.Thread, "start", before_start)
    hook.bracket(Future, "set_exception", before_set_exception)
    context.on_fork.append(context.dead_threads.clear)
