"""The interface of a detector. Every module under `detectors/` that defines `DETECTOR` is found and run."""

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
    # Takes the job and all open findings, and returns the findings that hold now. `[]` resolves its open ones.
    detect: Callable[[Job, Sequence[Finding]], list[Finding] | Undecided]
    # Run on every tick, even in a job of thousands of ranks, where other detectors take turns. A detector that sets
    # this must not loop over every rank of a healthy job.
    every_tick: bool = False
    # How long a finding stays open after it last held. This keeps a fault that comes and goes in one finding.
    clear_after_seconds: float = 0.0
    # If true, two causes on the same ranks are two findings. Otherwise they are one finding whose cause changes.
    one_for_each_cause: bool = False
    # Takes one of this detector's findings and the current findings of all detectors. Returns whether another one
    # already reports the same fault, in which case this one is dropped.
    is_explained: Callable[[Finding, Sequence[Finding]], bool] | None = None

    @property
    def name(self) -> str:
        return next(kind.value for kind in Kind if kind in self.kinds)
