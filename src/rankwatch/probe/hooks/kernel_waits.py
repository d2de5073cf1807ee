"""Handles libraries whose kernels wait for other ranks without a process group: DeepEP and symmetric memory.

Unseen, that waiting would count as work, and the ranks that wait for a straggler would look as slow as it is.
"""

import sys
from types import ModuleType
from typing import Any

import torch

from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook
from rankwatch.probe.timing.timeline import Resume
from rankwatch.schema.phases import OPERATIONS
from rankwatch.schema.rank import BlindSpot

# DeepEP's classes and their methods that exchange tokens. Each release has only some of them.
_BUFFERS = ("Buffer", "ElasticBuffer", "HybridEPBuffer")
_EXCHANGES = (
    "dispatch",
    "combine",
    "low_latency_dispatch",
    "low_latency_combine",
    "dispatch_with_permute",
    "combine_with_unpermute",
)
_ALL_TO_ALL = OPERATIONS.index("all_to_all")


def install(context: HookContext, hook: Hook) -> None:
    def before_exchange(_args: object, kwargs: dict[str, Any]) -> Resume | None:
        if kwargs.get("return_recv_hook"):  # The wait is in a native function that the script calls later.
            context.report_blind_spot(BlindSpot.KERNEL_WAITS)
        context.checks.see_all_to_all()
        return context.timeline.begin_wait(_ALL_TO_ALL)

    def after_exchange(resume: Resume, result: object) -> None:
        device = context.timeline.clock.device
        if device is not None and device.in_flight is not None and isinstance(result, tuple):
            for item in result:
                if type(item).__name__ == "EventOverlap" and item.event is not None:  # The exchange is asynchronous.
                    device.in_flight.add(item)
        context.timeline.end_wait(resume)

    def before_join(args: tuple[Any, ...], _kwargs: object) -> tuple[Resume, object] | None:
        resume = context.timeline.begin_wait(_ALL_TO_ALL)
        return resume and (resume, args[0])

    def after_join(token: tuple[Resume, object], _result: object) -> None:
        device = context.timeline.clock.device
        if device is not None and device.in_flight is not None:
            device.in_flight.remove(token[1])
        context.timeline.end_wait(token[0])

    def wrap_deep_ep(deep_ep: ModuleType) -> None:
        """The compute stream waits for an exchange in the call itself, or later in the `EventOverlap` it returns."""
        for buffer in (getattr(deep_ep, name, None) for name in _BUFFERS):
            for method in _EXCHANGES:
                if hasattr(buffer, method):
                    hook.bracket(buffer, method, before_exchange, after_exchange)
        for method in ("current_stream_wait", "__exit__"):
            if hasattr(getattr(deep_ep, "EventOverlap", None), method):
                hook.bracket(deep_ep.EventOverlap, method, before_join, after_join)

    def before_rendezvous(_args: object, _kwargs: object) -> None:
        """Symmetric memory can't be timed: its barriers run on several streams, and inside kernels that also compute.

        FSDP only uses it for the buffers of ordinary collectives. Frame 1 is the guard's wrapper, frame 2 torch's
        public function, and frame 3 its caller.
        """
        caller = sys._getframe(2).f_back
        if caller is None or not caller.f_globals.get("__name__", "").startswith("torch.distributed.fsdp."):
            context.report_blind_spot(BlindSpot.KERNEL_WAITS)

    context.when_imported("deep_ep", hook, wrap_deep_ep)
    if memory := getattr(getattr(torch._C, "_distributed_c10d", None), "_SymmetricMemory", None):
        hook.bracket(memory, "rendezvous", before_rendezvous, None, lambda wrapper, _: staticmethod(wrapper))
