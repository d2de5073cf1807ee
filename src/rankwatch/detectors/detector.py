"""What a detector is. A module under `detectors/` that defines `DETECTOR` is found and run."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from enum import Enum
from typing import Final

from rankwatch.schema.finding import Finding, Kind
from rankwatch.state.job import Job


class Undecided(Enum):
    UNDECIDED = "undecided"


UNDECIDED: Final = Undecided.UNDECIDED  # There is too little data to judge, so open findings stay as they are.


@dataclass(frozen=True, kw_only=True, eq=False)
class Detector:
    kinds: Set[Kind]
    # Is given the job and all open findings. Returns the findings that hold now, so `[]` resolves its open ones.
    detect: Callable[[Job, Sequence[Finding]], list[Finding] | Undecided]
    # In a job of thousands of ranks, other detectors take turns. One that sets this must not visit every rank.
    every_tick: bool = False
    # How long a finding stays open after it last held. This keeps a fault that comes and goes in one finding.
    clear_after_seconds: float = 0.0
    # Whether two causes on the same ranks are two findings, and not one whose cause has changed.
    one_for_each_cause: bool = False
    # Is given one of its findings and all that hold now. Returns whether another one already reports the same fault.
    is_explained: Callable[[Finding, Sequence[Finding]], bool] | None = None

    @property
    def name(self) -> str:
        return next(kind.value for kind in Kind if kind in self.kinds)
