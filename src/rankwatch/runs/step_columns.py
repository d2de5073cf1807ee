"""Converts a table of steps between two lists of columns, by name.

A run folder keeps the columns of the release that created it, which may be older or newer than this one.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from rankwatch.schema.phases import STEP_PHASES, Phase
from rankwatch.state.window import Floats

Columns = tuple[str, ...]

_PHASE_NAMES = frozenset(phase.value for phase in STEP_PHASES)


@dataclass(frozen=True)
class _Plan:
    sources: list[int]  # For each target column, an index into the source's columns followed by `zero` and `unknown`.
    timed_by: int  # A source column that is NaN in the rows whose phases weren't timed.
    dropped_phases: list[int]  # Source columns that are added to the target's `other`.


def convert(table: Floats, source: Columns, target: Columns) -> Floats:
    """Return a table of rank by `source` as a table of rank by `target`.

    A phase that `source` lacks is zero, except in a row whose phases weren't timed. Any other missing column is NaN.
    A phase that `target` lacks is counted as `other`, so that the phases still add up to the step.
    """
    if source == target:
        return table
    plan = _plan(source, target)
    padded = np.full((len(table), len(source) + 2), np.nan, "<f4")
    padded[:, :-2] = table
    padded[~np.isnan(table[:, plan.timed_by]), -2] = 0
    converted = padded.take(plan.sources, axis=1)
    if plan.dropped_phases:
        converted[:, target.index(Phase.OTHER.value)] += table[:, plan.dropped_phases].sum(axis=1)
    return converted


@lru_cache(maxsize=16)  # A command reads two runs at most.
def _plan(source: Columns, target: Columns) -> _Plan:
    zero, unknown = len(source), len(source) + 1
    phases = [index for index, name in enumerate(source) if name in _PHASE_NAMES]
    return _Plan(
        sources=[source.index(n) if n in source else zero if n in _PHASE_NAMES else unknown for n in target],
        timed_by=phases[0] if phases else source.index("seconds"),
        dropped_phases=[index for index in phases if source[index] not in target and Phase.OTHER.value in target],
    )
