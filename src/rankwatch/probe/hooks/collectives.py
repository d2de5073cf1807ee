"""Times waiting for other ranks, wherever it happens outside the end of a backward pass."""

import sys
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist

from rankwatch.probe import cuda
from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook
from rankwatch.probe.hooks.disguises import NativeOnly, SameOperator, unless_traced
from rankwatch.probe.timing.device_clock import DeviceClock
from rankwatch.probe.timing.timeline import Resume
from rankwatch.probe.traffic import BY_NAME, Collective
from rankwatch.schema.phases import OPERATIONS
from rankwatch.schema.rank import BlindSpot
from rankwatch.schema.slot import Live

# The methods of ProcessGroup for each operation. They vary between releases of torch.
_METHODS = {
    "all_gather": (
        "allgather",
        "allgather_coalesced",
        "_allgather_base",
        "allgather_into_tensor_coalesced",
        "all_gather_single",
        "all_gather_single_coalesced",
    ),
    "all_reduce": ("allreduce", "allreduce_coalesced"),
    "all_to_all": ("alltoall", "alltoall_base", "all_to_all_single"),
    "barrier": ("barrier", "monitored_barrier"),
    "broadcast": ("broadcast",),
    "gather": ("gather", "gather_single"),
    "recv": ("recv", "recv_anysource"),
    "reduce": ("reduce",),
    "reduce_scatter": (
        "reduce_scatter",
        "_reduce_scatter_base",
        "reduce_scatter_tensor_coalesced",
        "reduce_scatter_single",
        "reduce_scatter_single_coalesced",
    ),
    "scatter": ("scatter",),
    "send": ("send",),
}
# A script counts as polling once it has found a collective unfinished this many times in each of this many steps.
# A single check before a `wait` hides no waiting, so it doesn't count.
_POLLS_IN_A_STEP, _POLLING_STEPS = 3, 3
_UNNAMED, _ALL_REDUCE, _ALL_TO_ALL, _BARRIER = map(
    OPERATIONS.index, ("a collective", "all_reduce", "all_to_all", "barrier")
)
_UNTIMED = object()


def install(context: HookContext, hook: Hook) -> None:
    if not dist.is_available():
        return
    waits = _Waits(context, hook)
    # The call itself is timed because NCCL runs a synchronous collective on the current stream, with no Work.
    for operation, methods in _METHODS.items():
        for method in methods:
            if hasattr(dist.ProcessGroup, method):
                waits.wrap_call(dist.ProcessGroup, method, operation, BY_NAME.get(operation), NativeOnly)
    waits.wrap_call(dist.ProcessGroup, "_end_coalescing", None, None, NativeOnly)
    waits.wrap_wait()
    context.on_device_clock.append(hook.guarded(waits.see_device_clock))
    context.chores.append(waits.forget_all_reduces)
    context.background_tasks.append(hook.guarded(lambda: context.groups.refresh()))
    hook.bracket(torch._C.Future, "wait", waits.before_work, waits.after)
    for name in ("wait", "get"):  # Scripts build barriers of their own from these.
        hook.bracket(dist.Store, name, waits.before_work, waits.after, NativeOnly)
    hook.bracket(dist.Work, "is_completed", lambda *_: True, waits.after_poll, NativeOnly)
    hook.bracket(torch._C.Future, "done", lambda *_: True, waits.after_poll)
    # DDP broadcasts its buffers and verifies its parameters from C++, which bypasses the methods above.
    waits.wrap_call(dist, "_broadcast_coalesced", "broadcast", BY_NAME["broadcast"], unless_traced)
    waits.wrap_call(dist, "_verify_params_across_processes", "broadcast", None, unless_traced)
    # DTensor waits in this operator, whether it is eager or compiled.
    wait_tensor = torch.ops._c10d_functional.wait_tensor
    for operator in (wait_tensor, wait_tensor.default):
        hook.bracket(operator, "_op", waits.before_tensor, waits.after, SameOperator)
    # FSDP and DeepSpeed communicate on side streams, and the compute stream or the host waits for those.
    for name in ("wait_event", "wait_stream"):
        hook.bracket(torch.cuda.Stream, name, waits.before_stream, waits.after)
    hook.bracket(torch.cuda.Stream, "synchronize", waits.before_synchronize, waits.after)
    # Making a group waits for its members, and without torchrun so does making the store.
    hook.bracket(dist.distributed_c10d, "_new_process_group_helper", waits.before_group, waits.after)
    if hasattr(dist.ProcessGroup, "split_group"):
        hook.bracket(dist.ProcessGroup, "split_group", waits.before_group, waits.after, NativeOnly)
    hook.bracket(sys.modules["torch.distributed.rendezvous"], "_create_c10d_store", waits.before_group, waits.after)
    hook.bracket(dist.distributed_c10d, "_update_default_pg", lambda args, _: args, waits.after_new_world)


class _Waits:
    def __init__(self, context: HookContext, hook: Hook) -> None:
        self._context, self._hook = context, hook
        self._last_operation = _UNNAMED
        self._checked_bytes = 0  # Of the largest all-reduce that the checks have seen lately.
        self._polled_step = self._misses = self._polling_steps = 0
        self._sees_reducer = False
        self._side_streams: set[Any] = set()  # Those that have run a collective. Torch has a fixed pool of streams.

    def wrap_call(
        self, owner: object, name: str, operation: str | None, collective: Collective | None, disguise: Any
    ) -> None:
        """Count and time a function that launches a collective on the group that is its first argument.

        With no `operation`, it launches those that were called last. A step may make thousands of these calls, so the
        wrapper guards itself, and calls few other functions. The `disguise` must keep it from Dynamo.
        """
        original, index = getattr(owner, name), OPERATIONS.index(operation or "")
        is_exchange = operation in ("send", "recv", "all_to_all")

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
                    ranks = args[0].size() if known is None else known.ranks
                    size = context.traffic.count_call(collective, args, ranks, is_async is not False)
                    if is_exchange:
                        self._see_exchange(index, args)
                    elif size > self._checked_bytes and index == _ALL_REDUCE:
                        self._check_all_reduce(args, size)
                if device is None:
                    token = timeline.begin_call(index or self._last_operation)
                else:
                    token = self._begin_on_device(device, index or self._last_operation, is_async)
            except Exception as error:
                self._hook.fail(error)
                return original(*args, **kwargs)
            try:
                result = original(*args, **kwargs)
                return result
            finally:
                try:
                    if token is not None or timeline.is_training_flow():
                        self._last_operation = index or self._last_operation
                        if device is not None:
                            self._end_on_device(device, token, None if is_async is False else result)
                        elif token is not None:
                            timeline.end_call(token)
                        context.groups.update(args[0])
                except Exception as error:
                    self._hook.fail(error)

        self._hook.replace(owner, name, call, disguise)

    def wrap_wait(self) -> None:
        """Time `Work.wait`, which is called as often as the functions above."""
        original = dist.Work.wait

        def wait(*args: Any, **kwargs: Any) -> Any:
            if not self._hook.on:
                return original(*args, **kwargs)
            timeline, token = self._context.timeline, None
            try:
                if self._context.info.world_size > 1:
                    token = timeline.begin_call(self._last_operation)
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

    def _begin_on_device(self, device: DeviceClock, index: int, is_async: bool | None) -> Any:
        """Only a launch that can keep the compute stream waiting is worth two CUDA events."""
        timeline = self._context.timeline
        if not timeline.is_training_flow():
            return None
        if device.in_flight is None:  # Otherwise this is the last chance for an event.
            is_aside = self._note_stream(device)
            if is_async is not None and index != _BARRIER and (is_async or is_aside):
                return _UNTIMED if timeline.begin_launch(index) else None
        return timeline.begin_call(index)

    def _end_on_device(self, device: DeviceClock, token: Any, work: object) -> None:
        """`work` is the result of a call that isn't synchronous. Older releases of torch return one from any call."""
        timeline = self._context.timeline
        if device.in_flight is not None:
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
        self._side_streams.add(stream)
        if device.in_flight is not None:
            device.in_flight.add_untracked()
        return True

    def see_device_clock(self, device: DeviceClock) -> None:
        if device.in_flight is not None and not self._sees_reducer:
            self._sees_reducer = True
            self._hook.bracket(dist.Reducer, "prepare_for_backward", self._before_reduction)

    def _before_reduction(self, _args: object, _kwargs: object) -> None:
        """DDP's forward pass has ended. Its backward pass will launch collectives from C++, where no hook sees them."""
        timeline = self._context.timeline
        device = timeline.clock.device
        if device is not None and device.in_flight is not None and self._context.info.world_size > 1:
            timeline.resume(timeline.here())  # Records the last event before them.
            device.in_flight.add_untracked()

    def before_work(self, _args: object, _kwargs: object) -> Resume | None:
        return self._context.timeline.begin_wait(self._last_operation) if self._context.info.world_size > 1 else None

    def before_group(self, _args: object, _kwargs: object) -> Resume | None:
        self._context.groups.has_news = True
        return self._context.timeline.begin_wait(OPERATIONS.index("init_process_group"))

    def before_tensor(self, _args: object, _kwargs: object) -> Resume | None:
        if torch.compiler.is_compiling():
            return None
        device = self._context.timeline.clock.device
        if device is not None and device.in_flight is not None:
            device.in_flight.add_untracked()  # Functional collectives are launched where no hook sees them.
        return self._context.timeline.begin_wait(_UNNAMED)

    def before_stream(self, args: tuple[Any, ...], _kwargs: object) -> Resume | None:
        device = self._context.timeline.clock.device
        if device is None or args[0] != device.stream:
            return None
        # A wait counts if it is torch.distributed's, or is for a stream that communicates. A wait for another stream,
        # as in prefetching, is own work. Frame 1 is the guard's wrapper, and frame 2 its caller.
        is_torchs = sys._getframe(2).f_globals.get("__name__", "").startswith("torch.distributed.")
        if is_torchs or (args[1:] and isinstance(args[1], type(device.stream)) and args[1] in self._side_streams):
            return self._context.timeline.begin_wait(_UNNAMED)
        return None

    def before_synchronize(self, args: tuple[Any, ...], _kwargs: object) -> Resume | None:
        device = self._context.timeline.clock.device
        if device is None or args[0] == device.stream or args[0] not in self._side_streams:
            return None
        return self._context.timeline.begin_wait(_UNNAMED)

    def after(self, resume: Resume, _result: object) -> None:
        self._context.timeline.end_wait(resume)

    def after_poll(self, _token: bool, done: object) -> None:
        """Report a script that polls its collectives. The probe can't tell whether it works or waits between polls."""
        timeline = self._context.timeline
        if done is False and self._context.info.world_size > 1 and timeline.is_training_flow():
            self._misses = self._misses + 1 if timeline.steps == self._polled_step else 1
            self._polled_step = timeline.steps
            self._polling_steps += self._misses == _POLLS_IN_A_STEP
            if self._polling_steps == _POLLING_STEPS:
                self._context.report_blind_spot(BlindSpot.POLLING)

    def after_new_world(self, args: tuple[Any, ...], _result: object) -> None:
        """Follow the default process group: it has just been made or, if it is None, destroyed."""
        if args and args[0] is None:
            self._context.timeline.leave_world()
        else:
            self._context.groups.forget()
            self._context.join_world()
