"""`step_mismatch`: a rank skipped a batch, a backward pass or a step that its peers made."""

from collections.abc import Sequence

from rankwatch.base.text import name_ranks
from rankwatch.detectors.detector import UNDECIDED, Detector, Undecided
from rankwatch.detectors.words import locate
from rankwatch.schema.checks import Count
from rankwatch.schema.finding import Finding, Kind, Severity, first_of
from rankwatch.state.check_results import ByRank, is_in_phase
from rankwatch.state.job import Job

# A loop may use several batches for one backward pass on purpose, as when it packs them. That happens often, and a skip
# is rare, so unused batches count as skips only within these limits.
MIN_STEPS = 16
STEADY_SHARE = 1 / 16  # The peers leave a batch unused in at most this share of their steps.
RARE_SHARE = 1 / 4  # The culprit has extra unused batches in at most this share of its steps.

_ADVICE = (
    "Make every rank skip together: all-reduce the decision first, or multiply the loss by zero and go on. "
    "Otherwise one rank will reach the epoch's end, or the next barrier, alone."
)


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding] | Undecided:
    before = first_of(Kind.STEP_MISMATCH, open_findings)
    if not job.check_results.rounds:
        return UNDECIDED
    latest = job.check_results.rounds[-1]
    for cohort in latest.cohorts:
        count = Count.UNUSED_BATCHES if is_in_phase(cohort) else Count.SYNCED_PASSES
        ranks_by_count: dict[float, list[int]] = {}
        for rank, check in cohort.items():
            ranks_by_count.setdefault(check.values[count], []).append(rank)
        if len(ranks_by_count) == 1:
            continue
        # The healthy ranks are those whose counts per step changed least often, since a skip is such a change. This
        # needs no majority, so it works with two ranks.
        peers = min(ranks_by_count.values(), key=lambda ranks: (cohort[ranks[0]].values[Count.CHANGES], -len(ranks)))
        usual = cohort[peers[0]].values[count]
        gaps = {rank: int(total - usual) for total, ranks in ranks_by_count.items() if total != usual for rank in ranks}
        is_open = before is not None and not gaps.keys().isdisjoint(before.ranks)
        if is_open or count == Count.SYNCED_PASSES or _is_skip(cohort, peers, gaps, latest.step):
            return [_finding(job, cohort, peers, gaps, count, before if is_open else None)]
    return []


def _is_skip(cohort: ByRank, peers: list[int], gaps: dict[int, int], step: int) -> bool:
    """Whether the extra unused batches in `gaps` look like skips, and not like a loop that packs batches."""
    steady = cohort[peers[0]].values[Count.UNUSED_BATCHES] <= STEADY_SHARE * step
    peers_never_changed = len(peers) > len(gaps) and all(cohort[rank].values[Count.CHANGES] == 0 for rank in peers)
    return (
        step >= MIN_STEPS
        and (steady or peers_never_changed)
        and all(0 < gap <= RARE_SHARE * step for gap in gaps.values())
    )


def _finding(
    job: Job, cohort: ByRank, peers: list[int], gaps: dict[int, int], count: int, before: Finding | None
) -> Finding:
    ranks = tuple(sorted(gaps))
    gap = max(gaps.values(), key=abs)
    many = f"{'up to ' * (len(set(gaps.values())) > 1)}{abs(gap):,}"
    ending = "es" * (abs(gap) > 1)
    if count == Count.UNUSED_BATCHES:
        what, skip = "batch", f"skipped {many} batch{ending}"
    elif gap < 0:
        what, skip = "backward_pass", f"skipped {many} backward pass{ending}"
    else:  # At the same step number, a skipped optimizer step shows as extra backward passes.
        what, skip = "optimizer_step", f"skipped the optimizer's step after {many} backward pass{ending}"
    step, at_step = min(int(cohort[rank].values[Count.CHANGED_AT]) for rank in ranks), cohort[ranks[0]].step
    # Only a rank's last change is recorded. If all ranks changed later, as when a loss scaler skips a step, the exact
    # step is unknown.
    is_exact = step > cohort[peers[0]].values[Count.CHANGED_AT] + 1
    if before is not None and before.step is not None:
        step, is_exact = before.step, before.evidence["is_exact"]
    elif not is_exact:
        step = at_step
    return Finding(
        kind=Kind.STEP_MISMATCH,
        severity=Severity.WARNING,
        ranks=ranks,
        step=step,
        summary=f"{name_ranks(ranks)} {skip} and {name_ranks(peers)} didn't, {'at' if is_exact else 'by'} step {step}",
        advice=_ADVICE,
        details=(("culprit", locate(job, ranks)),),
        evidence={"skipped": what, "count": abs(gap), "is_exact": is_exact, "at_step": at_step},
    )


DETECTOR = Detector(kinds={Kind.STEP_MISMATCH}, detect=detect)
