"""`checkpoint`: training stops while checkpoints are written."""

import math

from rankwatch.advice.evidence import Evidence
from rankwatch.advice.losses import MAX_RARER_PAUSES, rarer_by
from rankwatch.advice.proposal import Proposal
from rankwatch.advice.words import each_time, on_ranks
from rankwatch.state.critical_path import Part

IN_A_THREAD = """\
state = {name: value.to("cpu", copy=True) for name, value in model.state_dict().items()}
threading.Thread(target=torch.save, args=(state, path)).start()  # Copy the optimizer's state likewise."""
ASYNC_SAVE = "future = dcp.async_save(state, checkpoint_id=path)  # Call future.result() before the next save."


def advise(evidence: Evidence) -> Proposal | None:
    if not evidence.recurs(Part.CHECKPOINT):
        return None
    saving, interval = evidence.seconds(Part.CHECKPOINT), evidence.interval_steps(Part.CHECKPOINT)
    ranks, where = evidence.ranks_with(Part.CHECKPOINT), evidence.script.checkpoint_line
    change = (
        ASYNC_SAVE if "checkpoint_id" in evidence.source(where) or "dcp." in evidence.source(where) else IN_A_THREAD
    )
    # A save in the background must end before the next begins.
    times = math.ceil(saving / max(evidence.path.seconds - saving, 0.01 * saving))
    if times > 1:
        every = f"every {times * interval:,} steps or more" if interval else f"{times} times less often"
        change = f"# Save in the background, and {every}, so that each save ends before the next.\n{change}"
    share = 1.0
    if evidence.script.trainer == "transformers" and interval:  # It can't save in the background.
        times = rarer_by(saving, evidence.path.seconds - saving, MAX_RARER_PAUSES)
        share, change = 1 - 1 / times, f'TrainingArguments(..., save_strategy="steps", save_steps={times * interval})'
    return Proposal(
        removes={Part.CHECKPOINT: share},
        ranks=ranks,
        where=where,
        summary=f"Saving a checkpoint takes {each_time(evidence, Part.CHECKPOINT)}{on_ranks(ranks)}.",
        change=change,
    )
