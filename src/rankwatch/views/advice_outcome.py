"""Compares the speedup that one run's advice predicted with what the next run gained, for `rankwatch compare`."""

from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.text import Text

from rankwatch.base.text import printable
from rankwatch.readers.saved_advice import advice_of
from rankwatch.runs.run_folder import Run
from rankwatch.schema.advice import Advice, Verdict
from rankwatch.views.advice import gain, one_line
from rankwatch.views.comparison import Measured

# Tokens come after samples because padding counts as tokens, so a job that drops its padding would look no faster.
UNITS = ("samples", "tokens", "steps")
# Advice counts as taken if less than this share of its gain is left. Doing a thing less often leaves some of it.
LEFT_SHARE = 0.25


@dataclass(frozen=True)
class AdviceOutcome:
    taken: tuple[Advice, ...]  # The first run's advice of the kinds that the second run has little or none of.
    left: tuple[Advice, ...]  # The second run's advice.
    predicted_ratio: float
    measured_ratio: float
    unit: str  # What `measured_ratio` counts.
    doubts: tuple[str, ...]  # Why the two ratios may differ without the prediction being wrong.


def outcome_of(runs: tuple[Run, Run], before: Measured, after: Measured) -> AdviceOutcome | None:
    """The predicted and the measured gain. None if no advice has gone, or if the second run couldn't be judged."""
    first, second = map(advice_of, runs)
    if first is None or second is None or second.verdict is Verdict.TOO_SHORT:
        return None
    left = {entry.kind: entry.speedup_ratio - 1 for entry in second.advice}
    gone = {entry.kind for entry in first.advice if left.get(entry.kind, 0) < LEFT_SHARE * (entry.speedup_ratio - 1)}
    taken = advice_of(runs[0], gone) if gone else None
    if taken is None or taken.combined_speedup_ratio is None:
        return None
    unit = next(unit for unit in UNITS if unit in before.work_per_step and unit in after.work_per_step)
    # The advice's own steps and seconds, so that the prediction and the measurement cover the same time.
    old, new = (run.work_per_step[unit] * own.steps / own.seconds for run, own in ((before, first), (after, second)))
    doubts = [f"Of the second run: {sentence}" for sentence in second.missing if sentence not in first.missing]
    if before.status.world_size != after.status.world_size:
        doubts.append("The runs have different numbers of ranks, which the prediction doesn't include.")
    return AdviceOutcome(taken.advice, second.advice, taken.combined_speedup_ratio, new / old, unit, tuple(doubts))


def render_outcome(outcome: AdviceOutcome) -> RenderableType:
    ratios = f"predicted {gain(outcome.predicted_ratio)}, measured {gain(outcome.measured_ratio)}"
    lines = [f"  measured {outcome.unit}/s from the first step to the last, with pauses"]
    for label, entries in (("gone", outcome.taken), ("left", outcome.left)):
        lines += [f"  {label:<8} {one_line(entry)}" for entry in entries]
    heading = Text(f"Advice that the second run no longer gets: {ratios}.", "bold")
    return Group(heading, *(Text(printable(line)) for line in [*lines, *outcome.doubts]))
