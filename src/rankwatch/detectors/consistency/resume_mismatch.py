"""`resume_mismatch`: an attempt doesn't go on from where the checkpoint that it loaded left off.

People change the rate or the data on purpose when they resume. So a difference from the checkpoint is not enough: the
attempt must be back where training began.
"""

from collections.abc import Sequence
from statistics import median

from rankwatch.detectors.detector import UNDECIDED, Detector, Undecided
from rankwatch.schema.checkpoints import FOLLOWED_STEPS, OptimizerState
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.state.job import Job
from rankwatch.state.lineage import Resumption

SAME_RATE_RATIO = 0.01  # A schedule that starts again repeats its rates exactly, give or take rounding.
OTHER_RATE_RATIO = 0.05  # Further than a schedule moves in the step by which a resume is often off.
WARM_UP_RATIO, WARM_UP_GROWTH = 0.5, 1.2  # A rate this far below the checkpoint's, and growing so fast, is warming up.
MIN_OPTIMIZER_STEPS = 5  # A count that is back at 0 or 1 from fewer steps than this may be off by one.
MIN_LOSSES = 3  # On each side of the checkpoint. One bad batch is no jump.
JUMP_DEVIATIONS = 9.0  # In median absolute deviations, which is 6 standard deviations of normal noise.
# The least jump, over the loss before. It is larger if the weights are the checkpoint's, since the data may explain it.
JUMP_RATIO, SAME_WEIGHTS_JUMP_RATIO = 0.2, 0.5

_ADVICE = {
    "learning_rate": "Save the scheduler's state_dict() in the checkpoint, and load it after the optimizer's. "
    "If the script computes the rate, restore the step that it uses.",
    "optimizer_state": "Save optimizer.state_dict() in the checkpoint, and load it into the optimizer that trains.",
    "data_order": "Restore the epoch and pass it to sampler.set_epoch(). Then skip the batches that were used, or "
    "save the loader's state with torchdata's StatefulDataLoader.",
    "loss": "Check that every weight and buffer is loaded: use strict=True, and look for a prefix such as module. "
    "or _orig_mod. in the keys.",
}


def detect(job: Job, _open_findings: Sequence[Finding]) -> list[Finding] | Undecided:
    resumption = job.attempt.resumption
    if resumption is None:  # A restarted job has yet to show whether it does better.
        return [] if job.aligner.step > FOLLOWED_STEPS else UNDECIDED
    found = {
        "learning_rate": _learning_rate(resumption),
        "optimizer_state": _optimizer_state(resumption),
        "data_order": _data_order(resumption),
    }
    if not (any(found.values()) and _has_same_weights(resumption)):  # Otherwise the jump follows from those.
        found["loss"] = _loss(resumption)
    return [_finding(resumption, cause, summary) for cause, summary in found.items() if summary]


def _finding(resumption: Resumption, cause: str, summary: str) -> Finding:
    checkpoint = resumption.checkpoint
    saved = f"the checkpoint that attempt {resumption.attempt_number} saved after its step {checkpoint.step:,}"
    return Finding(
        kind=Kind.RESUME_MISMATCH,
        severity=Severity.WARNING,
        cause=cause,
        step=resumption.start.step + 1,
        summary=summary,
        advice=_ADVICE[cause],
        details=(("resumed", f"from {saved}"),),
        evidence={"attempt": resumption.attempt_number, "checkpoint_step": checkpoint.step},
    )


def _optimizers(resumption: Resumption) -> list[tuple[OptimizerState, OptimizerState]]:
    """Each optimizer as it is now, and as it was in the checkpoint."""
    saved = {each.name: each for each in resumption.checkpoint.optimizers}
    return [(each, saved[each.name]) for each in resumption.start.optimizers if each.name in saved]


def _learning_rate(resumption: Resumption) -> str | None:
    at_first = {each.name: each.rates for each in resumption.beginning.optimizers}
    for now, saved in _optimizers(resumption):
        if not (now.rates and saved.rates):
            continue
        first, slack = at_first.get(now.name), max(saved.rates) - min(saved.rates)
        low, high = (
            (min(saved.rates) - slack) * (1 - OTHER_RATE_RATIO),
            (max(saved.rates) + slack) * (1 + OTHER_RATE_RATIO),
        )
        before, last = (now.rates[0], *now.rates)[-2:]
        if first and first[-1] > first[0] and last < before:  # Near its end, a decay passes the warm-up's rates.
            continue
        # An optimizer's state holds its rate. So with a new scheduler, only the second step shows the fault.
        for rate in (rate for rate in now.rates if not low <= rate <= high):
            if first and min(first) * (1 - SAME_RATE_RATIO) <= rate <= max(first) * (1 + SAME_RATE_RATIO):
                return f"the learning rate is back at {rate:.3g}, as when training began, and was {saved.rates[0]:.3g}"
        if WARM_UP_GROWTH * before < last < WARM_UP_RATIO * low:
            return f"the learning rate is warming up again from {before:.3g}, and was {saved.rates[0]:.3g}"
    return None


def _optimizer_state(resumption: Resumption) -> str | None:
    for now, saved in _optimizers(resumption):
        was_reset = now.steps is not None and now.steps <= 1 and (saved.steps or 0) >= MIN_OPTIMIZER_STEPS
        if was_reset or (saved.has_state and not now.has_state):
            had = f"had made {saved.steps:,} steps" if saved.steps else "had its momentum"
            return f"{now.name} starts with an empty state, and {had} at the checkpoint"
    return None


def _data_order(resumption: Resumption) -> str | None:
    checkpoint = resumption.checkpoint
    states = resumption.start.batches, checkpoint.batches, checkpoint.epoch, resumption.beginning.batches
    for now, following, epoch, first in ([each.whole for each in states], [each.labels for each in states]):
        if not set(now).isdisjoint(following):
            return None
        if len(set(now)) < FOLLOWED_STEPS:  # What is the same in two batches says nothing of their order.
            continue
        # With no step after the checkpoint, it may have ended an epoch. The next rightly has the same order, unless
        # the epochs are known to differ.
        was_elsewhere = bool(following) or checkpoint.is_mid_epoch
        if now == first and (was_elsewhere or (len(epoch) == FOLLOWED_STEPS and epoch != first)):
            return "the data starts again with the batches of the run's first steps"
        if now == epoch and was_elsewhere:
            return "the data starts again with the first batches of the checkpoint's epoch"
    return None


def _loss(resumption: Resumption) -> str | None:
    before, after, has_same_weights = resumption.losses_before, resumption.losses_after, _has_same_weights(resumption)
    jump = None
    # On another number of ranks, a loss that is summed over the batch has another size.
    if min(len(before), len(after)) >= MIN_LOSSES and (resumption.has_same_size or not has_same_weights):
        usual = median(before)
        least = abs(usual) * (SAME_WEIGHTS_JUMP_RATIO if has_same_weights else JUMP_RATIO)
        noise = JUMP_DEVIATIONS * median(abs(loss - usual) for loss in before)
        if min(after[:MIN_LOSSES]) > max(usual + max(least, noise), *before):
            jump = f"the loss jumps to {after[0]:.3g}, from {usual:.3g} at the checkpoint"
    is_initial = not set(resumption.start.weights).isdisjoint(resumption.beginning.weights)
    if is_initial and resumption.checkpoint.weights and not has_same_weights:
        lead = f"{jump}, and" if jump else "the checkpoint was read, but"
        return f"{lead} the weights are those that training began with"
    return jump


def _has_same_weights(resumption: Resumption) -> bool:
    return not set(resumption.start.weights).isdisjoint(resumption.checkpoint.weights)


DETECTOR = Detector(kinds={Kind.RESUME_MISMATCH}, detect=detect, one_for_each_cause=True)
