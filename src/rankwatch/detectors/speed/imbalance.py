"""`imbalance`: work is spread unevenly, and no one rank is at fault."""

from collections.abc import Sequence

import numpy as np

from rankwatch.base.text import duration, name_ranks
from rankwatch.detectors.detector import UNDECIDED, Detector, Undecided
from rankwatch.detectors.speed.loaders import are_equally_slow
from rankwatch.detectors.words import cost
from rankwatch.schema.finding import Finding, Kind, Severity, first_of
from rankwatch.schema.phases import OWN_PHASES, Phase
from rankwatch.schema.slot import Column
from rankwatch.state.job import Job
from rankwatch.state.step_times import BLOCKS, StepTimes, blocks, severity_of
from rankwatch.state.window import Floats

MIN_ROWS, MIN_SECONDS, MAX_ROWS = 24, 10.0, 128  # Enough steps for different ranks to be last, and a cap on the cost.
# The least loss to report, as a share of the step, with a known cause and without one. The slowest of a thousand
# healthy ranks is a few percent behind their mean, and no split of layers into stages is exact. So with no known cause,
# only a large loss is more than noise.
EXPLAINED_SHARE, UNEXPLAINED_SHARE = 0.08, 0.15
STILL_OPEN_SCALE = 0.6  # Scales both shares while a finding is open, so that it doesn't flap.
MIN_SIZE_CORRELATION = 0.6  # Uneven batches are the cause if a rank's time correlates this well with its batch size.
# They are also the cause if forward and backward times correlate this well. That reveals uneven sequence lengths even
# in batches packed to one size.
MIN_PASS_CORRELATION = 0.9

_ADVICE = {
    "uneven_batches": "Give the ranks equal work in each step: bucket samples by length, or balance packed batches.",
    "uneven_rollouts": "Rollouts vary by nature. To lose less, cap their length, or generate several steps' at once.",
    "gc": "Turn the collector off, and call gc.collect() on all ranks in the same step.",
    "pipeline_stage": "Move layers off the heavy stage. The last one also computes the output layer and the loss.",
    None: "Look for what makes a rank late at random, such as busy CPUs or shared storage.",
}


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding] | Undecided:
    step_times = job.step_times
    before = first_of(Kind.IMBALANCE, open_findings)
    least = step_times.rows_covering(MIN_SECONDS, MIN_ROWS)
    has_straggler = any(each.kind is Kind.STRAGGLER and each.severity is Severity.WARNING for each in open_findings)
    if len(step_times) < least or has_straggler:
        return UNDECIDED
    rows = min(len(step_times), max(least, MAX_ROWS))
    own, seconds = step_times.own[:, -rows:], float(step_times.seconds[-rows:].mean())
    base_seconds = seconds * (STILL_OPEN_SCALE if before else 1.0)
    if (own.max(axis=0) - own.mean(axis=0)).mean() < EXPLAINED_SHARE * base_seconds:
        return []
    # Ranks that don't wait for each other lose nothing when a different one is last in each step.
    if job.peer_groups.infers and step_times.phase(Phase.WAIT)[:, -rows:].mean() < EXPLAINED_SHARE * base_seconds:
        return []
    levels = {role: own[members].mean(axis=0) for role, members in step_times.roles.items()}
    stages = [role for role in levels if role.startswith("stage")]
    heavy = max(stages or levels, key=lambda role: levels[role].mean())
    by_stage = levels[heavy] - np.mean([levels[role] for role in stages or [heavy]], axis=0)
    # Subtracting each rank's own mean leaves the delay from whichever rank happens to be last in each step.
    by_chance = _deviations(step_times, own)[step_times.roles[heavy]].max(axis=0)
    is_staged = min(_sustained(by_stage), float(by_stage[-BLOCKS:].mean())) >= EXPLAINED_SHARE * base_seconds
    cause = _cause(step_times, rows) if _sustained(by_chance) >= EXPLAINED_SHARE * base_seconds else None
    min_loss = (EXPLAINED_SHARE if cause else UNEXPLAINED_SHARE) * base_seconds
    is_uneven = _sustained(by_chance) >= min_loss and _last_rank_varies(step_times, own, heavy)
    if not (is_staged or is_uneven) or not job.peer_groups.sees_waiting:
        return []
    staged, uneven = float(by_stage.mean()) * is_staged, float(by_chance.mean()) * is_uneven
    ratio = step_times.ratio(staged + uneven, rows)
    heavy_ranks = tuple(step_times.ranks[step_times.roles[heavy]].tolist())
    phase = _uneven_phase(step_times, rows) if uneven >= staged else _heavy_phase(step_times, rows, heavy)
    cause = cause if uneven >= staged else "pipeline_stage"
    # Equally slow loaders take turns at being behind.
    if phase is Phase.DATA and cause is None and before is None and are_equally_slow(job) is not False:
        return []
    if phase is Phase.GENERATE and cause in (None, "uneven_batches"):
        cause = "uneven_rollouts"
    parts = [f"a different rank is last in each step, by {duration(uneven)}"] * is_uneven
    parts += [f"the stage on {name_ranks(heavy_ranks)} takes {duration(staged)} more than the mean"] * is_staged
    return [
        Finding(
            kind=Kind.IMBALANCE,
            severity=Severity.INFO if cause == "uneven_rollouts" else severity_of(ratio),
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


def _sustained(lost: Floats) -> float:
    """The time that is lost throughout the window: the smallest of its blocks' means."""
    return min(float(block.mean()) for block in blocks(lost))


def _deviations(step_times: StepTimes, values: Floats) -> Floats:
    """The values minus the peers' mean in each step, and then minus each rank's own mean."""
    result = values.copy()
    for members in step_times.roles.values():
        result[members] -= values[members].mean(axis=0)
    result -= result.mean(axis=1, keepdims=True)
    return result


def _last_rank_varies(step_times: StepTimes, own: Floats, role: str) -> bool:
    """Whether the delay is spread over several ranks.

    One rank that is late every few steps is a straggler instead, even before that detector reports it.
    """
    own = own[step_times.roles[role]]
    delay = own.max(axis=0) - own.mean(axis=0)
    by_rank = np.bincount(own.argmax(axis=0), weights=delay)
    return bool(by_rank.max() < (0.4 + 0.8 / len(own)) * by_rank.sum())


def _cause(step_times: StepTimes, rows: int) -> str | None:
    own, work, gc_seconds, forward, backward = (
        _deviations(step_times, values[:, -rows:])
        for values in (
            step_times.own,
            step_times.work,
            step_times.column(Column.GC_SECONDS),
            step_times.phase(Phase.FORWARD),
            step_times.phase(Phase.BACKWARD),
        )
    )
    if np.abs(gc_seconds).sum() >= np.abs(own).sum() / 2:
        return "gc"
    if _correlation(own, work) >= MIN_SIZE_CORRELATION or _correlation(forward, backward) >= MIN_PASS_CORRELATION:
        return "uneven_batches"
    return None


def _correlation(first: Floats, second: Floats) -> float:
    first, second = first.astype(np.float64), second.astype(np.float64)
    scale = float(np.sqrt((first**2).sum() * (second**2).sum()))
    return float((first * second).sum()) / scale if scale else 0.0


def _uneven_phase(step_times: StepTimes, rows: int) -> Phase:
    """The phase that varies most between peers from step to step."""
    return max(
        OWN_PHASES, key=lambda phase: _deviations(step_times, step_times.phase(phase)[:, -rows:]).max(axis=0).mean()
    )


def _heavy_phase(step_times: StepTimes, rows: int, role: str) -> Phase:
    """The phase in which this pipeline stage most exceeds the mean of all ranks."""
    members = step_times.roles[role]
    return max(
        OWN_PHASES, key=lambda p: step_times.phase(p)[members, -rows:].mean() - step_times.phase(p)[:, -rows:].mean()
    )


DETECTOR = Detector(kinds={Kind.IMBALANCE}, detect=detect)
