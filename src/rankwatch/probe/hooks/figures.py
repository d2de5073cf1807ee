"""Implements `rankwatch.log`, and finds the loss scale and the gradient norm where the script computes them."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils import clip_grad

from rankwatch.probe.context import HookContext
from rankwatch.probe.figures.figures import Figures
from rankwatch.probe.guard import RAISED, Hook


def install(context: HookContext, hook: Hook) -> None:
    hooks = _Figures(context, hook)
    context.on_fork.append(hooks.start)
    context.on_close.append(hook.guarded(lambda _failed: hooks.figures.poll()))

    def later(module: str, owner: str, method: str, *callbacks: Callable[..., Any]) -> None:
        name = f"torch.distributed.{module}"
        context.when_imported(name, hook, lambda found: hook.bracket(getattr(found, owner), method, *callbacks))

    hook.bracket(torch.amp.GradScaler, "scale", hooks.before_scale)
    hook.bracket(torch.amp.GradScaler, "update", hooks.before_update)
    later("fsdp.sharded_grad_scaler", "ShardedGradScaler", "scale", hooks.before_scale)
    later("fsdp.sharded_grad_scaler", "ShardedGradScaler", "update", hooks.before_update)
    later("pipelining.schedules", "_PipelineSchedule", "_compute_loss", _always, hooks.after_pipeline_loss)
    # `clip_grad_norm_` calls the inner function, even if the script imported it before `init()`.
    hook.bracket(clip_grad, "_clip_grads_with_norm_", hooks.before_clipping)
    hook.bracket(torch.nn.utils, "clip_grads_with_norm_", hooks.before_clipping)
    hook.bracket(torch.nn.utils, "get_total_norm", hooks.before_total_norm, hooks.after_norm)
    later("fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel", "clip_grad_norm_", _always, hooks.after_norm)


def _always(_args: object, _kwargs: object) -> bool:
    return True


class _Figures:
    def __init__(self, context: HookContext, hook: Hook) -> None:
        self._context, self._hook = context, hook
        self.start()

    def start(self) -> None:
        """It is called again after a fork, which replaces the timeline."""
        context, guarded = self._context, self._hook.guarded
        self._parents = getattr(self, "figures", None)  # Freeing its CUDA events in a forked child would be an error.
        self.figures = figures = Figures(context)
        context.timeline.on_loss, context.timeline.on_figures = guarded(figures.see_backward), guarded(figures.end_step)
        context.script_calls.log = guarded(figures.log)

    def before_scale(self, args: tuple[Any, ...], _kwargs: object) -> None:
        self.figures.see_scaling(args[0])

    def before_update(self, _args: object, _kwargs: object) -> None:
        self.figures.see_scaler_update()

    def after_pipeline_loss(self, _token: object, loss: Any) -> None:
        self.figures.see_pipeline_loss(loss)

    def before_clipping(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.figures.see_norm(args[2] if len(args) > 2 else kwargs.get("total_norm"))

    def before_total_norm(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool | None:
        """Scripts take the norm of their weights with this too. Gradients come after backward, and need no gradient."""
        tensors = args[0] if args else kwargs.get("tensors")
        first = tensors[0] if isinstance(tensors, list | tuple) and tensors else None
        are_gradients = isinstance(first, torch.Tensor) and not first.requires_grad
        return True if are_gradients and self._context.timeline.passed_backward else None

    def after_norm(self, _token: object, norm: Any) -> None:
        if norm is not RAISED:
            self.figures.see_norm(norm)
