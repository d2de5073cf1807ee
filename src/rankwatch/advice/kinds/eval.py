"""`eval`: training stops for evaluation that could be shared among the ranks, or be rarer."""

from rankwatch.advice.evidence import Evidence
from rankwatch.advice.losses import MAX_RARER_PAUSES, rarer_by
from rankwatch.advice.proposal import Proposal
from rankwatch.advice.words import each_time, on_ranks
from rankwatch.state.critical_path import Part

SHARE_OUT = """\
# Evaluate on every rank, and all_reduce the metrics.
DataLoader(eval_set, ..., sampler=DistributedSampler(eval_set, shuffle=False))"""


def advise(evidence: Evidence) -> Proposal | None:
    path, script, totals = evidence.path, evidence.script, evidence.path.part(Part.EVAL)
    # A pass without gradients in most steps, with no loader of its own, is part of training, as a teacher model is.
    is_training = 2 * totals.occurrences > path.rows and script.eval_line is None
    if not evidence.recurs(Part.EVAL) or is_training:
        return None
    ranks, interval = evidence.ranks_with(Part.EVAL), evidence.interval_steps(Part.EVAL)
    shares_out = bool(ranks) and not evidence.has_stages
    left = totals.mean_seconds if shares_out else totals.most_seconds
    times = rarer_by(left, path.seconds - totals.most_seconds, MAX_RARER_PAUSES)
    changes = [SHARE_OUT] if shares_out else []
    if times > 1 and interval and script.trainer == "transformers":
        changes.append(f'TrainingArguments(..., eval_strategy="steps", eval_steps={times * interval})')
    elif times > 1 and interval:
        changes.append(
            f"if step % {times * interval} == 0:  # Or evaluate on 1/{times} of the samples.\n    evaluate()"
        )
    elif times > 1:
        changes.append(f"# Evaluate {times} times less often, or on 1/{times} of the samples.")
    return Proposal(
        removes={Part.EVAL: 1 - left / times / totals.most_seconds},
        ranks=ranks,
        where=script.eval_line,
        summary=f"Evaluation takes {each_time(evidence, Part.EVAL)}{on_ranks(ranks)}.",
        change="\n".join(changes),
    )
