"""Reduces a trace to how its GPU spent the time, so that the traces of many ranks fit in memory together."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rankwatch.schema.traces import Trace

Seconds = NDArray[np.float64]
Spans = NDArray[np.float64]  # A row for each span, with its start and its end.


@dataclass(frozen=True, kw_only=True)
class Collectives:
    """One rank's NCCL kernels of one operation in one process group, in order."""

    starts: Seconds
    seconds: Seconds
    exposed_seconds: Seconds  # The part of each during which no other kernel ran.


@dataclass(frozen=True, kw_only=True)
class Timeline:
    rank: int | None
    world_size: int | None
    began_at: float  # On the rank's own clock.
    steps: int
    seconds: float = 0.0  # From the GPU's first work to its last. 0 if the trace has no kernel.
    communication_seconds: float = 0.0
    overlapped_seconds: float = 0.0
    compute_seconds: float = 0.0
    idle_seconds: float = 0.0
    kernel_seconds: float = 0.0  # The sum of NCCL's kernels, which is more than their time if some run at once.
    collectives: dict[tuple[str, str], Collectives]
    idle_for_batches: Seconds  # For each wait for a `DataLoader`.
    idle_after_syncs: Seconds  # For each time that the host let the GPU run dry, apart from those waits.


def timeline_of(trace: Trace) -> Timeline:
    given = (trace.communication, trace.computation, trace.copies, trace.host_syncs, trace.fetches)
    origin = min((spans[0] for spans in given if len(spans)), default=0.0)
    kernels, compute, copies, syncs, fetches = (_spans(each, origin) for each in given)
    compute, communication, syncs, fetches = map(_union, (compute, kernels, syncs, fetches))
    has_kernels = len(compute) + len(communication) > 0
    busy = _union(np.concatenate([compute, communication, copies])) if has_kernels else compute
    idle = np.column_stack([busy[:-1, 1], busy[1:, 0]])
    for_batches = _inside(idle, fetches)
    # A sync returns when the GPU has run dry, so the gap begins while the host is still in it.
    after_sync = (np.searchsorted(syncs.ravel(), idle[:, 0], side="right") % 2).astype(bool)
    return Timeline(
        rank=trace.rank,
        world_size=trace.world_size,
        began_at=origin,
        steps=len(trace.steps) // 2,
        seconds=float(busy[-1, 1] - busy[0, 0]) if has_kernels else 0.0,
        communication_seconds=float(_lengths(communication).sum()),
        overlapped_seconds=float(_inside(communication, compute).sum()),
        compute_seconds=float(_lengths(compute).sum()),
        idle_seconds=float(_lengths(idle).sum()),
        kernel_seconds=float(_lengths(kernels).sum()),
        collectives=_by_operation(trace.collectives, kernels, compute),
        idle_for_batches=_inside(fetches, idle),
        idle_after_syncs=(_lengths(idle) - for_batches)[after_sync],
    )


def _by_operation(
    keys: Sequence[tuple[str, str] | None], kernels: Spans, compute: Spans
) -> dict[tuple[str, str], Collectives]:
    indices: dict[tuple[str, str], list[int]] = {}
    for index in np.argsort(kernels[:, 0], kind="stable").tolist():
        if (key := keys[index]) is not None:
            indices.setdefault(key, []).append(index)
    seconds = _lengths(kernels)
    exposed = seconds - _inside(kernels, compute)
    return {
        key: Collectives(starts=kernels[own, 0], seconds=seconds[own], exposed_seconds=exposed[own])
        for key, own in indices.items()
    }


def _spans(microseconds: Sequence[float], origin: float) -> Spans:
    return (np.asarray(microseconds, np.float64).reshape(-1, 2) - origin) / 1e6


def _lengths(spans: Spans) -> Seconds:
    return spans[:, 1] - spans[:, 0]


def _union(spans: Spans) -> Spans:
    """The same times as sorted spans that don't overlap."""
    if not len(spans):
        return spans
    order = np.argsort(spans[:, 0])
    starts, ends = spans[order, 0], np.maximum.accumulate(spans[order, 1])
    is_first = np.append(True, starts[1:] > ends[:-1])
    return np.column_stack([starts[is_first], ends[np.append(is_first[1:], True)]])


def _inside(spans: Spans, union: Spans) -> Seconds:
    """How much of each span lies within a union of others."""
    if not len(union):
        return np.zeros(len(spans))
    covered = np.repeat(np.append(0.0, np.cumsum(_lengths(union))), 2)[1:-1]  # Up to each of the union's edges.
    return _lengths(np.interp(spans.ravel(), union.ravel(), covered).reshape(-1, 2))
