"""Records how a rank exits, and the exception that caused it.

It writes an exit notice to the slot as early as it can, because the launcher may kill the rank at any moment after.
"""

import os
import sys
import threading
import traceback
from collections.abc import Iterable
from time import monotonic
from types import FrameType
from typing import Any

import torch.distributed as dist

from rankwatch.probe.background import failures
from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook, handler_code, is_in_handler
from rankwatch.probe.hooks.disguises import NativeOnly
from rankwatch.schema.ending import STOP_SIGNALS
from rankwatch.schema.slot import FAILED, FINISHED, ExitNotice, Live


def install(context: HookContext, hook: Hook) -> None:
    exits = _Exits(context)
    context.has_failed = exits.has_failed
    context.on_fork.append(exits.forget_status)
    context.background_tasks.append(hook.guarded(exits.notice_script_end))
    hook.bracket(sys, "exit", exits.before_exit)
    hook.bracket(os, "_exit", exits.before_abrupt_exit)
    hook.bracket(sys, "excepthook", exits.before_traceback)
    # `destroy_process_group` begins with this call. When a script calls it in a `finally`, the other ranks lose their
    # connections and fail before this rank's exception is printed.
    if dist.is_available() and hasattr(dist.ProcessGroup, "shutdown"):
        hook.bracket(dist.ProcessGroup, "shutdown", exits.before_shutdown, exits.after_shutdown, NativeOnly)
    elif dist.is_available():  # Torch 2.6.
        hook.bracket(dist.distributed_c10d, "_shutdown_backend", exits.before_shutdown, exits.after_shutdown)


class _Exits:
    def __init__(self, context: HookContext) -> None:
        self._context = context
        self._status: tuple[int, int] | None = None  # What the script asked to exit with, and after which step.

    def forget_status(self) -> None:
        self._status = None

    def has_failed(self) -> bool:
        """Whether the process is exiting with an error. An exit handler isn't told the status, so this infers it."""
        # Python sets `last_value` for an exception that nothing caught. Under multiprocessing it is still in flight.
        error = sys.exc_info()[1] or (None if self._context.info.interactive else getattr(sys, "last_value", None))
        if error is not None and not isinstance(error, SystemExit):
            self._note_error(error, fatal=True)
            return True
        asked = self._status is not None and self._status[0] != 0 and self._status[1] == self._context.timeline.steps
        return asked or bool(error and error.code)

    def notice_script_end(self) -> None:
        """Record when the script's main thread ended.

        It is polled from the background thread, because Python waits for the script's other threads before it runs
        any exit handler.
        """
        live = self._context.slot.live
        if getattr(threading, "_SHUTTING_DOWN", False) and not live[Live.LEFT_AT]:
            live[Live.LEFT_AT] = monotonic()

    def before_exit(self, args: tuple[Any, ...], _kwargs: object) -> None:
        if threading.current_thread() is threading.main_thread():
            self._note_status(args[0] if args else None)

    def before_abrupt_exit(self, args: tuple[Any, ...], _kwargs: object) -> None:
        self._note_status(args[0] if args else None)
        # The last steps aren't flushed here, since any call to a stuck device could block the exit.
        self._context.slot.live[Live.ENDING] = FAILED if args and args[0] else FINISHED

    def _note_status(self, code: object) -> None:
        self._status = code if isinstance(code, int) else int(code is not None), self._context.timeline.steps
        stack = list(traceback.walk_stack(sys._getframe()))
        if is_in_handler(stack, STOP_SIGNALS):
            self._write_notice(ExitNotice(at=monotonic(), asked_to_stop=True, handled_signal=_handled_signal(stack)))
        else:
            self._note_error(sys.exc_info()[1], fatal=False)

    def before_traceback(self, args: tuple[Any, ...], _kwargs: object) -> None:
        """Record an uncaught exception. A script may also call `sys.excepthook` only to print one, and carry on."""
        if len(args) > 1 and args[1] is getattr(sys, "last_value", None) and not self._context.info.interactive:
            self._note_error(args[1], fatal=True)

    def before_shutdown(self, _args: object, _kwargs: object) -> float:
        """Mark the rank as leaving for the length of the call, so that NCCL blocking in it shows as a hang at exit."""
        self._note_error(sys.exc_info()[1], fatal=False)
        live = self._context.slot.live
        before, live[Live.LEFT_AT] = live[Live.LEFT_AT], monotonic()
        return float(before)

    def after_shutdown(self, left_at: float, _result: object) -> None:
        self._context.slot.live[Live.LEFT_AT] = left_at

    def _note_error(self, error: BaseException | None, *, fatal: bool) -> None:
        """Write an exit notice for an exception. A fatal notice stays, and one from this same step keeps its time."""
        notice = self._context.exit_notice
        if error is None or isinstance(error, SystemExit) or (notice and notice.fatal):
            return
        earlier = notice if notice and notice.at > self._context.slot.live[Live.STEP_AT] else None
        asked = is_in_handler(traceback.walk_tb(error.__traceback__), STOP_SIGNALS)
        asked |= bool(earlier and earlier.asked_to_stop)
        at = earlier.at if earlier else monotonic()
        number = _handled_signal(traceback.walk_tb(error.__traceback__)) or (earlier and earlier.handled_signal) or None
        failure = failures.describe(error)
        self._write_notice(ExitNotice(at=at, failure=failure, fatal=fatal, asked_to_stop=asked, handled_signal=number))

    def _write_notice(self, exit_notice: ExitNotice) -> None:
        self._context.exit_notice = exit_notice
        self._context.update_info()


def _handled_signal(walk: Iterable[tuple[FrameType, int]]) -> int | None:
    """The stop signal whose handler is among these frames, or None. A shared handler's arguments say which."""
    for frame, _ in walk:
        code = frame.f_code
        numbers = [number for number in STOP_SIGNALS if handler_code(number) is code]
        if len(numbers) == 1:
            return int(numbers[0])
        for value in frame.f_locals.values() if numbers else ():
            first = value[0] if type(value) is tuple and value else value  # As in `def handler(*args)`.
            if type(first) is int and first in numbers:
                return first
    return None
