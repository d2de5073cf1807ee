"""`weight_divergence`: replicas hold different weights."""

from collections.abc import Sequence

from rankwatch.base.text import name_ranks, plural
from rankwatch.detectors.detector import UNDECIDED, Detector, Undecided
from rankwatch.detectors.words import locate
from rankwatch.schema.checks import Reduction
from rankwatch.schema.finding import Finding, Kind, Severity, first_of
from rankwatch.state.check_results import Divergence
from rankwatch.state.job import Job

MIN_STEPS = 100  # A script that averages its weights periodically has usually done so within this many steps.
LISTED_PARAMETERS = 32  # Limits the size of the evidence.
_CAUSES = {Kind.LR_MISMATCH, Kind.NONFINITE}  # These make weights diverge, and already have a finding.

_EXEMPT = "If it is meant to differ, name it in RANKWATCH_EXEMPT_WEIGHTS."
_WRAP_AGAIN = "Delete the wrapper and wrap the model again after the change, which also makes the weights equal."
# For each reason that a parameter's gradients aren't averaged: the finding's cause, the reason and the advice.
_UNREDUCED = {
    Reduction.OUTSIDE: (
        "outside_wrapper",
        "it is in no DDP or FSDP wrapper, so its gradients aren't averaged",
        f"Move it into the wrapped module, or give its model a wrapper of its own. {_EXEMPT}",
    ),
    Reduction.FROZEN_AT_WRAPPING: (
        "unfrozen_after_wrapping",
        "it was frozen when DDP wrapped the model, and DDP averages only the gradients that it expected then",
        _WRAP_AGAIN,
    ),
    Reduction.ADDED_AFTER_WRAPPING: (
        "added_after_wrapping",
        "it was added or replaced after DDP wrapped the model, so DDP doesn't average its gradients",
        f"{_WRAP_AGAIN} {_EXEMPT}",
    ),
    Reduction.SMALL_GROUP: (
        "small_group",
        "its process group or mesh has only some of the ranks, so each such group trains a model of its own",
        "Give the wrapper all data-parallel ranks. To shard within a node, give FSDP the whole two-dimensional mesh. "
        "If the groups are meant to differ, state RANKWATCH_LAYOUT.",
    ),
}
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
    diverged = sorted(check_results.diverged.values(), key=_precedence)
    # Parameters are checked in rotation, so in a large model one may not be checked again for a long time. Other
    # parameters that differ later count as proof that it lasted, unless any has become equal again since.
    latest = max((each.last_step for each in diverged), default=0)
    lasting = [
        each
        for each in diverged
        if (latest if each.first_step > check_results.healed_at else each.last_step) - each.first_step >= MIN_STEPS
    ]
    if before is not None and not lasting:
        name = before.evidence["parameter"]
        mended = check_results.averaged or (
            name in check_results.compared and all(each.name != name for each in diverged)
        )
        return [] if mended else UNDECIDED
    if not lasting or (before is None and check_results.kinds_found & _CAUSES):
        return []
    return [_finding(job, lasting[0], diverged, before)]


def _precedence(each: Divergence) -> tuple[bool, bool, int, int]:
    """The surest comes first. Whatever makes replicas differ within a group makes the groups differ too."""
    return each.inferred, each.reduction is Reduction.SMALL_GROUP, each.first_step, each.position


def _finding(job: Job, first: Divergence, diverged: list[Divergence], before: Finding | None) -> Finding:
    # Keep the first culprits, since their bad gradients spread the fault to other ranks.
    ranks = before.ranks if before and before.ranks else first.odd_ranks
    step = min(first.first_step, before.step or first.first_step) if before else first.first_step
    names = list(dict.fromkeys(each.name for each in diverged))
    rest = set(first.ranks) - set(ranks) if ranks else set()
    who = f"between {name_ranks(ranks)} and {name_ranks(rest)}" if rest else f"among {name_ranks(first.ranks)}"
    details = [("culprit", locate(job, ranks))] * bool(ranks)
    cause, reason, advice = _UNREDUCED.get(first.reduction, (None, "", _SOME_DIFFER if ranks else _ALL_DIFFER))
    details += [("reason", reason)] * bool(reason)
    if any(len(side) > 1 for side in first.sides):
        more = "; and more" * (sum(map(len, first.sides)) < len(first.ranks))
        details.append(("groups", "; ".join(map(name_ranks, first.sides)) + more))
    details.append(
        ("extent", f"{len(names):,} of {plural(len(job.check_results.compared), 'parameter')} compared so far")
    )
    return Finding(
        kind=Kind.WEIGHT_DIVERGENCE,
        severity=Severity.WARNING if first.inferred else Severity.CRITICAL,
        ranks=ranks,
        cause=cause,
        step=step,
        summary=f"{first.name} differs {who}, first seen at step {step}",
        advice=advice,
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
