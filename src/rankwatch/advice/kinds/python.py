"""`python`: the script's own code between the phases takes time, as for logging, metrics or copies."""

from rankwatch.advice.evidence import Evidence
from rankwatch.advice.losses import OWN_CODE, hidden_script_seconds, script_seconds
from rankwatch.advice.proposal import Proposal
from rankwatch.advice.words import on_ranks, per_step
from rankwatch.schema.script_facts import Activity
from rankwatch.state.critical_path import Part

RARER = 50  # Enough to remove nearly all the time, and a common interval for logging.


def advise(evidence: Evidence) -> Proposal | None:
    if not evidence.sees_waiting:
        return None
    between = script_seconds(evidence) - hidden_script_seconds(evidence) if evidence.recurs(Part.SCRIPT) else 0.0
    # On a GPU, the host's samples don't show whether the device had to wait.
    in_forward = 0.0 if evidence.on_gpus else max((node.aside_in_forward_ratio for node in evidence.nodes), default=0.0)
    seconds = {
        Part.SCRIPT: between,
        Part.PASSES: min(in_forward * evidence.path.seconds, evidence.seconds(Part.PASSES)),
    }
    if not (lost := sum(seconds.values())):
        return None
    where = evidence.line_for(lost, Activity.ASIDE) or evidence.line_for(lost, *OWN_CODE)
    main = max(seconds, key=seconds.__getitem__)
    ranks, interval = evidence.ranks_with(main), evidence.interval_steps(main) or 1
    summary = f"The script's own code between phases takes {per_step(evidence, lost)}{on_ranks(ranks)}."
    if interval > 1:
        summary += f" It runs about every {interval:,} steps."
    statement = evidence.source(where) or "...  # logging, metrics and copies"
    return Proposal(
        removes={part: (1 - 1 / RARER) * own / evidence.seconds(part) for part, own in seconds.items() if own},
        ranks=ranks,
        where=where,
        summary=summary,
        change=f"if step % {RARER * interval} == 0:  # Or hand it to a background thread.\n    {statement}",
    )
