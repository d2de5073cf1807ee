"""Chooses a plan by estimated memory, and then measures its peak in a run on fake tensors."""

import warnings
from collections.abc import Callable
from functools import cache
from numbers import Real
from typing import Any

import torch
from torch import nn

from rankwatch.base.text import printable, size
from rankwatch.planning.blocks import Segment, unwrap
from rankwatch.planning.chain import Usage, chains
from rankwatch.planning.errors import PlanError, layer
from rankwatch.planning.fakes import make_fakes
from rankwatch.planning.plan import Plan
from rankwatch.planning.search import Choice, best_choices
from rankwatch.planning.trace import Trace, peak_bytes, record

_WORTHWHILE = 0.98  # A plan must be 2% better to win. Less is within the estimate's error, and not worth more blocks.
_AS_LOW = 0.998  # Peaks this close count as equal, so that no block is recomputed just to save a few index tensors.
_TRIES = 6  # The most fake runs to meet a budget. Each corrects the estimate, so one or two are usually enough.
_SHOWN_RATIOS = (0.25, 0.5, 0.75)

Measure = Callable[[tuple[Segment, ...]], int]


def make_plan(given: object, args: tuple[Any, ...], kwargs: dict[str, Any], budget: float | None) -> Plan:
    model = unwrap(given)
    if budget is not None and (isinstance(budget, bool) or not isinstance(budget, Real) or not float(budget) >= 0):
        raise PlanError(f"budget must be a number of bytes, such as 8 * 2**30, not {budget!r}")
    with torch.inference_mode(False), torch.enable_grad():
        fakes = make_fakes(model, args, kwargs)
        usage = Usage(record(fakes.fresh()))

        @cache
        def measure(segments: tuple[Segment, ...]) -> int:
            return peak_bytes(fakes.fresh(), segments) if segments else usage.peak_bytes

        by_chain = [best_choices(links) for links in chains(usage)]
        nothing = Choice(usage.peak_bytes, 0, ())
        if budget is None:
            chosen = _least_memory(nothing, by_chain, measure)
        else:
            chosen = _least_work(nothing, by_chain, measure, budget)
        planned_bytes = measure(chosen.segments)

    work = float(usage.work_before[-1]) or 1.0
    weights = list(model.parameters())
    plan = Plan(
        baseline_bytes=usage.peak_bytes,
        planned_bytes=planned_bytes,
        recompute_ratio=chosen.work / work,
        segments=chosen.segments,
        budget=budget,
        weight_bytes=sum(weight.nbytes for weight in weights),
        gradient_bytes=sum(weight.nbytes for weight in weights if weight.requires_grad),
        alternatives=_alternatives(nothing, by_chain, work),
        model_name=type(model).__name__,
        is_training=model.training,
        has_cache=usage.trace.has_cache,
        unmeasured_layers=_recurrent_layers(model, usage.trace),
    )
    if plan.warning:  # A script may apply the plan and never print it.
        warnings.warn(printable(plan.warning), stacklevel=3)
    return plan


def _recurrent_layers(model: nn.Module, trace: Trace) -> tuple[str, ...]:
    """The RNNs, GRUs and LSTMs that ran. cuDNN and oneDNN keep a workspace for them, which is empty on fake tensors."""
    ran = ((name, module) for name, module in model.named_modules() if name in trace.turns)
    return tuple(layer(name, type(module).__name__) for name, module in ran if isinstance(module, nn.RNNBase))


def _least_memory(nothing: Choice, by_chain: list[list[Choice]], measure: Measure) -> Choice:
    """The choice with the lowest measured peak."""
    best = nothing
    lowest = [
        next(choice for choice in choices if choice.estimated_bytes * _AS_LOW <= choices[-1].estimated_bytes)
        for choices in by_chain
    ]
    # Try the lowest estimate first, so that few need a run. Among similar ones, prefer the larger blocks.
    for _, choice in sorted(enumerate(lowest), key=lambda pair: pair[1].estimated_bytes / _WORTHWHILE ** pair[0]):
        to_beat = measure(best.segments) * _WORTHWHILE
        if choice.estimated_bytes < to_beat and measure(choice.segments) < to_beat:
            best = choice
    return best


def _least_work(nothing: Choice, by_chain: list[list[Choice]], measure: Measure, budget: float) -> Choice:
    """The choice that recomputes the least and fits the budget. Raises `PlanError` if none fits."""
    if nothing.estimated_bytes <= budget:
        return nothing
    best = _least_memory(nothing, by_chain, measure)
    if (least_bytes := measure(best.segments)) > budget:
        raise PlanError(
            f"a budget of {size(budget)} can't be met: the least is {size(least_bytes)} ({least_bytes} bytes), "
            f"against {size(nothing.estimated_bytes)} with nothing recomputed",
            least_bytes,
        )
    errors = [0] * len(by_chain)
    for _ in range(_TRIES):
        hopeful = [
            (choice.work / _WORTHWHILE**level, level, choice)
            for level, choices in enumerate(by_chain)
            for choice in choices
            if choice.estimated_bytes + errors[level] <= budget and choice.work < best.work * _WORTHWHILE
        ]
        if not hopeful:
            break
        _, level, choice = min(hopeful, key=lambda entry: entry[:2])
        errors[level] = measure(choice.segments) - choice.estimated_bytes
        if measure(choice.segments) <= budget:
            best = choice
    return best


def _alternatives(nothing: Choice, by_chain: list[list[Choice]], work: float) -> tuple[tuple[float, int], ...]:
    """The lowest estimated peak for a few amounts of recomputation, as (ratio, bytes), for the printed plan."""
    choices = [choice for choices in by_chain for choice in choices]
    shown = [nothing]
    for ratio in (*_SHOWN_RATIOS, 1.0):
        best = min((c for c in choices if c.work <= ratio * work), key=lambda c: (c.estimated_bytes, c.work))
        if best.estimated_bytes < shown[-1].estimated_bytes * _WORTHWHILE:
            shown.append(best)
    return tuple((choice.work / work, choice.estimated_bytes) for choice in shown[1:])
