"""`padding`: the model computes on positions that hold no data."""

from statistics import fmean

from rankwatch.advice.evidence import Evidence
from rankwatch.advice.proposal import Proposal
from rankwatch.state.critical_path import Part

ENOUGH_SHARE = 0.8  # If padding only to each batch's longest sample removes this share, that simpler change is advised.
TRIM = """\
# In the collate function, pad only to the batch's longest sample. For a tokenizer, that is padding="longest".
pad_sequence(samples, batch_first=True, padding_value=pad_id)"""
GROUP = """\
# Batch samples of similar length, or pack them, and pad only to the batch's longest.
order = sorted(range(len(dataset)), key=lengths.__getitem__)
batches = [order[start : start + batch_size] for start in range(0, len(order), batch_size)]  # Shuffle these.
DataLoader(dataset, batch_sampler=batches[rank::world_size], collate_fn=pad_to_longest)"""


def advise(evidence: Evidence) -> Proposal | None:
    seen = [script.padding for script in evidence.scripts if script.padding is not None]
    if not seen:
        return None
    padding = fmean(each.padding_ratio for each in seen)
    trimmable = min(each.trimmable_ratio for each in seen)  # The rank with the longest batch sets the pace.
    is_enough, loader = trimmable >= ENOUGH_SHARE * padding, evidence.script.loader
    return Proposal(
        removes={Part.PASSES: trimmable if is_enough else padding},
        where=loader.where if loader else None,
        summary=f"{padding:.0%} of the positions in a batch are padding, and {trimmable:.0%} lie beyond its longest "
        "sample. The gain assumes that forward and backward take time in proportion to positions.",
        change=TRIM if is_enough else GROUP,
    )
