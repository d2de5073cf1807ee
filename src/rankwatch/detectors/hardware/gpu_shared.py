"""`gpu_shared`: several ranks use one GPU while others are idle, or hold a CUDA context on another rank's GPU."""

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

IDLE_UTILIZATION = 0.05  # A display or a monitoring tool uses a few percent.
IDLE_MEMORY_SHARE = 0.5  # A GPU with more memory in use belongs to another job, even if it runs no kernel just now.

_ADVICE = {
    "same_gpu": "Call torch.cuda.set_device(int(os.environ['LOCAL_RANK'])) before the model is built.",
    "stray_context": "Call torch.cuda.set_device() before any use of CUDA, and give torch.load() a map_location.",
}


class _SharedGpu(NamedTuple):
    cause: str
    ranks: list[int]
    text: str


def detect(job: Job, open_findings: Sequence[Finding]) -> list[Finding] | Undecided:
    earlier = {finding.cause: finding for finding in open_findings if finding.kind is Kind.GPU_SHARED}
    blamed = [job.ranks[rank] for finding in earlier.values() for rank in finding.ranks if rank in job.ranks]
    if any(record.report.state is not RankState.RUNNING for record in blamed):
        return UNDECIDED
    by_agent: dict[str, list[RankRecord]] = {}
    for record in job.rank_records:
        by_agent.setdefault(record.agent, []).append(record)
    named = set(earlier["same_gpu"].ranks if "same_gpu" in earlier else ())
    shared_gpus: dict[str, list[_SharedGpu]] = {}
    for agent, records in by_agent.items():
        # No GPU can be called idle until every rank on the node has reported which one it uses.
        if len(records) > 1 and agent in job.nodes and all(record.info.device for record in records):
            cards = {card.index: card for card in job.nodes[agent].report.gpus}
            users: dict[int, list[RankRecord]] = {}
            for record in records:
                if record.report.gpu is not None and record.report.gpu in cards:
                    users.setdefault(record.report.gpu, []).append(record)
            for shared in (*_same_gpu(users, cards, named), *_stray_contexts(users, cards)):
                shared_gpus.setdefault(shared.cause, []).append(shared)
    return [_finding(job, own, earlier.get(cause)) for cause, own in shared_gpus.items()]


def _same_gpu(
    users: dict[int, list[RankRecord]], cards: dict[int, GpuReading], named: set[int]
) -> Iterator[_SharedGpu]:
    """GPUs that several ranks use while another is idle. Ranks in an open finding (`named`) need no idle GPU."""
    for index, records in users.items():
        # Separate MIG instances are not shared. Ranks that can see only one GPU were put there by the launcher.
        if len(records) == 1 or (cards[index].mig and not _on_one_instance(records)):
            continue
        if all(record.info.setup and record.info.setup.visible_gpus == 1 for record in records):
            continue
        ranks = [record.rank for record in records]
        idle = sum(_is_idle(card) for card in cards.values() if card.index not in users)
        if idle or named.issuperset(ranks):
            unused = f", while {plural(idle, 'GPU')} there {'is' if idle == 1 else 'are'} idle" if idle else ""
            yield _SharedGpu("same_gpu", ranks, f"{name_ranks(ranks)} share GPU {index} of {records[0].node}{unused}")


def _on_one_instance(records: list[RankRecord]) -> bool:
    return len({record.info.gpu_uuid for record in records}) == 1 and records[0].info.gpu_uuid is not None


def _is_idle(card: GpuReading) -> bool:
    if card.utilization_ratio is None or card.utilization_ratio > IDLE_UTILIZATION:
        return False
    return (card.memory_used_bytes or 0) <= IDLE_MEMORY_SHARE * (card.memory_total_bytes or 0)


def _stray_contexts(users: dict[int, list[RankRecord]], cards: dict[int, GpuReading]) -> Iterator[_SharedGpu]:
    """Ranks that hold a CUDA context on another rank's GPU.

    If every GPU has such a context, it is taken to be on purpose: the ranks map their peers' memory.
    """
    stray_ranks: dict[int, list[int]] = {index: [] for index in users}
    by_uuid = {cards[index].uuid.removeprefix("GPU-"): index for index in users}
    by_pid: dict[int, set[int]] = {}
    for index in users:
        for pid in cards[index].pids:
            by_pid.setdefault(pid, set()).add(index)
    for own_gpu, records in users.items():
        for record in records:
            # In a container NVML may list the host's pids. Trust a match only if the pid is also on the rank's own GPU.
            seen = by_pid.get(record.report.pid, set())
            seen = seen if own_gpu in seen else set()
            stated = record.info.setup.other_contexts if record.info.setup else ()
            for index in seen.union(by_uuid[uuid] for uuid in stated if uuid in by_uuid) - {own_gpu}:
                stray_ranks[index].append(record.rank)
    if not all(stray_ranks.values()):
        for index, ranks in stray_ranks.items():
            if ranks:
                owner, holds = users[index][0], verb(tuple(ranks), "holds", "each hold")
                text = f"{name_ranks(ranks)} {holds} a CUDA context on GPU {index} of {owner.node}"
                yield _SharedGpu("stray_context", ranks, f"{text}, which takes memory from rank {owner.rank}")


def _finding(job: Job, shared_gpus: list[_SharedGpu], before: Finding | None) -> Finding:
    ranks = tuple(sorted({rank for shared in shared_gpus for rank in shared.ranks}))
    return Finding(
        kind=Kind.GPU_SHARED,
        severity=Severity.WARNING,
        ranks=ranks,
        cause=shared_gpus[0].cause,
        step=before.step if before else job.ranks[ranks[0]].report.steps,
        summary=shared_gpus[0].text
        + (f"; likewise on {plural(len(shared_gpus) - 1, 'more GPU')}" if len(shared_gpus) > 1 else ""),
        advice=_ADVICE[shared_gpus[0].cause],
        details=(("culprit", locate(job, ranks)), *(("also", shared.text) for shared in shared_gpus[1:LISTED_NODES])),
        evidence={"groups": [shared.ranks for shared in shared_gpus]},
    )


DETECTOR = Detector(kinds={Kind.GPU_SHARED}, detect=detect, one_for_each_cause=True)
