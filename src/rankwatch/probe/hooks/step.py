"""Implements `rankwatch.step` and `rankwatch.count`, by which a script ends a step or states its size."""

import math
from contextlib import suppress
from typing import Any

import torch

from rankwatch.probe import cuda
from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook
from rankwatch.schema.settings import MAX_NAME_LENGTH


def install(context: HookContext, hook: Hook) -> None:
    def step(samples: Any, tokens: Any) -> None:
        if not cuda.is_capturing():
            context.join()
            if context.timeline.on_training is not None:
                context.timeline.on_training()
            count(samples, tokens)
            context.timeline.end_step_by_hand()

    def count(samples: Any, tokens: Any) -> None:
        context.timeline.state_size(_amount(context, "samples", samples), _amount(context, "tokens", tokens))

    context.script_calls.step = hook.guarded(step)
    context.script_calls.count = hook.guarded(count)


def _amount(context: HookContext, name: str, value: Any) -> float | None:
    """The value as a number, or None if it wasn't given. A bad value is also None, with one warning."""
    if value is None:
        return None
    if isinstance(value, torch.Tensor) and (value.device.type != "cpu" or value.numel() != 1):
        problem = "a tensor that holds many values, or that only a synchronisation could read"
    else:
        with suppress(TypeError, ValueError, OverflowError):  # As for a NumPy array, or an integer beyond any float.
            if hasattr(value, "__float__") and 0 <= (amount := float(value)) < math.inf:
                return amount
        problem = repr(value)[:MAX_NAME_LENGTH]
    context.say_once(f"bad-{name}", f"ignoring {name}=, which must be a number of 0 or more, not {problem}.")
    return None
