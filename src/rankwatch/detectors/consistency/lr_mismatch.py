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

# Rows that must disagree to open a finding. For a second optimizer they must be consecutive, because a step's record
# can be read in the moment between the two optimizers' calls.
ROWS = 3
FRESH_SECONDS = 2.5  # A mismatch holds for this much training time, so that one between two ticks is seen.
CLEAR_SECONDS = 10.0  # Rates that meet and part again within this much training time keep the finding open.
SCANNED_RATES = 16_384  # Ranks times rows. It bounds the time of one look.
TOLERANCE = 1e-6  # A rate kept as float32 on one rank and as a Python float on another differs by less.
ROUND_SECONDS = 60.0  # Twice the longest time between rounds of checks. After this, stop waiting for a round.

Label = tuple[str, int]  # An optimizer's name and the index of a parameter group.
RanksByRate = dict[float, list[int]]  # The ranks that use each rate.


class _Rates(NamedTuple):
    step: int
    rates: tuple[tuple[float, ...], ...]  # By rank.


class _EffectiveRate(NamedTuple):
    rank: int
    rate_per_sample: float
    samples: float  # In a step, on this rank.
    passes: int | None
    replicas: int


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding] | Undecided:
    before = first_of(Kind.LR_MISMATCH, open_findings)
    if len(job.window.rates) < ROWS:
        return UNDECIDED
    rows = [_Rates(*rates) for rates in list(job.window.rates)[-max(ROWS, SCANNED_RATES // job.world_size) :]]
    peers = [members for members in job.peer_groups.peers.values() if not job.ranks[members[0]].info.uneven_steps]
    if (newest := _newest_mismatch(job, rows, peers, CLEAR_SECONDS if before else FRESH_SECONDS)) is None:
        return []
    last, label, ranks_by_rate = newest
    first, rows = last, rows[: last + 1]
    if before is None:
        parted = [at for at, row in enumerate(rows) if (found := _find_mismatch(job, row, peers)) and found[0] == label]
        is_first_optimizer = label[0] == job.ranks[next(iter(ranks_by_rate.values()))[0]].info.rate_labels[0][0]
        if len(parted) < ROWS or not (is_first_optimizer or parted[-ROWS] == last - ROWS + 1):
            return []
        first = parted[0]
    # A skipped step shifts a rank along the schedule, which can't explain constant rates that differ. So those are
    # reported without waiting for the next round of checks.
    is_constant = all(
        len({_rate(job, row, ranks[0], label) for row in rows[-ROWS:]}) == 1 for ranks in ranks_by_rate.values()
    )
    if before is None and not _are_in_step(job, 0 if is_constant else rows[first].step, ranks_by_rate):
        return []
    usual = _usual_rate(job, ranks_by_rate, label, before, rows[first - 1 : first + 1] if first else [])
    ranks = tuple(sorted(rank for rate, members in ranks_by_rate.items() if rate != usual for rank in members))
    odd = next(rate for rate, members in ranks_by_rate.items() if ranks[0] in members)
    digits = next(digits for digits in range(3, 18) if f"{odd:.{digits}g}" != f"{usual:.{digits}g}")
    step = before.step if before else rows[first].step
    culprits = tuple(sorted({*ranks, *(before.ranks if before else ())}))  # Ranks may take turns to be the odd one.
    sides = (ranks[0], odd), (ranks_by_rate[usual][0], usual)
    effective = [figures for rank, rate in sides if (figures := _effective_rate(job, rank, rate))]
    finding = Finding(
        kind=Kind.LR_MISMATCH,
        severity=Severity.CRITICAL,
        ranks=culprits,
        step=step,
        summary=f"{name_ranks(ranks)} {verb(ranks, 'trains', 'train')} at "
        f"{'other rates, such as ' * (len(ranks_by_rate) > 2)}{odd:.{digits}g} and "
        f"{name_ranks(ranks_by_rate[usual])} at {usual:.{digits}g}, since step {step}",
        advice="Step the scheduler on every rank, and all-reduce any score that it depends on. "
        "The replicas' weights have been drifting apart since that step.",
        details=(
            ("culprit", locate(job, culprits)),
            ("rate", f"of {label[0]}, group {label[1]}"),
            *(("effect", _describe(figures, digits)) for figures in effective),
        ),
        evidence={
            "optimizer": label[0],
            "group": label[1],
            "at_step": rows[-1].step,
            "rates": [{"rate": rate, "ranks": members} for rate, members in ranks_by_rate.items()],
            "effective": [figures._asdict() for figures in effective],
        },
    )
    return [finding]


def _newest_mismatch(
    job: Job, rows: list[_Rates], peers: list[list[int]], seconds: float
) -> tuple[int, Label, RanksByRate] | None:
    """The index of the last row in which rates differ, and how they do, if that row is at most this old."""
    fresh_steps = seconds / (job.totals.usual_step_seconds or math.inf)
    for at in reversed(range(len(rows))):
        if at < len(rows) - ROWS and rows[-1].step - rows[at].step > fresh_steps:
            break
        if found := _find_mismatch(job, rows[at], peers):
            return at, *found
    return None


def _are_in_step(job: Job, step: int, ranks_by_rate: RanksByRate) -> bool:
    """Whether checks from `step` or later show that these ranks have made the same number of steps.

    A rank that skipped a step is at another point of the schedule, and `step_mismatch` reports that. If no checks are
    coming, the ranks are assumed to be in step.
    """
    if not job.check_results.rounds or job.now - (latest := job.check_results.rounds[-1]).at > ROUND_SECONDS:
        return True
    ranks = {rank for members in ranks_by_rate.values() for rank in members}
    is_up_to_date = latest.step >= step or not any(job.ranks[rank].report.alive for rank in ranks)
    return is_up_to_date and all(is_in_phase(cohort) for cohort in latest.cohorts if not ranks.isdisjoint(cohort))


def _effective_rate(job: Job, rank: int, rate: float) -> _EffectiveRate | None:
    """The learning rate per sample of the global batch, assuming that every replica has this rank's batch size."""
    record = job.ranks[rank]
    recent = record.recent()
    if not (recent[Column.SAMPLES] and recent[Column.STEP]):
        return None
    samples = float(recent[Column.SAMPLES] / recent[Column.STEP])
    replicas = job.peer_groups.count_once(lambda _: 1.0) or 1.0
    cohorts = job.check_results.rounds[-1].cohorts if job.check_results.rounds else []
    passes = next((int(cohort[rank].values[Count.PASSES]) for cohort in cohorts if rank in cohort), 0)
    return _EffectiveRate(rank, rate / (samples * replicas), samples, passes or None, round(replicas))


def _describe(figures: _EffectiveRate, digits: int) -> str:
    passes = figures.passes or 1
    batches = f"{passes} accumulated batches of " * (passes > 1) + f"{figures.samples / passes:,.6g} samples"
    return (
        f"{figures.rate_per_sample:.{digits}g} a sample on rank {figures.rank}, "
        f"with {batches} a step on each of {figures.replicas:,} replicas"
    )


def _rate(job: Job, row: _Rates, rank: int, label: Label) -> float:
    return dict(zip(job.ranks[rank].info.rate_labels, row.rates[rank], strict=False)).get(label, math.nan)


def _find_mismatch(job: Job, row: _Rates, peers: list[list[int]]) -> tuple[Label, RanksByRate] | None:
    """The first parameter group whose rate differs between peers, with the ranks that use each rate."""
    for members in peers:
        if len({row.rates[rank] for rank in members}) == 1:
            continue
        by_label: dict[Label, RanksByRate] = {}
        for rank in members:
            for label, rate in zip(job.ranks[rank].info.rate_labels, row.rates[rank], strict=False):
                if math.isfinite(rate):
                    ranks_by_rate = by_label.setdefault(label, {})
                    if rate not in ranks_by_rate:
                        rate = next(
                            (seen for seen in ranks_by_rate if math.isclose(seen, rate, rel_tol=TOLERANCE)), rate
                        )
                    ranks_by_rate.setdefault(rate, []).append(rank)
        for label, ranks_by_rate in by_label.items():
            if len(ranks_by_rate) > 1:
                return label, ranks_by_rate
    return None


def _usual_rate(
    job: Job, ranks_by_rate: RanksByRate, label: Label, before: Finding | None, onset: list[_Rates]
) -> float:
    """The rate that is taken to be correct: the one that most ranks use.

    In a tie, it is the rate that didn't change when the mismatch began, and failing that the lowest rank's.
    """

    def preference(rate: float) -> tuple[int, bool, int]:
        rank = ranks_by_rate[rate][0]
        if before is not None:
            innocent = rank not in before.ranks
        else:
            innocent = len({_rate(job, row, rank, label) for row in onset}) == 1
        return len(ranks_by_rate[rate]), innocent, -rank

    return max(ranks_by_rate, key=preference)


DETECTOR = Detector(kinds={Kind.LR_MISMATCH}, detect=detect)
