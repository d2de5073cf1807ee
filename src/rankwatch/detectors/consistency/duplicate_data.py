"""`duplicate_data`: data-parallel ranks train on the same batches."""

from collections.abc import Sequence

from rankwatch.base.text import name_ranks, plural
from rankwatch.detectors.detector import UNDECIDED, Detector, Undecided
from rankwatch.detectors.words import locate
from rankwatch.schema.finding import Finding, Kind, Severity, first_of
from rankwatch.state.check_results import Round
from rankwatch.state.job import Job

# Consecutive rounds of checks, each with a new batch. This excludes a benchmark that reuses one fixed batch.
ROUNDS = 4
MIN_STEPS = 32  # The sharing must last this long, since a script may warm up on synthetic batches.
LISTED_SETS = 16  # Limits the size of the evidence.

RankSets = set[tuple[int, ...]]  # Each tuple holds ranks that had the same batch.


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding] | Undecided:
    before = first_of(Kind.DUPLICATE_DATA, open_findings)
    rounds = [each for each in job.check_results.rounds if each.batches]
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
    step = before.step if before else since
    wasted = (len(ranks) - len(sets)) / len(recent[-1].batches)
    more = f", as do the ranks of {plural(len(sets) - 1, 'more set')}" * (len(sets) > 1)
    return [
        Finding(
            kind=Kind.DUPLICATE_DATA,
            severity=Severity.WARNING,
            ranks=ranks,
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
