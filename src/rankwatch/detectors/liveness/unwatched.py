"""The verdict on a job that was observed from outside, as `rankwatch attach` does. It knows of no steps.

As in a watched job, the culprits are the ranks that others wait for, and it is a stall while those show signs of work.
"""

from collections.abc import Sequence
from dataclasses import replace

from rankwatch.base.text import duration, name_ranks, plural
from rankwatch.detectors.liveness.hang_words import RETRY_ADVICE, Culprit, hang_finding, retry_row
from rankwatch.detectors.liveness.ras import ras_finding, with_ras
from rankwatch.detectors.liveness.waits import Cause, WaitAnalysis
from rankwatch.detectors.words import ranks_on_nodes, verb
from rankwatch.schema.finding import Finding, Kind, Place, Severity
from rankwatch.schema.observation import Doing, SeenJob, SeenRank
from rankwatch.schema.phases import Phase

_UNSEEN = Culprit(
    doing="not to be found: it has ended, or its node doesn't answer", advice="Read its log, and check its node."
)


def joined(parts: Sequence[SeenJob]) -> list[SeenJob]:
    """Put each job together from what all of its nodes saw."""
    by_key: dict[str, list[SeenJob]] = {}
    for part in parts:
        by_key.setdefault(part.key, []).append(part)
    return [
        replace(
            own[0],
            ranks=tuple(sorted((rank for part in own for rank in part.ranks), key=lambda rank: rank.rank)),
            may_have_other_nodes=False,
            seconds=max(part.seconds for part in own),
            ras=max((part.ras for part in own), key=len),
            remedy=next((f"On {part.ranks[0].node}: {part.remedy}" for part in own if part.remedy), None),
            are_numbers_guessed=any(part.are_numbers_guessed for part in own),
        )
        for own in by_key.values()
    ]


def judge(job: SeenJob) -> list[Finding]:
    found = _from_stacks(job)
    if found is None or found.kind is not Kind.HANG:
        # Where stacks can't tell, RAS can: it sees the other nodes, and needs no right to read a process.
        is_blind = _doing(job, Doing.UNREAD) or (found is not None and found.evidence.get("waits_for_other_nodes"))
        proven = ras_finding(job.ras) if job.ras and is_blind else None
        found = proven if proven and proven.kind is Kind.HANG else found
    else:
        found = with_ras(found, job.ras[-1] if job.ras else None)
    findings = [_placed(found, job)] if found else []
    if unread := _doing(job, Doing.UNREAD):
        summary = f"the stacks of {name_ranks(_numbers(unread))} can't be read"
        findings.append(
            Finding(kind=Kind.NOT_MEASURING, severity=Severity.WARNING, summary=summary, advice=job.remedy or "")
        )
    return findings


def _from_stacks(job: SeenJob) -> Finding | None:
    waiting, blocked = _doing(job, Doing.WAITING), _doing(job, Doing.BLOCKED)
    if stopped := _doing(job, Doing.STOPPED):
        return _hang(job, Cause.STOPPED, stopped)
    if _doing(job, Doing.UNREAD) or (len(job.ras) > 1 and job.ras[-1].launched > job.ras[0].launched):
        return None
    active = _doing(job, Doing.MOVING, Doing.WORKING)
    if not waiting:
        if not job.ranks or _doing(job, Doing.MOVING):
            return None
        # With nobody waiting, a rank that is busy in one place may only be in a long step.
        busy = active or [rank for rank in blocked if rank.is_busy and not rank.retry_loop]
        return _stall(job, busy) if busy else _hang(job, Cause.BLOCKED, blocked)
    # An idle rank on the same node as a working one probably waits on a file lock for that rank's download or build.
    if stuck := [rank for rank in blocked if rank.node not in {other.node for other in active}]:
        return _hang(job, Cause.BLOCKED, stuck)
    if active := active or [rank for rank in waiting if rank.working]:
        return _stall(job, active)
    return _all_wait(job, waiting)


def _all_wait(job: SeenJob, waiting: list[SeenRank]) -> Finding:
    if job.may_have_other_nodes:
        command = (
            f"rankwatch attach --slurm {job.slurm_job}" if job.slurm_job else "rankwatch attach on the other nodes"
        )
        return Finding(
            kind=Kind.STALL,
            severity=Severity.INFO,
            summary=f"every rank on this node has waited for {duration(job.seconds)}, so the cause is on another node "
            f"or in the network. To see whether it is a hang, run {command}",
            advice=f"Run {command}.",
            evidence={"seconds": job.seconds, "waiting_ranks": list(_numbers(waiting)), "waits_for_other_nodes": True},
        )
    if unseen := sorted(set(range(job.world_size or 0)) - set(_numbers(job.ranks))):
        return _hang(job, Cause.BLOCKED, [], unseen)
    sides: dict[object, list[SeenRank]] = {}
    for rank in waiting:
        sides.setdefault((rank.call, rank.where), []).append(rank)
    # On a GPU each rank's Python has run past its collective by a different amount, so lines can't be compared.
    if len(sides) == 1 or any(rank.on_gpu for rank in waiting):
        return _hang(job, Cause.TRANSPORT, [])

    def normality(side: list[SeenRank]) -> tuple[int, bool]:
        return len(side), side[0].phase in (Phase.FORWARD, Phase.BACKWARD)

    oddest = min(map(normality, sides.values()))
    odd = [rank for side in sides.values() if normality(side) == oddest for rank in side]
    return _hang(job, Cause.MISMATCH, odd if len(odd) < len(waiting) else [])


def _hang(job: SeenJob, cause: Cause, late: list[SeenRank], unseen: Sequence[int] = ()) -> Finding:
    culprits = {rank.rank: _culprit(rank) for rank in late} | dict.fromkeys(unseen, _UNSEEN)
    waiting = [rank for rank in _doing(job, Doing.WAITING) if rank.rank not in culprits]
    finding = hang_finding(
        WaitAnalysis(cause, tuple(sorted(culprits)), _numbers(waiting)),
        culprits,
        summary=f"{job.name} has stood still for the {duration(job.seconds)} that it was observed",
        locate=lambda ranks: _locate(job, ranks),
        waiting_in={rank.rank: _in_call(rank) for rank in waiting},
        seconds=job.seconds,
    )
    if cause is Cause.TRANSPORT and any(rank.on_gpu for rank in waiting):
        advice = "Every rank waits for its GPU or its peers. Look for an Xid in dmesg, and save the output of ncclras."
        return replace(finding, advice=advice)
    if cause is Cause.BLOCKED and not waiting and not late[0].retry_loop:
        return replace(finding, advice="See what that line is waiting for.")
    return finding


def _culprit(rank: SeenRank) -> Culprit:
    place = str(rank.where) if rank.where else "a library"
    if rank.doing is Doing.STOPPED:
        doing = "stopped by a signal" + (f" in {place}" if rank.where else "")
    elif rank.doing is Doing.WAITING:
        doing = f"in {_in_call(rank)}"
    else:
        doing = f"{'unable to exit, and ' if rank.phase is Phase.EXIT else ''}blocked in {place}"
        doing += (f", in {rank.within}" if rank.within else "") + (", holding the GIL" if rank.holds_gil else "")
    notes = (retry_row(rank.retry_loop),) if rank.retry_loop else ()
    return Culprit(doing=doing, where=rank.where, phase=rank.phase, notes=notes, advice=RETRY_ADVICE if notes else None)


def _stall(job: SeenJob, active: list[SeenRank]) -> Finding:
    waiting, first = _doing(job, Doing.WAITING), active[0]
    ranks = _numbers(active) if waiting and first.doing is not Doing.WAITING else ()
    start = f"{plural(len(waiting), 'rank')} waited" if waiting else f"{job.name} stayed in one place"
    who = f"{name_ranks(ranks)} {verb(ranks, 'is', 'are')}" if ranks else "it is"
    return Finding(
        kind=Kind.STALL,
        severity=Severity.INFO,
        ranks=ranks,
        phase=first.phase,
        where=first.where,
        summary=f"{start} for {duration(job.seconds)}, but {who} at work"
        + (f" in {first.where}" if first.where else "")
        + f" ({first.working or 'it is running'})",
        advice="Nothing, if that work is meant to take this long.",
        evidence={"seconds": job.seconds, "waiting_ranks": list(_numbers(waiting))},
    )


def _placed(finding: Finding, job: SeenJob) -> Finding:
    """Add where the culprits run, and which processes are the job's, to tell it from the node's other jobs."""
    culprits = [rank for rank in job.ranks if rank.rank in finding.ranks]
    guessed = [("note", "the ranks are numbered in the order that they started, so go by the pid")]
    return replace(
        finding,
        nodes=tuple(sorted({rank.node for rank in culprits})) or finding.nodes,
        places=tuple(Place(rank.rank, rank.node, None) for rank in culprits) or finding.places,
        details=(*finding.details, *(guessed if job.are_numbers_guessed else ())),
        evidence={"processes": [{"host": rank.node, "pid": rank.pid} for rank in culprits]}
        | finding.evidence
        | {"job": job.name},
    )


def _in_call(rank: SeenRank) -> str:
    return f"{rank.call}" + (f", at {rank.where}" if rank.where else "")


def _locate(job: SeenJob, ranks: tuple[int, ...]) -> str:
    wanted = set(ranks)
    seen = [rank for rank in job.ranks if rank.rank in wanted]
    return ranks_on_nodes(ranks, (rank.node for rank in seen), [f"pid {seen[0].pid}"] if len(seen) == 1 else [])


def _doing(job: SeenJob, *doing: Doing) -> list[SeenRank]:
    return [rank for rank in job.ranks if rank.doing in doing]


def _numbers(ranks: Sequence[SeenRank]) -> tuple[int, ...]:
    return tuple(rank.rank for rank in ranks)
