"""Times the backward pass, and the wait for other ranks' gradients at its end.

DDP and FSDP wait in callbacks that autograd runs after the last node, in the order that they were queued. This hook
queues its own callback from the first node. That runs before theirs, and so marks the end of the rank's own work.
"""

from typing import Any

import torch
from torch.autograd import Variable

from rankwatch.probe import cuda
from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook
from rankwatch.probe.timing.buckets import BACKWARD
from rankwatch.probe.timing.timeline import Resume
from rankwatch.schema.phases import OPERATIONS
from rankwatch.schema.rank import BlindSpot

REDUCTION = OPERATIONS.index("gradient reduction")
_PASSES_WITH_NO_STEP = 32  # Scripts make far fewer trial passes than this before they build their optimizer.
# The parameters of the engine's `run_backward`, in order.
_PARAMETERS = (
    "tensors",
    "grad_tensors",
    "keep_graph",
    "create_graph",
    "inputs",
    "allow_unreachable",
    "accumulate_grad",
)

_graph_task = torch._C._current_graph_task_id  # -1 unless this thread is running a part of a backward pass.


class _Engine(torch._C._ImperativeEngine):
    """Torch's handle on the autograd engine, but with room for attributes. The engine's state is not in the handle."""


def install(context: HookContext, hook: Hook) -> None:
    # Every pass enters the engine here: those of `backward` and `grad`, and Megatron's, which calls it directly.
    if not hasattr(Variable._execution_engine, "__dict__"):
        Variable._execution_engine = _Engine()
    hooks = _Backward(context, hook)
    hook.bracket(Variable._execution_engine, "run_backward", hooks.before, hooks.after)
    # An enabled GradScaler calls this method when it first scales a loss.
    hook.bracket(
        torch.amp.GradScaler, "_lazy_init_scale_growth_tracker", lambda *_: context.checks.losses.note_scaler()
    )


class _Backward:
    def __init__(self, context: HookContext, hook: Hook) -> None:
        self._context = context
        self._queue_callback = Variable._execution_engine.queue_callback
        self._on_first_node = hook.guarded(self._queue_own_end)
        self._on_own_end = hook.guarded(self._begin_wait)
        self._resume: Resume | None = None
        self._passes = 0

    def before(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[bool, Any] | None:
        """Returns whether this is the outermost pass and the handle of its node hook, or None to ignore the pass."""
        context = self._context
        is_from_torch = len(args) == 5 and len(kwargs) == 2
        if is_from_torch:
            roots, gradients, _, creates_graph, _ = args
        else:
            kwargs = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
            roots, gradients, _, creates_graph = map(kwargs.get, _PARAMETERS[:4])
        accumulates = kwargs.get("accumulate_grad")
        if not accumulates and (creates_graph or torch.compiler.is_compiling()):
            return None  # A gradient that the loss is built from, or that is being traced, is part of forward.
        timeline = context.timeline
        if timeline.on_training is not None:
            timeline.on_training()
        # On a GPU a nested pass, as for recomputed activations, starts on autograd's thread and not the script's.
        outermost = _graph_task() == -1 and timeline.begin_backward()
        if not outermost and timeline.clock.bucket != BACKWARD:
            return None
        loss: Any = roots[0] if roots else None
        if outermost and accumulates:
            batches = timeline.batches
            if batches.will_sync:
                batches.will_sync = False
                batches.synced_passes += 1
            # Megatron calls the engine directly because it has replaced the root's data with `torch.empty(1)`.
            readable = loss if is_from_torch or not getattr(loss, "ndim", 0) else None
            context.checks.see_backward(readable)
            if timeline.steps + 1 >= timeline.figures_at:
                timeline.on_loss(readable)
        if cuda.is_capturing():
            timeline.captured_backward = True
        if not timeline.steps:
            if outermost and gradients:
                context.topology.see_backward(gradients[0])
            self._count_pass()
        if context.seeks_device and isinstance(loss, torch.Tensor):
            context.note_device(loss)
        # Reentrant checkpointing nests passes, and DDP waits at the end of the one that gave the last gradient.
        node = getattr(loss, "grad_fn", None) if context.info.world_size > 1 else None
        return outermost, node.register_prehook(self._on_first_node) if node is not None else None

    def after(self, token: tuple[bool, Any], _result: object) -> None:
        outermost, handle = token
        timeline = self._context.timeline
        if handle is not None:
            handle.remove()
        if self._resume is not None:
            resume, self._resume = self._resume, None
            timeline.end_wait(resume)
        if outermost:
            self._context.traffic.count_gradients()
            timeline.end_backward()

    def _count_pass(self) -> None:
        """Report a script that runs many backward passes with no torch optimizer, since its steps can't be seen."""
        self._passes += 1
        if self._passes == _PASSES_WITH_NO_STEP and not was_built(torch.optim.Optimizer):
            self._context.report_blind_spot(BlindSpot.NO_STEPS)
            self._context.join()

    def _queue_own_end(self, _gradients: object) -> None:
        self._queue_callback(self._on_own_end)

    def _begin_wait(self) -> None:
        self._context.update_reducing_groups()
        self._resume = self._context.timeline.begin_wait(REDUCTION) or self._resume


def was_built(kind: Any) -> bool:
    """Whether an optimizer of this class or a subclass has been built. Torch then marks the class's `step`."""
    return getattr(kind.step, "hooked", False) or any(map(was_built, kind.__subclasses__()))
