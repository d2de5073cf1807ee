"""`lr_mismatch`: replicas used different learning rates in the same step."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rankwatch.base.text import name_ranks
from rankwatch.detectors.detector import UNDECIDED, Detector, Undecided
from rankwatch.detectors.words import locate, verb
from rankwatch.schema.checks import Count
from rankwatch.schema.finding import Finding, Kind, Severity, first_of
from rankwatch.schema.slot import Column
from rankwatch.state.check_results import is_in_phase
from rankwatch.state.job import Job

ROWS = 3  # In a row, to open and to resolve.
TOLERANCE = 1e-6  # A rate kept as float32 on one rank and as a Python float on another differs by less.
ROUND_SECONDS = 60.0  # Twice the longest time between rounds of checks. After it, none is coming.

Label = tuple[str, int]
Camps = dict[float, list[int]]  # The ranks that use each rate.


class _Rates(NamedTuple):
    step: int
    rates: tuple[tuple[float, ...], ...]  # By rank.


class _Effective(NamedTuple):
    rank: int
    rate_per_sample: float
    samples: float  # In a step, on this rank.
    passes: int | None
    replicas: int


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding] | Undecided:
    before = first_of(Kind.LR_MISMATCH, open_findings)
    rows = [_Rates(*rates) for rates in job.window.rates]
    peers = [members for members in job.peer_groups.peers.values() if not job.ranks[members[0]].info.uneven_steps]
    splits = [_split(job, row, peers) for row in rows[-ROWS:]]
    latest = splits[-1] if splits else None
    if latest is None or len(splits) < ROWS or not all(splits):
        return UNDECIDED if any(splits) or len(splits) < ROWS else []
    label, camps = latest
    first = len(rows) - ROWS
    while before is None and first > 0 and _split(job, rows[first - 1], peers):
        first -= 1
    # A shift by a step or two can't explain rates that stand still, so those needn't wait for the next round.
    still = all(len({_rate(job, row, ranks[0], label) for row in rows[-ROWS:]}) == 1 for ranks in camps.values())
    if before is None and not _is_same_moment(job, 0 if still else rows[first].step, camps):
        return []
    usual = _usual_rate(job, camps, label, before, rows[first - 1 : first + 1] if first else [])
    ranks = tuple(sorted(rank for rate, members in camps.items() if rate != usual for rank in members))
    odd = next(rate for rate, members in camps.items() if ranks[0] in members)
    digits = next(digits for digits in range(3, 18) if f"{odd:.{digits}g}" != f"{usual:.{digits}g}")
    step = before.step if before else rows[first].step
    sides = (ranks[0], odd), (camps[usual][0], usual)
    effective = [figures for rank, rate in sides if (figures := _effective(job, rank, rate))]
    finding = Finding(
        kind=Kind.LR_MISMATCH,
        severity=Severity.CRITICAL,
        ranks=ranks,
        step=step,
        summary=f"{name_ranks(ranks)} {verb(ranks, 'trains', 'train')} at "
        f"{'other rates, such as ' * (len(camps) > 2)}{odd:.{digits}g} and "
        f"{name_ranks(camps[usual])} at {usual:.{digits}g}, since step {step}",
        advice="Step the scheduler on every rank, and all-reduce any score that it depends on. "
        "The replicas' weights have been drifting apart since that step.",
        details=(
            ("culprit", locate(job, ranks)),
            ("rate", f"of {label[0]}, group {label[1]}"),
            *(("effect", _describe(figures, digits)) for figures in effective),
        ),
        evidence={
            "optimizer": label[0],
            "group": label[1],
            "at_step": rows[-1].step,
            "rates": [{"rate": rate, "ranks": members} for rate, members in camps.items()],
            "effective": [figures._asdict() for figures in effective],
        },
    )
    return [finding]


def _is_same_moment(job: Job, step: int, camps: Camps) -> bool:
    """A rank that has skipped a step is one step along the schedule at each number. That is a `step_mismatch`."""
    if not job.check_results.rounds or job.now - (latest := job.check_results.rounds[-1]).at > ROUND_SECONDS:
        return True
    ranks = {rank for members in camps.values() for rank in members}
    is_heard = latest.step >= step or not any(job.ranks[rank].report.alive for rank in ranks)
    return is_heard and all(is_in_phase(cohort) for cohort in latest.cohorts if not ranks.isdisjoint(cohort))


def _effective(job: Job, rank: int, rate: float) -> _Effective | None:
    """The rate over the samples of a step on all replicas, if all had this rank's batches."""
    record = job.ranks[rank]
    recent = record.recent()
    if not (recent[Column.SAMPLES] and recent[Column.STEP]):
        return None
    samples = float(recent[Column.SAMPLES] / recent[Column.STEP])
    replicas = job.peer_groups.count_once(lambda _: 1.0) or 1.0
    cohorts = job.check_results.rounds[-1].cohorts if job.check_results.rounds else []
    passes = next((int(cohort[rank].values[Count.PASSES]) for cohort in cohorts if rank in cohort), 0)
    return _Effective(rank, rate / (samples * replicas), samples, passes or None, round(replicas))


def _describe(figures: _Effective, digits: int) -> str:
    passes = figures.passes or 1
    batches = f"{passes} accumulated batches of " * (passes > 1) + f"{figures.samples / passes:,.6g} samples"
    return (
        f"{figures.rate_per_sample:.{digits}g} a sample on rank {figures.rank}, "
        f"with {batches} a step on each of {figures.replicas:,} replicas"
    )


def _rate(job: Job, row: _Rates, rank: int, label: Label) -> float:
    return dict(zip(job.ranks[rank].info.rate_labels, row.rates[rank], strict=False)).get(label, math.nan)


def _split(job: Job, row: _Rates, peers: list[list[int]]) -> tuple[Label, Camps] | None:
    """The first rate on which some peers disagree."""
    for members in peers:
        if len({row.rates[rank] for rank in members}) == 1:
            continue
        by_label: dict[Label, Camps] = {}
        for rank in members:
            for label, rate in zip(job.ranks[rank].info.rate_labels, row.rates[rank], strict=False):
                if math.isfinite(rate):
                    camps = by_label.setdefault(label, {})
                    if rate not in camps:
                        rate = next((seen for seen in camps if math.isclose(seen, rate, rel_tol=TOLERANCE)), rate)
                    camps.setdefault(rate, []).append(rank)
        for label, camps in by_label.items():
            if len(camps) > 1:
                return label, camps
    return None


def _usual_rate(job: Job, camps: Camps, label: Label, before: Finding | None, onset: list[_Rates]) -> float:
    """The majority's. In a tie, that of the ranks whose rate stayed put when the others' moved, else the lowest's."""

    def standing(rate: float) -> tuple[int, bool, int]:
        rank = camps[rate][0]
        if before is not None:
            innocent = rank not in before.ranks
        else:
            innocent = len({_rate(job, row, rank, label) for row in onset}) == 1
        return len(camps[rate]), innocent, -rank

    return max(camps, key=standing)


DETECTOR = Detector(kinds={Kind.LR_MISMATCH}, detect=detect)
