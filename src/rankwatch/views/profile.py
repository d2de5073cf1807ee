"""Turns a profile into rows with the columns of torch's profiler table, for the route and for `--json`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

import msgspec

from rankwatch.base.text import duration, encodable
from rankwatch.schema.profile import Capture, Difference, Layer, RowKind, SavedProfile


class Row(msgspec.Struct, frozen=True, kw_only=True, rename={"pass_": "pass"}):
    """One layer's totals over all profiled steps. The CUDA columns are None if no kernel was seen."""

    rank: int
    name: str
    pass_: Literal["forward", "backward"]
    kind: RowKind
    depth: int
    self_cpu_ratio: float | None
    self_cpu_seconds: float
    cpu_total_ratio: float | None
    cpu_total_seconds: float
    cpu_avg_seconds: float | None
    self_cuda_seconds: float | None
    self_cuda_ratio: float | None
    cuda_total_seconds: float | None
    cuda_avg_seconds: float | None
    cpu_memory_bytes: int
    self_cpu_memory_bytes: int
    cuda_memory_bytes: int | None
    self_cuda_memory_bytes: int | None
    calls: int


class Window(msgspec.Struct, frozen=True):
    rank: int
    first_step: int
    steps: int


class Table(msgspec.Struct, frozen=True, kw_only=True):
    state: Literal["none", "pending", "ready"]
    id: int | None = None
    windows: tuple[Window, ...] = ()
    differences: tuple[Difference, ...] = ()
    verdicts: tuple[str, ...] = ()  # A sentence for each difference.
    notes: tuple[str, ...] = ()
    trace: str | None = None
    waiting: str | None = None  # What a pending request waits for.
    expires_in_seconds: float | None = None  # Set while it waits because the job makes no step.
    rows: tuple[Row, ...] = ()


def table_of(profile: SavedProfile, folder: str | None, *, unfold: bool = False) -> Table:
    return Table(
        state="ready" if profile.captures else "none",
        id=profile.id,
        windows=tuple(Window(capture.rank, capture.first_step, capture.steps) for capture in profile.captures),
        differences=profile.differences,
        verdicts=tuple(map(verdict, profile.differences)),
        notes=profile.notes,
        trace=encodable(f"{folder}/{profile.trace}") if folder and profile.trace else None,
        rows=tuple(row for capture in profile.captures for row in _rows(capture, unfold)),
    )


def verdict(difference: Difference) -> str:
    where = "spread over many layers"
    if difference.name is not None:
        numbered = difference.name[:1] in "*0123456789"  # As in a bare `Sequential`.
        where = f"in {'layer ' * numbered}{difference.name}" + ", backward" * difference.backward
    return (
        f"rank {difference.rank} spends {duration(difference.seconds - difference.peer_seconds)} more "
        f"{'of GPU time ' * difference.on_gpu}a step than its peers, {where} "
        f"({duration(difference.seconds)} against {duration(difference.peer_seconds)})"
    )


def _folded(layers: tuple[Layer, ...]) -> list[Layer]:
    """Sum the repeats of each block into one row, with each forward row followed by its backward row."""
    rows: dict[tuple[RowKind, str, bool], Layer] = {}
    for layer in layers:
        key = layer.kind, layer.folded, layer.backward
        if (row := rows.get(key)) is None:
            rows[key] = replace(layer, name=layer.folded)
        else:
            rows[key] = replace(
                row, calls=row.calls + layer.calls, total=row.total + layer.total, own=row.own + layer.own
            )
    places = {place: index for index, place in enumerate(dict.fromkeys(key[:2] for key in rows))}
    return [rows[key] for key in sorted(rows, key=lambda key: (places[key[:2]], key[2]))]


def _rows(capture: Capture, unfold: bool) -> Iterator[Row]:
    cpu = sum(layer.own.cpu_seconds for layer in capture.layers)
    cuda = sum(layer.own.cuda_seconds for layer in capture.layers)
    on_gpu = capture.on_gpu
    for layer in capture.layers if unfold else _folded(capture.layers):
        own, total = layer.own, layer.total
        yield Row(
            rank=capture.rank,
            name=layer.name,
            pass_="backward" if layer.backward else "forward",
            kind=layer.kind,
            depth=layer.depth,
            self_cpu_ratio=_over(own.cpu_seconds, cpu),
            self_cpu_seconds=own.cpu_seconds,
            cpu_total_ratio=_over(total.cpu_seconds, cpu),
            cpu_total_seconds=total.cpu_seconds,
            cpu_avg_seconds=_over(total.cpu_seconds, layer.calls),
            self_cuda_seconds=own.cuda_seconds if on_gpu else None,
            self_cuda_ratio=_over(own.cuda_seconds, cuda),
            cuda_total_seconds=total.cuda_seconds if on_gpu else None,
            cuda_avg_seconds=_over(total.cuda_seconds, layer.calls) if on_gpu else None,
            cpu_memory_bytes=total.cpu_bytes,
            self_cpu_memory_bytes=own.cpu_bytes,
            cuda_memory_bytes=total.cuda_bytes if on_gpu else None,
            self_cuda_memory_bytes=own.cuda_bytes if on_gpu else None,
            calls=layer.calls,
        )


def _over(amount: float, whole: float) -> float | None:
    return amount / whole if whole else None
