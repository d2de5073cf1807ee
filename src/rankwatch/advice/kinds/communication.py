"""`communication`: transfers that no computation overlaps."""

from rankwatch.advice.evidence import Evidence
from rankwatch.advice.losses import compute_seconds, rarer_by, redundant_share
from rankwatch.advice.proposal import Proposal
from rankwatch.advice.words import per_step
from rankwatch.schema.script_facts import Activity

MAX_RARER = 8  # Accumulating multiplies the batch, and few jobs can take a much larger one.
OWN_CALL_SHARE = 0.5  # If the script's own collectives explain this share of the transfer, the advice is about them.
OVERLAP = """\
work = dist.all_reduce(..., async_op=True)  # Start each collective as soon as its tensor is ready,
...
work.wait()  # and wait only where the result is needed. DDP does this for gradients."""


def advise(evidence: Evidence) -> Proposal | None:
    path, script = evidence.path, evidence.script
    share = 1 - redundant_share(evidence)
    exposed = path.transfer_seconds * share
    # In the mean of several steps, every rank has waited for some other, so the least wait is more than the transfer.
    if not evidence.compares_waits or not exposed or 2 * path.merged_seconds > path.seconds:
        return None
    summary = f"Even the last rank to arrive waits {per_step(evidence, exposed)} for transfers that nothing overlaps."
    is_wrapped = script.accumulation is not None and script.accumulation.synced_passes > 0
    if evidence.sampled_seconds(Activity.WAITING) >= OWN_CALL_SHARE * exposed or not is_wrapped:
        hidden = min(compute_seconds(evidence) / exposed, 1.0)  # A transfer can hide only behind computation.
        where = evidence.line_for(exposed, Activity.WAITING) or script.backward_line
        return Proposal(removes_transfer=share * hidden, where=where, summary=summary, change=OVERLAP)
    assert script.accumulation is not None
    times = rarer_by(exposed, path.seconds - path.transfer_seconds, MAX_RARER)
    passes = times * script.accumulation.passes
    if script.is_ddp:
        change = f"# Reduce gradients once in {passes} micro-batches. That makes the batch {times} times as large.\n"
        change += f"with nullcontext() if index % {passes} == {passes - 1} else model.no_sync():\n"
        change += "    loss_of(model, batch).backward()"
        if not script.has_comm_hook:
            change += "\n# To keep the batch, halve the bytes instead, for a smaller gain:\n"
            change += "# model.register_comm_hook(None, default_hooks.bf16_compress_hook)"
    else:  # FSDP gathers its parameters for every micro-batch, so accumulating wouldn't help.
        change = f"# Give each rank {times} times as many samples in a pass, so that each transfer serves more work.\n"
        change += f"DataLoader(..., batch_size={times} * batch_size)"
    return Proposal(
        removes_transfer=share * (1 - 1 / times), where=script.backward_line, summary=summary, change=change
    )
