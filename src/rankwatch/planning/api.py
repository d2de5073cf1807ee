"""The functions that a script calls. Torch is imported only when one is called."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch.nn import Module

    from rankwatch.planning.plan import Plan
    from rankwatch.planning.timing import Benchmark


def plan_recompute(model: Module, /, *inputs: Any, budget: float | None = None, **keywords: Any) -> Plan:
    """Choose which activations of `model(*inputs, **keywords)` to recompute in the backward pass.

    With no `budget` the plan takes the least memory. With one, in bytes of activations, it recomputes the least
    that fits. The model is unchanged until `plan.apply(model)`. Raises `PlanError`.
    """
    from rankwatch.planning.planner import make_plan

    return make_plan(model, inputs, keywords, budget)


def benchmark(
    step: Callable[[Any], object],
    loader: Iterable[Any],
    *,
    steps: int = 50,
    warmup: int = 5,
    samples: Callable[[Any], int] | None = None,
    replicas: int | None = None,
) -> Benchmark:
    """Time `step(batch)` on one fixed batch, and then fed by `loader`. In a process group, every rank calls it.

    `samples(batch)` gives a batch's size where its shapes don't. `replicas` is the number of ranks that get
    different batches: by default what the loader's sampler says, or else all of them.
    """
    from rankwatch.planning.timing import compare_feeds

    return compare_feeds(step, loader, steps, warmup, samples, replicas)
