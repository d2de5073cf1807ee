"""`throughput_mismatch`: a rank steadily handles more or fewer samples than its peers."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rankwatch.base.text import amount, name_ranks
from rankwatch.detectors.detector import UNDECIDED, Detector, Undecided
from rankwatch.detectors.words import locate, verb
from rankwatch.schema.finding import Finding, Kind, Severity, first_of
from rankwatch.schema.slot import Column
from rankwatch.state.job import Job
from rankwatch.state.step_times import WARNING_RATIO, Indices, StepTimes, blocks
from rankwatch.state.window import Floats

MIN_ROWS, MIN_SECONDS = 32, 4.0
LONGER = 4  # A gap that noise hides in the shortest window is looked for in one this many times as long.
MIN_GAP = 0.1  # Of the peers' amount. A global batch that doesn't divide evenly leaves less.
SIGMAS = 8.0  # Sizes have long tails, and thousands of ranks are tested again and again.
STILL_OPEN = 0.5  # Of those two.

Signs = NDArray[np.int_]


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding] | Undecided:
    before = first_of(Kind.THROUGHPUT_MISMATCH, open_findings)
    step_times = job.step_times
    least = step_times.rows_covering(MIN_SECONDS, MIN_ROWS)
    if len(step_times) < least:
        return UNDECIDED
    for members in step_times.roles.values():
        if len(members) > 1 and not job.ranks[int(step_times.ranks[members[0]])].info.uneven_steps:
            for rows in dict.fromkeys((least, min(LONGER * least, len(step_times)))):
                if finding := _judge(job, members, rows, before):
                    return [finding]
    return []


def _judge(job: Job, members: Indices, rows: int, before: Finding | None) -> Finding | None:
    step_times, bar = job.step_times, STILL_OPEN if before else 1.0
    for unit, column in (("samples", Column.SAMPLES), ("tokens", Column.TOKENS)):
        amounts = step_times.column(column)[:, -rows:]
        if np.ptp(amounts.sum(axis=1)[members]) == 0:
            continue
        known = members[amounts[members].any(axis=1)]  # A rank with no loader may be given its peers' batches.
        if len(known) < 2:
            continue
        usual = _usual(amounts[known].mean(axis=1))
        signs = _gaps(amounts[known], usual, bar)
        if unit == "samples" and (work := step_times.work[known, -rows:]).any(axis=1).all():
            # Batches that are sized by tokens hold more samples where those are short.
            signs *= signs == _gaps(work, usual, bar * STILL_OPEN)
        elif unit == "tokens" and _is_straggling(step_times, known, rows, signs, usual):
            continue
        if signs.any():
            return _finding(job, unit, amounts, known[signs != 0], known[usual], column, before)
    return None


def _usual(means: Floats) -> int:
    """The index of the median rank. If two halves differ, it is one from the lowest rank's half."""
    order = np.argsort(means, kind="stable")
    low, high = order[(len(means) - 1) // 2], order[len(means) // 2]
    return int(low if abs(means[low] - means[0]) <= abs(means[high] - means[0]) else high)


def _gaps(amounts: Floats, usual: int, bar: float) -> Signs:
    """1 for a rank that has steadily more than the usual one, -1 for fewer, and else 0."""
    gaps = amounts - amounts[usual]
    parts = np.array([block.mean(axis=1) for block in blocks(gaps)])
    # Sorted samples make runs of similar steps, which only the spread between the blocks shows.
    noise = np.maximum(gaps.std(axis=1) / np.sqrt(gaps.shape[1]), parts.std(axis=0) / np.sqrt(len(parts) - 1))
    noise = np.maximum(noise, np.median(noise))
    signs = np.sign(parts[-1]).astype(int)
    steady = (parts * signs).min(axis=0) >= bar * MIN_GAP * amounts[usual].mean()
    result: Signs = signs * (steady & (np.abs(parts.mean(axis=0)) > bar * SIGMAS * noise))
    return result


def _is_straggling(step_times: StepTimes, known: Indices, rows: int, signs: Signs, usual: int) -> bool:
    """Longer sequences that cost time make a `straggler`, whose cause says so."""
    own = step_times.own[known, -rows:].mean(axis=1)
    return bool(((own - own[usual]) * signs > (WARNING_RATIO - 1) * step_times.seconds[-rows:].mean()).any())


def _finding(
    job: Job, unit: str, amounts: Floats, odd: Indices, peer: int, column: int, before: Finding | None
) -> Finding:
    step_times = job.step_times
    ranks = tuple(step_times.ranks[odd].tolist())
    means = amounts.mean(axis=1, dtype=float)
    own, usual, seconds = (
        float(means[odd[0]]),
        float(means[peer]),
        float(step_times.seconds[-amounts.shape[1] :].mean()),
    )
    # The onset is the step from which the gap adds up to the most, counting half of its level against each.
    lead = (step_times.column(column)[odd[0]] - step_times.column(column)[peer]) / (own - usual) - 0.5
    step = before.step if before else step_times.onset(lead)
    about = "" if np.ptp(means[odd]) < MIN_GAP * usual else "other amounts, such as "
    rate = f"{amount(own / seconds)} {unit}/s, against {amount(usual / seconds)}" if seconds > 0 else "unknown"
    return Finding(
        kind=Kind.THROUGHPUT_MISMATCH,
        severity=Severity.WARNING,
        ranks=ranks,
        step=step,
        summary=f"{name_ranks(ranks)} {verb(ranks, 'handles', 'handle')} {about}{amount(own)} {unit} a step "
        f"and {verb(ranks, 'its', 'their')} peers {amount(usual)}, since step {step}",
        advice="Check the batch size, the accumulation and the data's shard there. Gradients are averaged by rank, "
        "so the samples of a smaller batch count for more.",
        details=(("culprit", locate(job, ranks)), ("rate", rate)),
        evidence={"unit": unit, "per_step": own, "peers_per_step": usual, "step_seconds": seconds},
    )


DETECTOR = Detector(kinds={Kind.THROUGHPUT_MISMATCH}, detect=detect)
