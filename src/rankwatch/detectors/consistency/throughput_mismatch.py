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
from rankwatch.state.quantiles import median
from rankwatch.state.step_times import WARNING_RATIO, Indices, StepTimes, blocks
from rankwatch.state.window import Floats

MIN_ROWS, MIN_SECONDS = 32, 4.0  # The shortest window, long enough to average out batches of varying size.
LONG_WINDOW_FACTOR = 4  # A gap that noise hides in the shortest window is looked for in one this many times as long.
MIN_GAP = 0.1  # As a share of the peers' amount. A global batch that doesn't divide evenly leaves a smaller gap.
SIGMAS = 8.0  # High, since batch sizes have long tails and thousands of ranks are tested repeatedly.
STILL_OPEN_SCALE = 0.5  # Scales `MIN_GAP` and `SIGMAS` while a finding is open, so that it doesn't flap.

Signs = NDArray[np.int_]


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding] | Undecided:
    before = first_of(Kind.THROUGHPUT_MISMATCH, open_findings)
    step_times = job.step_times
    if job.peer_groups.infers:  # No gradients are averaged, so ranks may have batches of any size.
        return []
    least = step_times.rows_covering(MIN_SECONDS, MIN_ROWS)
    if len(step_times) < least:
        return UNDECIDED
    for members in step_times.roles.values():
        if len(members) > 1 and not job.ranks[int(step_times.ranks[members[0]])].info.uneven_steps:
            for rows in dict.fromkeys((least, min(LONG_WINDOW_FACTOR * least, len(step_times)))):
                if finding := _judge(job, members, rows, before):
                    return [finding]
    return []


def _judge(job: Job, members: Indices, rows: int, before: Finding | None) -> Finding | None:
    """Compare one group of peers over the last `rows` rows, first by samples and then by tokens."""
    step_times, threshold_scale = job.step_times, STILL_OPEN_SCALE if before else 1.0
    for unit, column in (("samples", Column.SAMPLES), ("tokens", Column.TOKENS)):
        amounts = step_times.column(column)[:, -rows:]
        if np.ptp(amounts.sum(axis=1)[members]) == 0:
            continue
        known = members[amounts[members].any(axis=1)]  # A rank with no loader may be given its peers' batches.
        if len(known) < 2:
            continue
        usual = _median_rank(amounts[known].mean(axis=1))
        signs = _gap_signs(amounts[known], usual, threshold_scale)
        if unit == "samples" and (work := step_times.work[known, -rows:]).any(axis=1).all():
            # Batches with a token budget hold more samples when those are short, so the batch's total size must differ
            # too.
            signs *= signs == _gap_signs(work, usual, threshold_scale * STILL_OPEN_SCALE)
        elif unit == "tokens" and _is_straggling(step_times, known, rows, signs, usual):
            continue
        if signs.any():
            return _finding(job, unit, amounts, known[signs != 0], known[usual], column, before)
    return None


def _median_rank(means: Floats) -> int:
    """The index of the median rank. If two halves differ, it is one from the lowest rank's half."""
    order = np.argsort(means, kind="stable")
    low, high = order[(len(means) - 1) // 2], order[len(means) // 2]
    return int(low if abs(means[low] - means[0]) <= abs(means[high] - means[0]) else high)


def _gap_signs(amounts: Floats, usual: int, threshold_scale: float) -> Signs:
    """For each rank: 1 if it steadily handles more than the `usual` rank, -1 if less, and otherwise 0."""
    gaps = amounts - amounts[usual]
    parts = np.array([block.mean(axis=1) for block in blocks(gaps)])
    # Data sorted by length makes consecutive steps alike, so also estimate the noise from the spread between blocks.
    noise = np.maximum(gaps.std(axis=1) / np.sqrt(gaps.shape[1]), parts.std(axis=0) / np.sqrt(len(parts) - 1))
    noise = np.maximum(noise, median(noise))
    signs = np.sign(parts[-1]).astype(int)
    steady = (parts * signs).min(axis=0) >= threshold_scale * MIN_GAP * amounts[usual].mean()
    result: Signs = signs * (steady & (np.abs(parts.mean(axis=0)) > threshold_scale * SIGMAS * noise))
    return result


def _is_straggling(step_times: StepTimes, known: Indices, rows: int, signs: Signs, usual: int) -> bool:
    """Whether the extra tokens make a rank slower. That is reported as a `straggler`, with larger batches as cause."""
    own = step_times.own[known, -rows:].mean(axis=1)
    return bool(((own - own[usual]) * signs > (WARNING_RATIO - 1) * step_times.seconds[-rows:].mean()).any())


def _finding(
    job: Job, unit: str, amounts: Floats, odd: Indices, peer: int, column: int, before: Finding | None
) -> Finding:
    step_times = job.step_times
    ranks = tuple(step_times.ranks[odd].tolist())
    means = amounts.mean(axis=1, dtype=float)
    own, usual = float(means[odd[0]]), float(means[peer])
    seconds = float(step_times.seconds[-amounts.shape[1] :].mean())
    # Scale the gap so that it is about +0.5 in steps with the mismatch and -0.5 in those before it.
    scores = (step_times.column(column)[odd[0]] - step_times.column(column)[peer]) / (own - usual) - 0.5
    step = before.step if before else step_times.onset(scores)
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
