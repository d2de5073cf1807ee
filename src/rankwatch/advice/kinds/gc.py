"""`gc`: Python's garbage collector stops the training thread."""

from rankwatch.advice.evidence import Evidence
from rankwatch.advice.proposal import Proposal
from rankwatch.advice.words import on_ranks, per_step
from rankwatch.state.critical_path import Part

RARER = 100  # Collections still happen, so that reference cycles can't fill the memory.


def advise(evidence: Evidence) -> Proposal | None:
    if not evidence.recurs(Part.GC):
        return None
    where, ranks = evidence.script.gc_line, evidence.ranks_with(Part.GC)
    summary = f"The garbage collector takes {per_step(evidence, evidence.seconds(Part.GC))}{on_ranks(ranks)}."
    every = RARER * (evidence.interval_steps(Part.GC) or 1)
    change = f"if step % {every} == 0:  # On the same step on every rank.\n    gc.collect()"
    if "collect(" in evidence.source(where):
        summary += " The script calls it."
    else:
        change = f"gc.freeze()  # Before the loop, once the model and the data are built.\ngc.disable()\n...\n{change}"
    return Proposal(removes={Part.GC: 1 - 1 / RARER}, ranks=ranks, where=where, summary=summary, change=change)
