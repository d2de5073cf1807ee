"""`duplicate_data`: data-parallel ranks train on the same batches."""

from collections.abc import Sequence

from rankwatch.base.text import name_ranks, plural
from rankwatch.detectors.detector import UNDECIDED, Detector, Undecided
from rankwatch.detectors.words import locate
from rankwatch.schema.finding import Finding, Kind, Severity, first_of
from rankwatch.state.check_results import Round
from rankwatch.state.job import Job

ROUNDS = 4  # In a row, each with another batch. A fixed batch for a benchmark is always the same.
MIN_STEPS = 32  # A script may warm up on made-up batches.
LISTED_SETS = 16

Twins = set[tuple[int, ...]]  # Each set of ranks that had one batch.


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding] | Undecided:
    before = first_of(Kind.DUPLICATE_DATA, open_findings)
    rounds = [each for each in job.check_results.rounds if each.batches]
    twins = _twins(job, rounds[-1]) if rounds else set()
    if rounds and not twins:
        return []
    run = rounds[-ROUNDS:]
    twins = twins.intersection(*(_twins(job, earlier) for earlier in run[:-1]))
    sets = sorted(ranks for ranks in twins if len({each.batches[ranks[0]].key for each in run}) == ROUNDS)
    since = min((job.check_results.shared_since[members[0]] for members in sets), default=None)
    if since is None or run[-1].step - since < MIN_STEPS:
        return UNDECIDED
    ranks = tuple(sorted(rank for members in sets for rank in members))
    step = before.step if before else since
    wasted = (len(ranks) - len(sets)) / len(run[-1].batches)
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
            evidence={"sets": [list(members) for members in sets[:LISTED_SETS]], "at_step": run[-1].step},
        )
    ]


def _twins(job: Job, checked: Round) -> Twins:
    layout = job.peer_groups.layout
    inner = job.peer_groups.stride_of("dp")
    groups: dict[int, dict[int, list[int]]] = {}
    for rank, check in checked.batches.items():
        first_rank = rank - rank // inner % layout.get("dp", 1) * inner  # Of its data-parallel group.
        if layout or check.group:
            groups.setdefault(first_rank if layout else check.group, {}).setdefault(check.key, []).append(rank)
    return {
        tuple(ranks)
        for camps in groups.values()
        if layout or not _is_in_blocks(list(camps.values()))
        for ranks in camps.values()
        if len(ranks) > 1
    }


def _is_in_blocks(camps: list[list[int]]) -> bool:
    """Context parallelism makes equal blocks of neighbours share a batch, inside one data-parallel group."""
    joined = [rank for ranks in camps for rank in ranks]
    return len(camps) > 1 and len(set(map(len, camps))) == 1 and joined == sorted(joined)


DETECTOR = Detector(kinds={Kind.DUPLICATE_DATA}, detect=detect)
