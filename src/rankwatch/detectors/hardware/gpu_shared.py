"""`gpu_shared`: ranks crowd one GPU while others sit idle, or hold a context on another rank's."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rankwatch.base.text import name_ranks, plural
from rankwatch.detectors.detector import UNDECIDED, Detector, Undecided
from rankwatch.detectors.words import LISTED_NODES, locate, verb
from rankwatch.schema.finding import Finding, Kind, Severity
from rankwatch.schema.rank import RankState
from rankwatch.schema.report import GpuReading
from rankwatch.state.job import Job
from rankwatch.state.rank_record import RankRecord

IDLE_UTILIZATION = 0.05  # A display or a monitor makes for a few percent.
IDLE_MEMORY_SHARE = 0.5  # A fuller card is another job's, between two of its kernels.

_ADVICE = {
    "same_gpu": "Call torch.cuda.set_device(int(os.environ['LOCAL_RANK'])) before the model is built.",
    "stray_context": "Call torch.cuda.set_device() before any use of CUDA, and give torch.load() a map_location.",
}


class _Crowd(NamedTuple):
    cause: str
    ranks: list[int]
    words: str


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding] | Undecided:
    earlier = {finding.cause: finding for finding in open_findings if finding.kind is Kind.GPU_SHARED}
    blamed = [job.ranks[rank] for finding in earlier.values() for rank in finding.ranks if rank in job.ranks]
    if any(record.report.state is not RankState.RUNNING for record in blamed):
        return UNDECIDED
    by_agent: dict[str, list[RankRecord]] = {}
    for record in job.rank_records:
        by_agent.setdefault(record.agent, []).append(record)
    named = set(earlier["same_gpu"].ranks if "same_gpu" in earlier else ())
    crowds: dict[str, list[_Crowd]] = {}
    for agent, records in by_agent.items():
        # Until every rank on the node has shown its GPU, none can be called idle.
        if len(records) > 1 and agent in job.nodes and all(record.info.device for record in records):
            cards = {card.index: card for card in job.nodes[agent].report.gpus}
            users: dict[int, list[RankRecord]] = {}
            for record in records:
                if record.report.gpu is not None and record.report.gpu in cards:
                    users.setdefault(record.report.gpu, []).append(record)
            for crowd in (*_same_gpu(users, cards, named), *_stray_contexts(users, cards)):
                crowds.setdefault(crowd.cause, []).append(crowd)
    return [_finding(job, own, earlier.get(cause)) for cause, own in crowds.items()]


def _same_gpu(users: dict[int, list[RankRecord]], cards: dict[int, GpuReading], named: set[int]) -> Iterator[_Crowd]:
    for index, records in users.items():
        # MIG's instances are apart, and so is a GPU that the launcher hid from the ranks.
        if len(records) == 1 or (cards[index].mig and not _on_one_instance(records)):
            continue
        if all(record.info.setup and record.info.setup.visible_gpus == 1 for record in records):
            continue
        ranks = [record.rank for record in records]
        idle = sum(_is_idle(card) for card in cards.values() if card.index not in users)
        if idle or named.issuperset(ranks):
            unused = f", while {plural(idle, 'GPU')} there {'is' if idle == 1 else 'are'} idle" if idle else ""
            yield _Crowd("same_gpu", ranks, f"{name_ranks(ranks)} share GPU {index} of {records[0].node}{unused}")


def _on_one_instance(records: list[RankRecord]) -> bool:
    return len({record.info.gpu_uuid for record in records}) == 1 and records[0].info.gpu_uuid is not None


def _is_idle(card: GpuReading) -> bool:
    if card.utilization_ratio is None or card.utilization_ratio > IDLE_UTILIZATION:
        return False
    return (card.memory_used_bytes or 0) <= IDLE_MEMORY_SHARE * (card.memory_total_bytes or 0)


def _stray_contexts(users: dict[int, list[RankRecord]], cards: dict[int, GpuReading]) -> Iterator[_Crowd]:
    """A rank that has a context on every GPU, as all the others do, means to: it maps its peers' memory."""
    visitors: dict[int, list[int]] = {index: [] for index in users}
    by_uuid = {cards[index].uuid.removeprefix("GPU-"): index for index in users}
    by_pid: dict[int, set[int]] = {}
    for index in users:
        for pid in cards[index].pids:
            by_pid.setdefault(pid, set()).add(index)
    for home, records in users.items():
        for record in records:
            # NVML's pids are the rank's own numbers only if it shows on its own GPU.
            seen = by_pid.get(record.report.pid, set())
            seen = seen if home in seen else set()
            stated = record.info.setup.other_contexts if record.info.setup else ()
            for index in seen.union(by_uuid[uuid] for uuid in stated if uuid in by_uuid) - {home}:
                visitors[index].append(record.rank)
    if not all(visitors.values()):
        for index, ranks in visitors.items():
            if ranks:
                owner, holds = users[index][0], verb(tuple(ranks), "holds", "each hold")
                words = f"{name_ranks(ranks)} {holds} a CUDA context on GPU {index} of {owner.node}"
                yield _Crowd("stray_context", ranks, f"{words}, which takes memory from rank {owner.rank}")


def _finding(job: Job, crowds: list[_Crowd], before: Finding | None) -> Finding:
    ranks = tuple(sorted({rank for crowd in crowds for rank in crowd.ranks}))
    return Finding(
        kind=Kind.GPU_SHARED,
        severity=Severity.WARNING,
        ranks=ranks,
        cause=crowds[0].cause,
        step=before.step if before else job.ranks[ranks[0]].report.steps,
        summary=crowds[0].words + (f"; likewise on {plural(len(crowds) - 1, 'more GPU')}" if len(crowds) > 1 else ""),
        advice=_ADVICE[crowds[0].cause],
        details=(("culprit", locate(job, ranks)), *(("also", crowd.words) for crowd in crowds[1:LISTED_NODES])),
        evidence={"groups": [crowd.ranks for crowd in crowds]},
    )


DETECTOR = Detector(kinds={Kind.GPU_SHARED}, detect=detect, one_for_each_cause=True)
