"""`uneven_work`: in each step, the ranks wait for whichever has most to compute."""

from rankwatch.advice.evidence import Evidence
from rankwatch.advice.proposal import Proposal
from rankwatch.advice.words import per_step
from rankwatch.base.text import name_ranks
from rankwatch.state.critical_path import Part

UNEVEN_SIZES = 1.05  # The largest batch of a step, over the mean one.
# Equal work varies by a few percent, and the slowest of many ranks by more. No sampler can even that out. So if the
# batches have equal sizes, only a larger loss than this share of the time counts.
NOISE_SHARE = 0.09
DEAL = """\
# Deal each step's samples out by cost, such as length, so that every rank gets the same total.
ordered = sorted(global_batch, key=cost)
own = ordered[rank :: {twice}] + ordered[{last} - rank :: {twice}]"""


def advise(evidence: Evidence) -> Proposal | None:
    path, passes = evidence.path, evidence.path.part(Part.PASSES)
    # Ranks that differ without waiting for each other, as in local SGD, lose nothing.
    lost = min(passes.most_seconds - passes.mean_seconds, path.wait_seconds - path.transfer_seconds)
    sizes_differ = path.largest_size > UNEVEN_SIZES * path.mean_size
    is_one_stall = passes.longest_seconds - passes.most_seconds / path.rows > lost / 2
    if not evidence.compares_waits or is_one_stall or lost <= (0 if sizes_differ else NOISE_SHARE * path.seconds):
        return None
    ranks, twice = evidence.ranks_with(Part.PASSES), 2 * evidence.world_size
    summary = f"Ranks wait {per_step(evidence, lost)} for whichever has most to compute."
    change = DEAL.format(twice=twice, last=twice - 1)
    if sizes_differ:
        summary += f" A step's largest batch is {path.largest_size / path.mean_size:.2g} times the mean."
    if ranks:
        summary += f" That is nearly always {name_ranks(ranks)}."
        if not sizes_differ:
            change = f"# If {name_ranks(ranks)} has no more work than the others, replace the hardware.\n{change}"
    loader = evidence.script.loader
    return Proposal(evens_out=True, ranks=ranks, where=loader.where if loader else None, summary=summary, change=change)
