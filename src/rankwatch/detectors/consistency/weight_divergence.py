"""`weight_divergence`: replicas hold different weights."""

from collections.abc import Sequence

from rankwatch.base.text import name_ranks, plural
from rankwatch.detectors.detector import UNDECIDED, Detector, Undecided
from rankwatch.detectors.words import locate
from rankwatch.schema.finding import Finding, Kind, Severity, first_of
from rankwatch.state.check_results import Split
from rankwatch.state.job import Job

MIN_STEPS = 100  # A script that averages its weights now and then has usually done so by then.
LISTED_PARAMETERS = 32
_CAUSES = {Kind.LR_MISMATCH, Kind.NONFINITE}  # One fault gives one finding.

_INFERRED = (
    "It is outside DDP, so its gradients aren't averaged: move it into the wrapped module. "
    "If it is meant to differ, name it in RANKWATCH_EXEMPT_WEIGHTS."
)
_ALL_DIFFER = (
    "Check that gradients are averaged: call the wrapper and not its .module, and leave no_sync() before the last "
    "backward pass. Then look for a clip or an update that uses a value of the rank's own."
)
_SOME_DIFFER = (
    "Look for code that changes weights or optimizer state there alone, such as loading a checkpoint. "
    "If there is none, suspect the GPU."
)


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding] | Undecided:
    check_results = job.check_results
    before = first_of(Kind.WEIGHT_DIVERGENCE, open_findings)
    splits = sorted(check_results.splits.values(), key=lambda split: (split.inferred, split.first_step, split.position))
    # In a large model a parameter's turn is long in coming again, so others that differ later bear it out.
    latest = max((split.last_step for split in splits), default=0)
    lasting = [
        split
        for split in splits
        if (latest if split.first_step > check_results.healed_at else split.last_step) - split.first_step >= MIN_STEPS
    ]
    if before is not None and not lasting:
        name = before.evidence["parameter"]
        mended = check_results.averaged or (
            name in check_results.compared and all(split.name != name for split in splits)
        )
        return [] if mended else UNDECIDED
    if not lasting or (before is None and check_results.kinds_found & _CAUSES):
        return []
    return [_finding(job, lasting[0], splits, before)]


def _finding(job: Job, first: Split, splits: list[Split], before: Finding | None) -> Finding:
    # Bad weights give bad gradients, so the ranks that were named first stay the culprits.
    ranks = before.ranks if before and before.ranks else first.odd_ranks
    step = min(first.first_step, before.step or first.first_step) if before else first.first_step
    names = list(dict.fromkeys(split.name for split in splits))
    rest = set(first.ranks) - set(ranks) if ranks else set()
    who = f"between {name_ranks(ranks)} and {name_ranks(rest)}" if rest else f"among {name_ranks(first.ranks)}"
    details = [("culprit", locate(job, ranks))] * bool(ranks)
    details.append(
        ("extent", f"{len(names):,} of {plural(len(job.check_results.compared), 'parameter')} compared so far")
    )
    return Finding(
        kind=Kind.WEIGHT_DIVERGENCE,
        severity=Severity.WARNING if first.inferred else Severity.CRITICAL,
        ranks=ranks,
        step=step,
        summary=f"{first.name} differs {who}, first seen at step {step}",
        advice=_INFERRED if first.inferred else _SOME_DIFFER if ranks else _ALL_DIFFER,
        details=tuple(details),
        evidence={
            "parameter": first.name,
            "inferred": first.inferred,
            "gap_ratio": first.gap_ratio,
            "at_step": first.last_step,
            "parameters": names[:LISTED_PARAMETERS],
        },
    )


DETECTOR = Detector(kinds={Kind.WEIGHT_DIVERGENCE}, detect=detect)
