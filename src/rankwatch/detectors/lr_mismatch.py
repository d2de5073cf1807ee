"""`lr_mismatch`: replicas used different learning rates in the same step."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from rankwatch.detectors.job import Job
from rankwatch.detectors.words import locate, verb
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.schema.text import name_ranks

ROWS = 3  # In a row, to open and to resolve.
TOLERANCE = 1e-6  # A rate kept as float32 on one rank and as a Python float on another differs by less.

Label = tuple[str, int]
Camps = dict[float, list[int]]  # The ranks that use each rate.


class _Rates(NamedTuple):
    step: int
    rates: tuple[tuple[float, ...], ...]  # By rank.


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding]:
    before = next((finding for finding in open_findings if finding.kind is Kind.LR_MISMATCH), None)
    rows = [_Rates(*rates) for rates in job.window.rates]
    peers = [members for members in job.roster.peers.values() if not job.ranks[members[0]].info.uneven_steps]
    splits = [_split(job, row, peers) for row in rows[-ROWS:]]
    latest = splits[-1] if splits else None
    if latest is None or len(splits) < ROWS or not all(splits):
        return [before] if before and any(splits) else []
    label, camps = latest
    first = len(rows) - ROWS
    while before is None and first > 0 and _split(job, rows[first - 1], peers):
        first -= 1
    usual = _usual_rate(job, camps, label, before, rows[first - 1 : first + 1] if first else [])
    ranks = tuple(sorted(rank for rate, members in camps.items() if rate != usual for rank in members))
    odd = next(rate for rate, members in camps.items() if ranks[0] in members)
    digits = next(digits for digits in range(3, 18) if f"{odd:.{digits}g}" != f"{usual:.{digits}g}")
    finding = Finding(
        kind=Kind.LR_MISMATCH,
        severity=Severity.CRITICAL,
        ranks=ranks,
        step=rows[first].step,
        summary=f"{name_ranks(ranks)} {verb(ranks, 'trains', 'train')} at "
        f"{'other rates, such as ' * (len(camps) > 2)}{odd:.{digits}g} and "
        f"{name_ranks(camps[usual])} at {usual:.{digits}g}",
        advice="Step the scheduler on every rank, and all-reduce any score that it depends on. "
        "The replicas' weights have been drifting apart since that step.",
        details=(("culprit", locate(job, ranks)), ("rate", f"of {label[0]}, group {label[1]}")),
        evidence={
            "optimizer": label[0],
            "group": label[1],
            "at_step": rows[-1].step,
            "rates": [{"rate": rate, "ranks": members} for rate, members in camps.items()],
        },
    )
    return [replace(finding, step=before.step) if before else finding]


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
