"""`duplicate_data`: the job trains on the same samples several times where it should train on new ones."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from rankwatch.base.text import name_ranks, plural
from rankwatch.detectors.detector import UNDECIDED, Detector, Undecided
from rankwatch.detectors.words import locate, verb
from rankwatch.schema.checks import LISTING_RANKS, Shard
from rankwatch.schema.finding import Finding, Kind, Severity, first_of
from rankwatch.schema.symptoms import Cause
from rankwatch.state.check_results import Round
from rankwatch.state.job import Job

# Consecutive rounds of checks, each with a new batch. This excludes a benchmark that reuses one fixed batch.
ROUNDS = 4
MIN_STEPS = 32  # The sharing must last this long, since a script may warm up on synthetic batches.
LISTED_SETS = 16  # Limits the size of the evidence.
SEED_ROUNDS = 2  # Seeds must differ in this many rounds, since one rank may be a step into its next epoch.
SAME_BATCHES, OVERLAP, WORKERS = "same_batches", "overlap", "workers"

RankSets = set[tuple[int, ...]]  # Each tuple holds ranks that had the same batch.


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding] | Undecided:
    """One finding at a time. Where several causes hold, it keeps the one that it opened with."""
    before = first_of(Kind.DUPLICATE_DATA, open_findings)
    same = _same_batches(job, before)
    verdicts = [_stale_batch(job), _workers(job), *([] if same is UNDECIDED else same)]
    found = [each for each in (*verdicts, _unequal_seeds(job) or _overlap(job)) if each is not None]
    cause = (before.cause if before else None) or SAME_BATCHES
    if found:
        first = next((each for each in found if before and each.cause == cause), found[0])
        step = before.step if before and first.cause == cause else first.step
        others = tuple(("also", each.summary) for each in found if each is not first)
        return [replace(first, step=step, details=first.details + others)]
    if before is None or cause == SAME_BATCHES:
        return same
    if before.evidence.get("seeds_differ"):
        return UNDECIDED if len(_rounds_with_batches(job)) < SEED_ROUNDS else []
    # Only the first batches' samples are listed, so a hub that was restarted later can't tell.
    return [] if cause == Cause.STALE_BATCH or job.check_results.samples.saw_start else UNDECIDED


def _finding(job: Job, cause: str, ranks: tuple[int, ...], cost: str, **fields: Any) -> Finding:
    details = ("culprit", locate(job, ranks)), ("cost", cost)
    return Finding(
        kind=Kind.DUPLICATE_DATA, severity=Severity.WARNING, cause=cause, ranks=ranks, details=details, **fields
    )


def _stale_batch(job: Job) -> Finding | None:
    symptoms = job.peer_groups.symptoms
    found = [(rank, each) for rank, own in symptoms.items() for each in own if each.cause is Cause.STALE_BATCH]
    if not found:
        return None
    ranks, step = tuple(sorted({rank for rank, _ in found})), min(each.since_step for _, each in found)
    in_loader = any(each.in_loader for _, each in found)
    advice = (
        "The loader gives that batch each time. Make its iterator once, and not with next(iter(loader)) in the loop, "
        "and check that the dataset uses its index."
        if in_loader
        else "The model gets that input each time. Check that the loop passes on the batch that it has just fetched, "
        "and that it neither restarts its generator nor seeds it again."
    )
    return _finding(
        job,
        Cause.STALE_BATCH.value,
        ranks,
        "no other data is being trained on there",
        step=step,
        summary=f"{name_ranks(ranks)} {verb(ranks, 'has', 'have')} used one batch in every step since step {step}",
        advice=f"{advice} If that is on purpose, set RANKWATCH_IGNORE=duplicate_data.",
        evidence={"in_loader": in_loader},
    )


def _workers(job: Job) -> Finding | None:
    if not (found := job.check_results.samples.between_workers):
        return None
    ranks = tuple(sorted(found))
    count, copied = found[ranks[0]]
    return _finding(
        job,
        WORKERS,
        ranks,
        f"{copied.share:.0%} of the samples so far were copies{_only_first_ranks(job)}",
        step=copied.first_step,
        summary=f"the {count} loader workers of {name_ranks(ranks)} yield the same samples, first seen at step "
        f"{copied.first_step}",
        advice="Each worker runs its own copy of the dataset. Split an IterableDataset by "
        "torch.utils.data.get_worker_info() as well as by rank, and seed its own generators by the worker's id.",
        evidence={"workers": count, "copied_ratio": copied.share},
    )


def _overlap(job: Job) -> Finding | None:
    groups = job.check_results.samples.between_ranks.items()
    found = [copied for (group, _), copied in groups if group or _syncs_in_every_step(job, copied.readers[0])]
    if not found:
        return None
    ranks = tuple(sorted({rank for copied in found for rank in copied.readers}))
    step, share = min(copied.first_step for copied in found), max(copied.share for copied in found)
    return _finding(
        job,
        OVERLAP,
        ranks,
        f"at least {share:.1%} of the samples so far were copies{_only_first_ranks(job)}",
        step=step,
        summary=f"the shards of {name_ranks(ranks)} overlap, so they repeat samples, first seen at step {step}",
        advice="Shuffle with one seed on all ranks and split afterwards, as DistributedSampler does. If the shards are "
        "ranges or lists of files, check their bounds.",
        evidence={"copied_ratio": share},
    )


def _syncs_in_every_step(job: Job, rank: int) -> bool:
    """Whether a rank with no wrapper averages its gradients by hand. If not, it may train a model of its own."""
    report = job.ranks[rank].report
    return sum(report.sequences) >= report.steps


def _only_first_ranks(job: Job) -> str:
    return f"; only the first {LISTING_RANKS} ranks are checked" * (job.world_size > LISTING_RANKS)


def _unequal_seeds(job: Job) -> Finding | None:
    """An overlap that the samplers show by themselves, in a dataset of any size and whatever its augmentation."""
    recent = _rounds_with_batches(job)[-SEED_ROUNDS:]
    if len(recent) < SEED_ROUNDS or not (sets := _ranks_by_seed(recent[-1])) or not _ranks_by_seed(recent[0]):
        return None
    ranks = tuple(sorted(rank for own in sets for rank in own))
    missed = math.prod(1 - len(own) / len(ranks) for own in sets)
    return _finding(
        job,
        OVERLAP,
        ranks,
        f"each epoch leaves out about {missed:.0%} of the samples, and repeats as many",
        step=recent[0].step,
        summary=f"the shards of {name_ranks(ranks)} overlap, because their samplers shuffle differently",
        advice="Give DistributedSampler the same seed on every rank, and call set_epoch() with the same epoch on each.",
        evidence={"copied_ratio": missed, "seeds_differ": True, "sets": sets[:LISTED_SETS]},
    )


def _ranks_by_seed(checked: Round) -> list[list[int]]:
    """The first ranks that divide one dataset between them with several seeds, grouped by seed."""
    dividing: dict[tuple[float, ...], list[int]] = {}
    for rank, check in checked.batches.items():
        if check.values[Shard.REPLICAS]:
            key = check.group, check.values[Shard.SAMPLES], check.values[Shard.REPLICAS]
            dividing.setdefault(key, []).append(rank)
    for (_, _, replicas), ranks in dividing.items():
        by_seed: dict[float, list[int]] = {}
        for rank in ranks:
            by_seed.setdefault(checked.batches[rank].values[Shard.SEED], []).append(rank)
        shards = {checked.batches[rank].values[Shard.REPLICA] for rank in ranks}
        # With more ranks than replicas, each node may divide a dataset of its own.
        if len(by_seed) > 1 and len(ranks) == replicas == len(shards):
            return list(by_seed.values())
    return []


def _rounds_with_batches(job: Job) -> list[Round]:
    return [each for each in job.check_results.rounds if each.batches]


def _same_batches(job: Job, before: Finding | None) -> list[Finding] | Undecided:
    rounds = _rounds_with_batches(job)
    sharing = _ranks_sharing_a_batch(job, rounds[-1]) if rounds else set()
    if rounds and not sharing:
        return []
    recent = rounds[-ROUNDS:]
    sharing = sharing.intersection(*(_ranks_sharing_a_batch(job, earlier) for earlier in recent[:-1]))
    sets = sorted(ranks for ranks in sharing if len({each.batches[ranks[0]].key for each in recent}) == ROUNDS)
    since = min((job.check_results.shared_since[members[0]] for members in sets), default=None)
    if since is None or recent[-1].step - since < MIN_STEPS:
        return UNDECIDED
    ranks = tuple(sorted(rank for members in sets for rank in members))
    step = before.step if before and before.cause in (SAME_BATCHES, None) else since
    wasted = (len(ranks) - len(sets)) / len(recent[-1].batches)
    more = f", as do the ranks of {plural(len(sets) - 1, 'more set')}" * (len(sets) > 1)
    return [
        Finding(
            kind=Kind.DUPLICATE_DATA,
            severity=Severity.WARNING,
            ranks=ranks,
            cause=SAME_BATCHES,
            step=step,
            summary=f"{name_ranks(sets[0])} train on the same batches{more}, first seen at step {step}",
            advice="Give the loader a DistributedSampler, or shard or seed the data by the global rank. "
            "If these ranks are meant to share their batches, state RANKWATCH_LAYOUT.",
            details=(("culprit", locate(job, ranks)), ("cost", f"{wasted:.0%} of each step's samples are copies")),
            evidence={"sets": [list(members) for members in sets[:LISTED_SETS]], "at_step": recent[-1].step},
        )
    ]


def _ranks_sharing_a_batch(job: Job, checked: Round) -> RankSets:
    """The sets of ranks that had the same batch in this round, within each data-parallel group."""
    layout = job.peer_groups.layout
    dp_stride = job.peer_groups.stride_of("dp")
    groups: dict[int, dict[int, list[int]]] = {}
    for rank, check in checked.batches.items():
        first_rank = rank - rank // dp_stride % layout.get("dp", 1) * dp_stride  # Identifies its data-parallel group.
        if layout or check.group:
            groups.setdefault(first_rank if layout else check.group, {}).setdefault(check.key, []).append(rank)
    return {
        tuple(ranks)
        for ranks_by_batch in groups.values()
        if layout or not _is_in_blocks(list(ranks_by_batch.values()))
        for ranks in ranks_by_batch.values()
        if len(ranks) > 1
    }


def _is_in_blocks(ranks_by_batch: list[list[int]]) -> bool:
    """Whether the ranks share batches in equal blocks of consecutive ranks.

    Context parallelism does this on purpose, inside one data-parallel group.
    """
    joined = [rank for ranks in ranks_by_batch for rank in ranks]
    return len(ranks_by_batch) > 1 and len(set(map(len, ranks_by_batch))) == 1 and joined == sorted(joined)


DETECTOR = Detector(kinds={Kind.DUPLICATE_DATA}, detect=detect)
