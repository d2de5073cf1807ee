"""`redundant_sync`: gradients are reduced on micro-batches that lead to no step."""

from rankwatch.advice.evidence import Evidence
from rankwatch.advice.losses import redundant_share
from rankwatch.advice.proposal import Proposal
from rankwatch.advice.words import per_step
from rankwatch.schema.script_facts import Activity


def advise(evidence: Evidence) -> Proposal | None:
    script, share = evidence.script, redundant_share(evidence)
    if not share or script.accumulation is None or not evidence.sees_waiting or evidence.has_stages:
        return None
    passes, lost, where = script.accumulation.passes, share * evidence.path.transfer_seconds, script.backward_line
    is_last = f"index % {passes} == {passes - 1}"
    if script.is_ddp:
        change = f"with nullcontext() if {is_last} else model.no_sync():  # Around both forward and backward.\n"
        change += "    loss_of(model, batch).backward()"
    elif script.accumulation.synced_passes:
        change = f"model.set_requires_gradient_sync({is_last})  # With FSDP1, use model.no_sync().\n"
        change += "# Each rank then holds whole gradients between micro-batches, which takes memory."
    else:
        where = evidence.line_for(lost, Activity.WAITING)
        change = f"if {is_last}:\n    {evidence.source(where) or 'dist.all_reduce(parameter.grad)'}"
    summary = f"A step has {passes} micro-batches, and gradients are reduced before the last of them too. "
    return Proposal(
        removes_transfer=share, where=where, summary=f"{summary}That takes {per_step(evidence, lost)}.", change=change
    )
