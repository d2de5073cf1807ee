"""`epoch_start`: the job stops at each epoch, to start loader workers or to reshuffle."""

from rankwatch.advice.evidence import Evidence
from rankwatch.advice.losses import shuffling_share
from rankwatch.advice.proposal import Proposal
from rankwatch.advice.words import each_time, loader_call, on_ranks, per_step
from rankwatch.base.text import plural
from rankwatch.schema.script_facts import Activity
from rankwatch.state.critical_path import Part

SHUFFLE_INDICES = """\
# Prepare the data once, before the first epoch. In each epoch, shuffle only its indices.
order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(epoch))"""
ONE_LONG_EPOCH = """\
# Let one sampler run through all the epochs, so that the workers never run dry.
DataLoader(..., sampler=RandomSampler(dataset, num_samples=epochs * len(dataset)))"""


def advise(evidence: Evidence) -> Proposal | None:
    shares = {Part.EPOCH_START: 1.0} | {part: shuffling_share(evidence, part) for part in (Part.SCRIPT, Part.INPUT)}
    removes = {part: share for part, share in shares.items() if share and evidence.recurs(part)}
    if not removes:
        return None
    lost = sum(evidence.seconds(part) * share for part, share in removes.items())
    main = max(removes, key=lambda part: evidence.seconds(part) * removes[part])
    ranks, loader = evidence.ranks_with(main), evidence.script.loader
    cost = each_time(evidence, main) if main is Part.EPOCH_START else per_step(evidence, lost)
    summary = f"Starting an epoch takes {cost}{on_ranks(ranks)}."
    shuffles = evidence.line_for(lost, Activity.SAMPLER if main is Part.EPOCH_START else Activity.SHUFFLING)
    if shuffles or main is not Part.EPOCH_START or loader is None:
        where, change = shuffles, SHUFFLE_INDICES
    elif not loader.num_workers:
        where, change = evidence.line_for(lost, Activity.LOADING) or loader.where, SHUFFLE_INDICES
    elif loader.persistent_workers:
        where, change = loader.where, ONE_LONG_EPOCH
    else:
        summary += f" The loader starts its {plural(loader.num_workers, 'worker')} anew each time."
        where = loader.where
        change = loader_call(evidence, num_workers=loader.num_workers, persistent_workers=True)
    return Proposal(removes=removes, ranks=ranks, where=where, summary=summary, change=change)
