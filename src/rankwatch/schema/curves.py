"""The history of the job's figures: as agents send it, and as the run folder keeps it in figures.json."""

from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

from rankwatch.schema.message import Message


class NodePoint(Message, frozen=True, array_like=True):
    """One figure in one step, over those of a node's ranks that have it. Every value is finite."""

    name: str
    step: int  # As the ranks count it, from the start of their processes.
    age_seconds: float
    mean: float
    lowest: float
    highest: float
    ranks: int


class Point(Message, frozen=True, array_like=True):
    """One figure over all ranks, in one step or as the mean of several. Steps are counted as in the step log."""

    first_step: int
    step: int
    time: float  # Unix time.
    mean: float
    lowest: float  # In a single step, the lowest rank's value. Over several steps, the mean of those.
    highest: float
    count: Annotated[int, Meta(ge=1)]  # How many ranks' values it stands for, over all its steps.


@dataclass(frozen=True)
class SavedFigures:
    """Keyed by `loss`, `gradient_norm`, or `value/NAME` for a logged value."""

    curves: dict[str, list[Point]] = field(default_factory=dict)
    by_rank: dict[str, dict[int, float | None]] = field(default_factory=dict)  # The latest. None if it isn't finite.
