"""`not_learning`: steps go by, and the weights that the loss depends on don't change.

Each rank checks that by itself, and reports a `Symptom`.
"""

from collections.abc import Sequence

from rankwatch.base.text import name_ranks, plural
from rankwatch.detectors.detector import UNDECIDED, Detector, Undecided
from rankwatch.detectors.words import locate
from rankwatch.schema.finding import Finding, Kind, Severity, first_of
from rankwatch.schema.symptoms import Cause, Symptom
from rankwatch.state.job import Job

# If several hold, the first is reported. It would stop training even if the later ones were mended.
_CAUSES = (Cause.STALE_OPTIMIZER, Cause.SKIPPED_STEPS, Cause.ZERO_RATE)
# If a finding of this kind holds, it already reports the same fault.
_EXPLAINED_BY = {Cause.SKIPPED_STEPS: Kind.NONFINITE, Cause.ZERO_RATE: Kind.LR_MISMATCH}

_FELL = (
    "Check that the schedule's length is in the unit that it is stepped in: one that is given in epochs and stepped "
    "with every batch ends early. After a resume, check its last step. If it is meant to be over, stop the job."
)
_NEVER_ROSE = "Check the configured rate, and that scheduler.step() is called: a warm-up stays at 0 until it is."
_SKIPPED = (
    "Find the operation whose gradient is NaN or infinite with torch.autograd.set_detect_anomaly(True), such as the "
    "square root or the norm of 0. If float16 overflows, try bfloat16."
)
_SCALE_STUCK = "The scale should halve at each skip. Build the GradScaler once, and give its update() no fixed scale."
_STALE = (
    "Build the optimizer after the model is final: after load_state_dict(assign=True), deepcopy, a new head or "
    "adapters, and after FSDP has wrapped it."
)


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding] | Undecided:
    before = first_of(Kind.NOT_LEARNING, open_findings)
    described = job.peer_groups.symptoms
    for cause in _CAUSES:
        found = {rank: each for rank, own in described.items() for each in own if each.cause is cause}
        if found:
            return [_finding(job, found, before)]
    return UNDECIDED if job.awaited_agents else []


def _finding(job: Job, found: dict[int, Symptom], before: Finding | None) -> Finding:
    first = min(found.values(), key=lambda symptom: symptom.since_step)
    is_same = before is not None and before.cause == first.cause.value
    step = before.step if before and is_same and before.step is not None else _onset(job, first, min(found))
    ranks = tuple(sorted(found)) if _spares_others(job, found) else ()
    summary, advice, details = _describe(first, step)
    return Finding(
        kind=Kind.NOT_LEARNING,
        severity=Severity.CRITICAL,
        ranks=ranks,
        cause=first.cause.value,
        step=step,
        summary=f"on {name_ranks(ranks)}, {summary}" if ranks else summary,
        advice=advice,
        details=(*[("culprit", locate(job, ranks))] * bool(ranks), *details),
        evidence={"optimizer": first.optimizer or None, "at_step": first.found_step, "affected_ranks": len(found)}
        | _figures(first),
    )


def _figures(symptom: Symptom) -> dict[str, object]:
    if symptom.cause is Cause.ZERO_RATE:
        return {"rate": symptom.rate, "highest_rate": symptom.highest_rate}
    if symptom.cause is Cause.SKIPPED_STEPS:
        return {"skipped": symptom.count, "loss_scale": symptom.loss_scale}
    return {"parameter": symptom.parameter, "untrained_parameters": symptom.count}


def _spares_others(job: Job, found: dict[int, Symptom]) -> bool:
    """Whether some ranks don't have the fault. Ranks check at different steps, so wait two rounds for the others."""
    rounds, found_step = job.check_results.rounds, max(symptom.found_step for symptom in found.values())
    return len(found) < len(job.ranks) and len(rounds) > 1 and rounds[-2].step > found_step


def _onset(job: Job, symptom: Symptom, rank: int) -> int:
    """The step at which it began. A rank sees a zero rate only at its next round, but recent steps' rates are kept."""
    step = symptom.since_step
    if symptom.cause is Cause.ZERO_RATE:
        for earlier, rates in reversed(job.window.rates):
            if earlier < symptom.since_step:
                if not rates[rank] or any(rates[rank]):
                    break
                step = earlier
    return step


def _describe(symptom: Symptom, step: int) -> tuple[str, str, list[tuple[str, str]]]:
    """The summary, the advice and the details."""
    if symptom.cause is Cause.ZERO_RATE:
        rate = "almost 0" if symptom.rate else "0"
        summary = f"the learning rate of {symptom.optimizer} has been {rate} since step {step}, so no weight changes"
        if not symptom.highest_rate:
            return summary, _NEVER_ROSE, []
        return summary, _FELL, [("rate", f"it fell from {symptom.highest_rate:.3g} to {symptom.rate:.2g}")]
    if symptom.cause is Cause.SKIPPED_STEPS:
        since = f"since step {step}" if step > 1 else "since the start"
        if symptom.loss_scale is None:
            return f"no update has been made {since}, and the gradients are NaN or infinite each time", _SKIPPED, []
        summary = f"the loss scaler has skipped every update of {symptom.optimizer} {since}"
        scale = "scale", f"{symptom.loss_scale:.6g} after {symptom.count} skips in a row"
        return summary, _SCALE_STUCK if symptom.loss_scale > 1 else _SKIPPED, [scale]
    what = "some parameters" if symptom.is_partial else "only parameters"
    example = f", such as {symptom.parameter}" * bool(symptom.parameter)
    untrained = f"{plural(symptom.count, 'parameter')} with gradients and in no optimizer{example}"
    summary = f"{symptom.optimizer} holds {what} that the model doesn't train with, since step {step}"
    return summary, _STALE, [("stuck", untrained)]


def _is_explained(finding: Finding, everything: Sequence[Finding]) -> bool:
    """A NaN loss makes a scaler skip, and a rate that is zero on some ranks only is a mismatch."""
    return any(other.kind is _EXPLAINED_BY.get(Cause(finding.cause)) for other in everything)


DETECTOR = Detector(kinds={Kind.NOT_LEARNING}, detect=detect, is_explained=_is_explained)
