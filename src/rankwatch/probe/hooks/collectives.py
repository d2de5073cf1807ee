"""Times waiting for other ranks, wherever it happens outside the end of a backward pass."""

import sys
from typing import Any

import torch
import torch.distributed as dist

from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook
from rankwatch.probe.hooks.collective_calls import UNNAMED, CollectiveCalls
from rankwatch.probe.hooks.disguises import NativeOnly, SameOperator, unless_traced
from rankwatch.probe.timing.device_clock import DeviceClock
from rankwatch.probe.timing.timeline import Resume
from rankwatch.probe.traffic import BY_NAME
from rankwatch.schema.phases import OPERATIONS
from rankwatch.schema.rank import BlindSpot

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


def install(context: HookContext, hook: Hook) -> None:
    if not dist.is_available():
        return
    calls = CollectiveCalls(context, hook)
    waits = _Waits(context, hook, calls)
    # The call itself is timed because NCCL runs a synchronous collective on the current stream, with no Work.
    for operation, methods in _METHODS.items():
        for method in methods:
            if hasattr(dist.ProcessGroup, method):
                calls.wrap_call(dist.ProcessGroup, method, operation, BY_NAME.get(operation), NativeOnly)
    calls.wrap_call(dist.ProcessGroup, "_end_coalescing", None, None, NativeOnly)
    calls.wrap_wait()
    context.on_device_clock.append(hook.guarded(waits.see_device_clock))
    context.chores.append(calls.forget_all_reduces)
    context.background_tasks.append(hook.guarded(lambda: context.groups.refresh()))
    hook.bracket(torch._C.Future, "wait", waits.before_work, waits.after)
    for name in ("wait", "get"):  # Scripts build barriers of their own from these.
        hook.bracket(dist.Store, name, waits.before_work, waits.after, NativeOnly)
    hook.bracket(dist.Work, "is_completed", lambda *_: True, waits.after_poll, NativeOnly)
    hook.bracket(torch._C.Future, "done", lambda *_: True, waits.after_poll)
    # DDP broadcasts its buffers and verifies its parameters from C++, which bypasses the methods above.
    calls.wrap_call(dist, "_broadcast_coalesced", "broadcast", BY_NAME["broadcast"], unless_traced)
    calls.wrap_call(dist, "_verify_params_across_processes", "broadcast", None, unless_traced)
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
    def __init__(self, context: HookContext, hook: Hook, calls: CollectiveCalls) -> None:
        self._context, self._hook, self._calls = context, hook, calls
        self._polled_step = self._misses = self._polling_steps = 0
        self._sees_reducer = False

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
        return (
            self._context.timeline.begin_wait(self._calls.last_operation) if self._context.info.world_size > 1 else None
        )

    def before_group(self, _args: object, _kwargs: object) -> Resume | None:
        self._context.groups.has_news = True
        return self._context.timeline.begin_wait(OPERATIONS.index("init_process_group"))

    def before_tensor(self, _args: object, _kwargs: object) -> Resume | None:
        if torch.compiler.is_compiling():
            return None
        device = self._context.timeline.clock.device
        if device is not None and device.in_flight is not None:
            device.in_flight.add_untracked()  # Functional collectives are launched where no hook sees them.
        return self._context.timeline.begin_wait(UNNAMED)

    def before_stream(self, args: tuple[Any, ...], _kwargs: object) -> Resume | None:
        device = self._context.timeline.clock.device
        if device is None or args[0] != device.stream:
            return None
        # A wait counts if it is torch.distributed's, or is for a stream that communicates. A wait for another stream,
        # as in prefetching, is own work. Frame 1 is the guard's wrapper, and frame 2 its caller.
        is_torchs = sys._getframe(2).f_globals.get("__name__", "").startswith("torch.distributed.")
        if is_torchs or (args[1:] and isinstance(args[1], type(device.stream)) and args[1] in self._calls.side_streams):
            return self._context.timeline.begin_wait(UNNAMED)
        return None

    def before_synchronize(self, args: tuple[Any, ...], _kwargs: object) -> Resume | None:
        device = self._context.timeline.clock.device
        if device is None or args[0] == device.stream or args[0] not in self._calls.side_streams:
            return None
        return self._context.timeline.begin_wait(UNNAMED)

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
