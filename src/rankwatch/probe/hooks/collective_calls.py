"""The wrappers of a process group's collectives and of `Work.wait`.

A step may make thousands of these calls. So the wrappers guard themselves, and call few other functions. Where the C
extension is built, `native/collectives.c` handles the usual call of a collective in the same way as the wrapper here.
"""

from sys import _getframe
from threading import get_ident
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from rankwatch.probe import cuda, native
from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook
from rankwatch.probe.hooks.disguises import NativeOnly
from rankwatch.probe.timing.device_clock import DeviceClock
from rankwatch.probe.traffic import Collective
from rankwatch.schema.phases import OPERATIONS
from rankwatch.schema.slot import Live

UNNAMED, ALL_REDUCE, _ALL_TO_ALL, _BARRIER = map(
    OPERATIONS.index, ("a collective", "all_reduce", "all_to_all", "barrier")
)
_EXCHANGES = ("send", "recv", "all_to_all")
_UNTIMED = object()  # In place of a start time, for a launch that shows as an operation but isn't timed as a wait.


# Stands in for a Work that has been waited for. Its `wait` is a builtin, which costs less to call than a method.
FINISHED_WORK = SimpleNamespace(wait=bool)


class Method(native.MethodFields):
    """Stands in for one of `ProcessGroup`'s methods. Its `__get__` is the C extension's, and gives a function in C."""

    def __init__(self, calls: "CollectiveCalls", original: Any, wrapper: Any, collective: Collective) -> None:
        self.calls, self.owner, self.original = calls, dist.ProcessGroup, original
        self.wrapper, self.disguised = wrapper, NativeOnly(wrapper, original)
        self.operation, self.is_exchange = OPERATIONS.index(collective.name), collective.name in _EXCHANGES
        self.bytes_at, self.position = collective.at, collective.position
        self.is_one_share, self.factors = collective.is_one_share, collective.factors
        self.waiting_callers = vars(dist.distributed_c10d)

    def see_options(self, options: object) -> None:
        """Look up the getter of `asyncOp` once for this class of options. Calling it directly halves its cost."""
        self.options_type = type(options)
        self.read_async = getattr(getattr(self.options_type, "asyncOp", None), "fget", None)


class CollectiveCalls(native.CallsFields):
    def __init__(self, context: HookContext, hook: Hook) -> None:
        self._context, self._hook = context, hook
        self._work_type, self._native_wait = dist.Work, dist.Work.wait
        self.last_operation = UNNAMED
        self.side_streams: set[Any] = set()  # Those that have run a collective. Torch has a fixed pool of streams.
        self._checked_bytes = 0  # Of the largest all-reduce that the checks have seen lately.

    def wrap_call(
        self, owner: object, name: str, operation: str | None, collective: Collective | None, disguise: Any
    ) -> None:
        """Count and time a function that launches a collective on the group that is its first argument.

        With no `operation`, as at the end of coalescing, it is named after the last collective. The `disguise` must
        hide the wrapper from Dynamo.
        """
        original, index = getattr(owner, name), OPERATIONS.index(operation or "")
        is_exchange = operation in _EXCHANGES
        # Torch's functions wait for a synchronous call's Work at once. Its coalescing manager may not.
        waiting_callers = None if "coalesc" in name else vars(dist.distributed_c10d)

        def call(*args: Any, **kwargs: Any) -> Any:
            if not (self._hook.on and args):
                return original(*args, **kwargs)
            context = self._context
            timeline, token, result = context.timeline, None, None
            device = timeline.clock.device
            try:
                is_async = getattr(args[-1], "asyncOp", None)  # Sends and receives have no options.
                known = context.groups.known.get(id(args[0]))
                if collective is not None:
                    size = context.traffic.count_call(collective, args, known, is_async)
                    if is_exchange:
                        self._see_exchange(index, args)
                    elif size > self._checked_bytes and index == ALL_REDUCE:
                        self._check_all_reduce(args, size)
                waits_in = index or self.last_operation
                token = timeline.begin_call(waits_in) if device is None else self._begin(device, waits_in, is_async)
            except Exception as error:
                self._hook.fail(error)
                return original(*args, **kwargs)
            try:
                result = original(*args, **kwargs)
                try:
                    if token is not None or timeline.is_training_flow():
                        self.last_operation = waits_in
                        context.groups.update(args[0], known)
                except Exception as error:
                    self._hook.fail(error)
                # Gloo returns a Work from a synchronous call, and all that torch's function does with it is to wait.
                # Waiting here instead makes the two calls one wait, which takes a quarter off the cost.
                is_plain = is_async is False and device is None and type(result) is self._work_type
                if is_plain and _getframe(1).f_globals is waiting_callers:
                    self._native_wait(result)
                    return FINISHED_WORK
                return result
            finally:
                try:
                    if device is not None:
                        self._end(device, token, None if is_async is False else result)
                    elif token is not None:
                        timeline.end_call(token)
                except Exception as error:
                    self._hook.fail(error)

        if collective is not None and owner is dist.ProcessGroup and waiting_callers and native.extension():
            self._hook.replace(owner, name, call, lambda *_: Method(self, original, call, collective))
        else:
            self._hook.replace(owner, name, call, disguise)

    def wrap_wait(self) -> None:
        original = self._native_wait

        def wait(*args: Any, **kwargs: Any) -> Any:
            if not self._hook.on:
                return original(*args, **kwargs)
            timeline, token = self._context.timeline, None
            try:
                if self._context.info.world_size > 1:
                    token = timeline.begin_call(self.last_operation)
            except Exception as error:
                self._hook.fail(error)
            try:
                return original(*args, **kwargs)
            finally:
                try:
                    if (device := timeline.clock.device) is not None and timeline.is_training_flow():
                        self._note_stream(device)
                        if device.in_flight is not None:
                            device.in_flight.remove(args[0])
                    if token is not None:
                        timeline.end_call(token)
                except Exception as error:
                    self._hook.fail(error)

        self._hook.replace(dist.Work, "wait", wait, NativeOnly)

    def _check_all_reduce(self, args: tuple[Any, ...], size: int) -> None:
        """The checks look for a large all-reduce outside the backward pass. They needn't see smaller ones after it."""
        if get_ident() == self._context.timeline.thread and torch._C._current_graph_task_id() == -1:
            self._context.checks.see_all_reduce(args)
            first = args[1][0] if isinstance(args[1], list | tuple) else args[1]
            self._checked_bytes = size if first.is_floating_point() else self._checked_bytes

    def forget_all_reduces(self) -> None:
        self._checked_bytes = 0

    def _see_exchange(self, index: int, args: tuple[Any, ...]) -> None:
        context = self._context
        if not context.timeline.is_training_flow():
            return
        if index == _ALL_TO_ALL:
            context.checks.see_all_to_all()
            return
        if args[1:] and args[1] and args[1][0].is_cpu:
            context.groups.distrust(args[0])
        if not context.timeline.steps:
            context.topology.see_transfer(OPERATIONS[index])

    def _begin(self, device: DeviceClock, index: int, is_async: bool | None) -> Any:
        """Only a launch that can keep the compute stream waiting is worth two CUDA events."""
        timeline = self._context.timeline
        if not timeline.is_training_flow():
            return None
        if device.in_flight is None:  # Otherwise this is the last chance for an event.
            is_aside = self._note_stream(device)
            if is_async is not None and index != _BARRIER and (is_async or is_aside):
                return _UNTIMED if timeline.begin_launch(index) else None
        return timeline.begin_call(index)

    def _end(self, device: DeviceClock, token: Any, work: object) -> None:
        """`work` is the result of a call that isn't synchronous. Older releases of torch return one from any call."""
        timeline = self._context.timeline
        if device.in_flight is not None and timeline.is_training_flow():
            self._note_stream(device)
            if isinstance(work, dist.Work):
                device.in_flight.add(work)
        if token is _UNTIMED:
            timeline.slot.live[Live.OPERATION] = 0
        elif token is not None:
            timeline.end_call(token)

    def _note_stream(self, device: DeviceClock) -> bool:
        """Note that the current stream waits for a collective, and return whether it is a side stream."""
        if (stream := cuda.current_stream(device.index)) == device.stream or cuda.is_capturing():
            return False
        self.side_streams.add(stream)
        if device.in_flight is not None:
            device.in_flight.add_untracked()
        return True
