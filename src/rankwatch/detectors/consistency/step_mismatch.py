"""`step_mismatch`: a rank skipped a batch, a backward pass or a step that its peers made."""

from collections.abc import Sequence

from rankwatch.base.text import name_ranks
from rankwatch.detectors.detector import UNDECIDED, Detector, Undecided
from rankwatch.detectors.words import locate
from rankwatch.schema.checks import Count
from rankwatch.schema.finding import Finding, Kind, Severity, first_of
from rankwatch.state.check_results import ByRank, is_in_phase
from rankwatch.state.job import Job

# A loop may rightly take several batches for one pass, as when it packs them. It does so often, and a skip is rare.
MIN_STEPS = 16
STEADY_SHARE = 1 / 16  # Of the peers' steps, at most, have an unused batch,
RARE_SHARE = 1 / 4  # and of the culprit's.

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
        camps: dict[float, list[int]] = {}
        for rank, check in cohort.items():
            camps.setdefault(check.values[count], []).append(rank)
        if len(camps) == 1:
            continue
        # Whoever skipped broke the rhythm of its own loop, so two ranks need no majority.
        peers = min(camps.values(), key=lambda ranks: (cohort[ranks[0]].values[Count.CHANGES], -len(ranks)))
        usual = cohort[peers[0]].values[count]
        gaps = {rank: int(total - usual) for total, ranks in camps.items() if total != usual for rank in ranks}
        is_open = before is not None and not gaps.keys().isdisjoint(before.ranks)
        if is_open or count == Count.SYNCED_PASSES or _is_skip(cohort, peers, gaps, latest.step):
            return [_finding(job, cohort, peers, gaps, count, before if is_open else None)]
    return []


def _is_skip(cohort: ByRank, peers: list[int], gaps: dict[int, int], step: int) -> bool:
    steady = cohort[peers[0]].values[Count.UNUSED_BATCHES] <= STEADY_SHARE * step
    in_unison = len(peers) > len(gaps) and all(cohort[rank].values[Count.CHANGES] == 0 for rank in peers)
    return step >= MIN_STEPS and (steady or in_unison) and all(0 < gap <= RARE_SHARE * step for gap in gaps.values())


def _finding(
    job: Job, cohort: ByRank, peers: list[int], gaps: dict[int, int], count: int, before: Finding | None
) -> Finding:
    ranks = tuple(sorted(gaps))
    gap = max(gaps.values(), key=abs)
    many = f"{'up to ' * (len(set(gaps.values())) > 1)}{abs(gap):,}"
    ending = "es" * (abs(gap) > 1)
    if count == Count.UNUSED_BATCHES:
        what, deed = "batch", f"skipped {many} batch{ending}"
    elif gap < 0:
        what, deed = "backward_pass", f"skipped {many} backward pass{ending}"
    else:  # By the same step's number, that looks just like passes too many.
        what, deed = "optimizer_step", f"skipped the optimizer's step after {many} backward pass{ending}"
    step, at_step = min(int(cohort[rank].values[Count.CHANGED_AT]) for rank in ranks), cohort[ranks[0]].step
    # A later change that all ranks share, such as a loss scaler's skip, hides the step.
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
        summary=f"{name_ranks(ranks)} {deed} and {name_ranks(peers)} didn't, {'at' if is_exact else 'by'} step {step}",
        advice=_ADVICE,
        details=(("culprit", locate(job, ranks)),),
        evidence={"skipped": what, "count": abs(gap), "is_exact": is_exact, "at_step": at_step},
    )


DETECTOR = Detector(kinds={Kind.STEP_MISMATCH}, detect=detect)
