"""Advice: what would make a job faster, and by how much. It is a prediction, and never a finding."""

from dataclasses import dataclass
from enum import Enum

from rankwatch.base.frames import Frame

MIN_SPEEDUP_RATIO = 1.05  # A smaller gain is within the noise between two runs, so it is left out.


@dataclass(frozen=True, kw_only=True)
class Advice:
    """One change to the job."""

    kind: str  # The name of its file in `advice/kinds/`, such as `input`.
    speedup_ratio: float  # The predicted throughput after this one change, over the throughput now.
    ranks: tuple[int, ...] = ()  # The ranks that lose the time. Empty if all do alike.
    where: Frame | None = None  # The user's line.
    source: str = ""  # The text of that line.
    summary: str  # Where the time goes, in a sentence or two.
    change: str  # Code to paste. It may have several lines.


class Verdict(str, Enum):
    ADVICE = "advice"  # There is at least one entry.
    NOTHING_TO_GAIN = "nothing_to_gain"
    TOO_SHORT = "too_short"


@dataclass(frozen=True, kw_only=True)
class AdviceReport:
    """All the advice for a job."""

    advice: tuple[Advice, ...] = ()  # Best first.
    verdict: Verdict = Verdict.TOO_SHORT
    combined_speedup_ratio: float | None = None  # With all the changes: 1 if there are none, and None if too short.
    steps: int = 0  # The steps that were judged, which leave out the first and those that were profiled.
    seconds: float = 0.0  # The time of those steps, with their pauses.
    missing: tuple[str, ...] = ()  # What couldn't be judged and why, each as a whole sentence.
