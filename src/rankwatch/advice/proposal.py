"""A kind's proposal, and the arithmetic that turns proposals into a predicted gain."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rankwatch.base.frames import Frame
from rankwatch.state.critical_path import COMPUTE, PARTS, CriticalPath, Part

MAX_SPEEDUP_RATIO = 100.0  # Some time always remains, however little of it was measured.


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """A change to the job, and the time that it would remove. `speedup_ratio` works out what that gains."""

    removes: Mapping[Part, float] = field(default_factory=dict)  # The share of each part that goes, on every rank.
    removes_transfer: float = 0.0  # The share of the transfer time that goes.
    evens_out: bool = False  # Every rank's compute becomes the mean rank's.
    ranks: tuple[int, ...] = ()
    where: Frame | None = None
    summary: str
    change: str


def speedup_ratio(path: CriticalPath, proposals: Sequence[Proposal]) -> float:
    """The run's time, divided by its time with all these changes.

    Time counts only if it is on the critical path: work that a rank does while a busier one works too costs nothing.
    No part can lose more than all its time, however many proposals remove it.
    """
    totals = [path.part(part) for part in PARTS]
    kept = np.array([max(1 - sum(each.removes.get(part, 0.0) for each in proposals), 0.0) for part in PARTS])
    before = np.array([part.contenders for part in totals])
    after = before * kept[:, None]
    if any(each.evens_out for each in proposals):
        after[COMPUTE] = (np.array([part.mean_seconds for part in totals]) * kept)[COMPUTE, None]
    saved = float(before.sum(axis=0).max() - after.sum(axis=0).max())
    saved += path.transfer_seconds * min(sum(each.removes_transfer for each in proposals), 1.0)
    return path.seconds / max(path.seconds - max(saved, 0.0), path.seconds / MAX_SPEEDUP_RATIO)
