"""`imbalance`: work is spread unevenly, and no one rank is at fault."""

from collections.abc import Sequence

import numpy as np

from rankwatch.base.text import duration, name_ranks
from rankwatch.detectors.detector import UNDECIDED, Detector, Undecided
from rankwatch.detectors.words import cost
from rankwatch.schema.finding import Finding, Kind, Severity, first_of
from rankwatch.schema.phases import OWN_PHASES, Phase
from rankwatch.schema.slot import Column
from rankwatch.state.job import Job
from rankwatch.state.step_times import BLOCKS, StepTimes, blocks, severity_of
from rankwatch.state.window import Floats

MIN_ROWS, MIN_SECONDS, MOST_ROWS = 24, 10.0, 128
# Shares of the step. The slowest of a thousand healthy ranks is some percent behind their mean, and no split of
# layers into stages is exact. With no cause to show, only a large loss is more than noise.
EXPLAINED_SHARE, UNEXPLAINED_SHARE = 0.08, 0.15
STILL_OPEN = 0.6  # Of those.
FOLLOWS_SIZE = 0.6  # The correlation of a rank's time with its batch's size.
PASSES_AGREE = 0.9  # That of forward with backward, which marks uneven lengths even in batches packed to one size.

_ADVICE = {
    "uneven_batches": "Give the ranks equal work in each step: bucket samples by length, or balance packed batches.",
    "gc": "Turn the collector off, and call gc.collect() on all ranks in the same step.",
    "pipeline_stage": "Move layers off the heavy stage. The last one also computes the output layer and the loss.",
    None: "Look for what makes a rank late at random, such as busy CPUs or shared storage.",
}


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding] | Undecided:
    step_times = job.step_times
    before = first_of(Kind.IMBALANCE, open_findings)
    least = step_times.rows_covering(MIN_SECONDS, MIN_ROWS)
    if len(step_times) < least or any(
        f.kind is Kind.STRAGGLER and f.severity is Severity.WARNING for f in open_findings
    ):
        return UNDECIDED
    rows = min(len(step_times), max(least, MOST_ROWS))
    own, seconds = step_times.own[:, -rows:], float(step_times.seconds[-rows:].mean())
    bar = seconds * (STILL_OPEN if before else 1.0)
    if (own.max(axis=0) - own.mean(axis=0)).mean() < EXPLAINED_SHARE * bar:
        return []
    levels = {role: own[members].mean(axis=0) for role, members in step_times.roles.items()}
    stages = [role for role in levels if role.startswith("stage")]
    heavy = max(stages or levels, key=lambda role: levels[role].mean())
    by_stage = levels[heavy] - np.mean([levels[role] for role in stages or [heavy]], axis=0)
    # With each rank's own mean taken out, what is left is who happens to be last.
    by_chance = _deviations(step_times, own)[step_times.roles[heavy]].max(axis=0)
    is_staged = min(_always(by_stage), float(by_stage[-BLOCKS:].mean())) >= EXPLAINED_SHARE * bar
    cause = _cause(step_times, rows) if _always(by_chance) >= EXPLAINED_SHARE * bar else None
    is_uneven = _always(by_chance) >= (EXPLAINED_SHARE if cause else UNEXPLAINED_SHARE) * bar and _rotates(
        step_times, own, heavy
    )
    if not (is_staged or is_uneven) or not job.peer_groups.sees_waiting:
        return []
    staged, uneven = float(by_stage.mean()) * is_staged, float(by_chance.mean()) * is_uneven
    ratio = step_times.ratio(staged + uneven, rows)
    heavy_ranks = tuple(step_times.ranks[step_times.roles[heavy]].tolist())
    phase = _uneven_phase(step_times, rows) if uneven >= staged else _heavy_phase(step_times, rows, heavy)
    cause = cause if uneven >= staged else "pipeline_stage"
    parts = [f"a different rank is last in each step, by {duration(uneven)}"] * is_uneven
    parts += [f"the stage on {name_ranks(heavy_ranks)} takes {duration(staged)} more than the mean"] * is_staged
    return [
        Finding(
            kind=Kind.IMBALANCE,
            severity=severity_of(ratio),
            ranks=heavy_ranks if cause == "pipeline_stage" else (),
            phase=phase,
            cause=cause,
            step=before.step if before else int(step_times.step[-rows]),
            slowdown_ratio=ratio,
            summary=f"{', and '.join(parts)}, which costs {1 - 1 / ratio:.0%} of every step",
            advice=_ADVICE[cause],
            details=(cost(seconds, ratio), ("phase", f"mostly {phase.value}")),
            evidence={"uneven_seconds": uneven, "heavy_stage_seconds": staged, "heavy_ranks": heavy_ranks * is_staged},
        )
    ]


def _always(lost: Floats) -> float:
    return min(float(block.mean()) for block in blocks(lost))


def _deviations(step_times: StepTimes, values: Floats) -> Floats:
    """From the peers' mean in the step, and from the rank's own mean."""
    result = values.copy()
    for members in step_times.roles.values():
        result[members] -= values[members].mean(axis=0)
    result -= result.mean(axis=1, keepdims=True)
    return result


def _rotates(step_times: StepTimes, own: Floats, role: str) -> bool:
    """One rank that is late every few steps is a straggler, even before it is named as one."""
    own = own[step_times.roles[role]]
    lead = own.max(axis=0) - own.mean(axis=0)
    by_rank = np.bincount(own.argmax(axis=0), weights=lead)
    return bool(by_rank.max() < (0.4 + 0.8 / len(own)) * by_rank.sum())


def _cause(step_times: StepTimes, rows: int) -> str | None:
    own, work, collecting, forward, backward = (
        _deviations(step_times, values[:, -rows:])
        for values in (
            step_times.own,
            step_times.work,
            step_times.column(Column.GC_SECONDS),
            step_times.phase(Phase.FORWARD),
            step_times.phase(Phase.BACKWARD),
        )
    )
    if np.abs(collecting).sum() >= np.abs(own).sum() / 2:
        return "gc"
    if _correlation(own, work) >= FOLLOWS_SIZE or _correlation(forward, backward) >= PASSES_AGREE:
        return "uneven_batches"
    return None


def _correlation(first: Floats, second: Floats) -> float:
    first, second = first.astype(np.float64), second.astype(np.float64)
    scale = float(np.sqrt((first**2).sum() * (second**2).sum()))
    return float((first * second).sum()) / scale if scale else 0.0


def _uneven_phase(step_times: StepTimes, rows: int) -> Phase:
    return max(
        OWN_PHASES, key=lambda phase: _deviations(step_times, step_times.phase(phase)[:, -rows:]).max(axis=0).mean()
    )


def _heavy_phase(step_times: StepTimes, rows: int, role: str) -> Phase:
    members = step_times.roles[role]
    return max(
        OWN_PHASES, key=lambda p: step_times.phase(p)[members, -rows:].mean() - step_times.phase(p)[:, -rows:].mean()
    )


DETECTOR = Detector(kinds={Kind.IMBALANCE}, detect=detect)
