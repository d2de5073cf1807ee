"""Names the culprits that NCCL's RAS reports show, for saved reports, for `attach` and for a live hang.

Counts differ between ranks in a healthy job too, since RAS doesn't read them all at one moment. So a gap is a hang only
if nothing was launched between two reports, or if the job is known to be hung.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from rankwatch.base.text import name_ranks, plural
from rankwatch.detectors.liveness.hang_words import LISTED, advice_for
from rankwatch.detectors.liveness.waits import Cause
from rankwatch.schema.finding import Finding, Kind, Place, Severity
from rankwatch.schema.ras import Member, RasReport, Tally

_SECOND_REPORT = "Save two reports some seconds apart, as with `(ncclras -v; sleep 20; ncclras -v) > ras.txt`."
_FIND_LINE = "Run `rankwatch attach` on the culprit's node to see the line that it is stuck at."


@dataclass(frozen=True)
class Oddity:
    """The ranks that a RAS report shows to be silent, behind, missing or failed, and what it says of them."""

    cause: Cause
    members: tuple[Member, ...]  # Empty if the report doesn't list them.
    doing: str  # Follows their names.
    count: int = 0  # How many they are, where they aren't listed.
    waiting: str | None = None

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(sorted({member.job_rank for member in self.members if member.job_rank is not None}))

    def __str__(self) -> str:
        return f"{_name(self.members) if self.members else plural(self.count, 'rank')} {self.doing}"


def oddity_of(report: RasReport, *, is_stuck: bool) -> Oddity | None:
    """The most telling problem in a report, if it has one.

    Ranks are also missing from a communicator while it is made or ended. So that counts only if `is_stuck` says that
    the job has stood still.
    """
    return _unresponsive(report) or _behind(report) or _errors(report) or (_absent(report) if is_stuck else None)


def stands_still(reports: Sequence[RasReport]) -> bool:
    """Whether the last two reports are equal, apart from their times."""
    return len(reports) > 1 and replace(reports[-2], timestamp="") == replace(reports[-1], timestamp="")


def ras_finding(reports: Sequence[RasReport]) -> Finding | None:
    """The verdict from one job's reports alone, oldest first."""
    is_stuck = stands_still(reports)
    if (oddity := oddity_of(reports[-1], is_stuck=is_stuck)) is None:
        return None
    is_gap = oddity.cause in (Cause.BLOCKED, Cause.MISMATCH)
    if is_gap and len(reports) > 1 and reports[-1].launched > reports[-2].launched > 0:
        return _errors_finding(reports[-1])
    finding = _finding(oddity, f"NCCL's RAS says that {oddity}")
    if is_gap and not is_stuck:
        return _errors_finding(reports[-1]) or replace(
            finding,
            kind=Kind.STALL,
            severity=Severity.INFO,
            summary=f"{finding.summary}. One report can't prove a hang, since a healthy job shows such gaps too",
            advice=_SECOND_REPORT,
        )
    return replace(finding, summary=f"{finding.summary}, and two reports are the same") if is_gap else finding


def with_ras(hang: Finding, report: RasReport | None) -> Finding:
    """Add what RAS says to a hang. If the hang has no culprit and RAS shows one, that is taken."""
    if report is None:
        return hang
    oddity = oddity_of(report, is_stuck=True)
    if oddity is None:
        return replace(hang, details=(*hang.details, ("ras", "every rank answers NCCL's RAS, and none is behind")))
    evidence = hang.evidence | _evidence(oddity)
    if hang.ranks or not oddity.members or oddity.cause is Cause.TRANSPORT:
        return replace(hang, details=(*hang.details, ("ras", str(oddity))), evidence=evidence)
    evidence["waiting_ranks"] = [rank for rank in hang.evidence.get("waiting_ranks", ()) if rank not in oddity.ranks]
    details = ("culprit", f"{oddity}, says NCCL's RAS"), *hang.details
    advice = _advice(oddity)
    return replace(
        hang, ranks=oddity.ranks, cause=oddity.cause.value, advice=advice, details=details, evidence=evidence
    )


def _finding(oddity: Oddity, summary: str) -> Finding:
    members = oddity.members if oddity.cause is not Cause.TRANSPORT else ()
    ranks = oddity.ranks if members else ()
    details = [("culprit", _describe(member)) for member in members[:LISTED]]
    details += [("culprit", f"and {len(members) - LISTED:,} more")] * (len(members) > LISTED)
    details += [("waiting", oddity.waiting)] if oddity.waiting else []
    if not oddity.members:
        details.append(("missing", "the report doesn't list them. `ncclras -f json` does, from NCCL 2.28.7"))
    elif members and not ranks:
        details.append(("missing", "the report doesn't give their rank in the job, so go by the node and the pid"))
    places = {each.job_rank: Place(each.job_rank, each.host, each.gpu) for each in members if each.job_rank is not None}
    return Finding(
        kind=Kind.HANG,
        severity=Severity.CRITICAL,
        ranks=ranks,
        nodes=tuple(sorted({member.host for member in members if member.host})),
        cause=oddity.cause.value,
        summary=summary,
        advice=_advice(oddity),
        details=tuple(details),
        places=tuple(places[rank] for rank in ranks),
        evidence=_evidence(oddity),
    )


def _errors_finding(report: RasReport) -> Finding | None:
    return _finding(errors, f"NCCL's RAS says that {errors}") if (errors := _errors(report)) else None


def _advice(oddity: Oddity) -> str:
    if oddity.cause is Cause.TRANSPORT:
        return "Read those ranks' logs for the first NCCL warning. Rerun with NCCL_DEBUG=INFO if there is none."
    return _FIND_LINE if oddity.cause is Cause.BLOCKED else advice_for(oddity.cause)


def _evidence(oddity: Oddity) -> dict[str, object]:
    members = oddity.members if oddity.cause is not Cause.TRANSPORT else ()
    return {"processes": [{"host": member.host, "pid": member.pid} for member in members if member.pid is not None]}


def _distinct(members: Iterable[Member]) -> tuple[Member, ...]:
    found: dict[tuple[object, ...], Member] = {}
    for member in members:
        found.setdefault(member.key, member)
    return tuple(found.values())


def _unresponsive(report: RasReport) -> Oddity | None:
    members = _distinct(member for each in report.communicators for member in each.unresponsive)
    # The text form may list the same ranks twice: by number in each communicator, and once as processes.
    if not any(member.job_rank is not None or member.pid is not None for member in members):
        members = report.unresponsive or members
    members = tuple(member for member in members if member.job_rank is not None or member.pid is not None) or members
    if not (count := len(members) or report.unresponsive_count):
        return None
    doing = f"{'has' if count == 1 else 'have'} stopped answering" + (", for over a minute" if report.has_dead else "")
    return Oddity(Cause.UNRESPONSIVE, members, doing, count)


def _behind(report: RasReport) -> Oddity | None:
    """The ranks that are last in some communicator and ahead in none. One that is ahead somewhere waits there."""
    gaps = [(each.hash, tallies) for each in report.communicators for tallies in each.uneven()]
    if not gaps:
        return None
    ahead = _distinct(member for _, tallies in gaps for tally in tallies[1:] for member in tally.members)
    if len(ahead) == 1 and all(_size(tallies[1:]) == 1 < tallies[0].size for _, tallies in gaps):
        name, tallies = gaps[0]
        doing = f"has launched {tallies[-1].operation} #{tallies[-1].launched} in communicator {name}, and no peer has"
        return Oddity(Cause.MISMATCH, ahead, doing)
    waiting = {member.key for member in ahead}
    free = [(gap, [member for member in gap[1][0].members if member.key not in waiting]) for gap in gaps]
    late = _distinct(member for _, members in free for member in members)
    if not late and all(tallies[0].members for _, tallies in gaps):
        return _swapped([tallies for _, tallies in gaps])
    name, tallies = next(gap for gap, members in free if members or not (late or gap[1][0].members))
    last, count = tallies[0], len(late) or tallies[0].size
    call = f"{last.operation} #{last.launched + 1}"
    doing = f"{'has' if count == 1 else 'have'} not launched {call}"
    row = f"{plural(_size(tallies[1:]), 'rank')} in {call} of communicator {name}"
    if not report.is_complete and len({name for name, _ in gaps}) > 1 and len(late) > 1:
        row += ". Some of those named may only wait in another communicator, which `ncclras -f json` would show"
    return Oddity(Cause.BLOCKED, late, doing, count, row)


def _swapped(gaps: list[list[Tally]]) -> Oddity:
    """Every rank that is behind in one collective is ahead in another. The smaller side made the odd call."""
    sides = sorted((tallies[1:] for tallies in gaps), key=_size)
    is_clear = _size(sides[0]) < _size(sides[-1])
    members = _distinct(member for tally in sides[0] for member in tally.members) if is_clear else ()
    doing = f"launched {sides[0][0].operation} where other ranks launched {sides[-1][0].operation}"
    return Oddity(Cause.MISMATCH, members, doing, _size(sides[0]))


def _errors(report: RasReport) -> Oddity | None:
    for each in report.communicators:
        for error, members in each.errors:
            return Oddity(Cause.TRANSPORT, members, f"reported {error} in communicator {each.hash}", len(members) or 1)
    return None


def _absent(report: RasReport) -> Oddity | None:
    """A few ranks that are not in a communicator which the others are in. If most are gone, the job is ending."""
    for each in report.communicators:
        present = max((tally.size for tally in each.tallies), default=len(each.absent))
        if each.absent and len(each.absent) <= present:
            doing = f"{'is' if len(each.absent) == 1 else 'are'} missing from communicator {each.hash}"
            return Oddity(Cause.BLOCKED, each.absent, doing)
    return None


def _size(tallies: Sequence[Tally]) -> int:
    return sum(tally.size for tally in tallies)


def _name(members: Sequence[Member]) -> str:
    ranks = [member.job_rank for member in members if member.job_rank is not None]
    if len(ranks) == len(members):
        return name_ranks(ranks)
    return _describe(members[0]) if len(members) == 1 else plural(len(members), "rank")


def _describe(member: Member) -> str:
    gpu, pid = (None if n is None else f"{word} {n}" for word, n in (("GPU", member.gpu), ("pid", member.pid)))
    place = member.host, gpu, pid
    name = "a process" if member.rank is None else f"rank {member.rank} of a smaller communicator"
    name = name if member.job_rank is None else f"rank {member.job_rank}"
    return f"{name} ({', '.join(part for part in place if part)})" if any(place) else name
