"""Names the culprits of a hang from saved Flight Recorder dumps, with the detector that judges a live one."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from rankwatch.base.errors import InputError
from rankwatch.base.text import name_ranks, plural
from rankwatch.detectors.liveness.hang_words import Culprit, hang_finding, in_call, stuck_device
from rankwatch.detectors.liveness.waits import Cause, Position, WaitAnalysis, analyse_waits
from rankwatch.detectors.postmortem.verdict import DUMPS
from rankwatch.readers.analysis import LISTED_PROBLEMS, Analysis
from rankwatch.readers.flight_files import Dump, has_dump, read_folder, skipped_files
from rankwatch.schema.finding import Finding, Kind, Place, Severity
from rankwatch.schema.logs import DEFAULT_GROUP

READS = "a folder of Flight Recorder dumps"
SOURCE = DUMPS


def accepts(path: Path) -> bool:
    return path.is_dir() and has_dump(path)


def check(path: Path) -> None:
    if path.is_dir():
        read_folder(path)


def read(path: Path) -> Analysis:
    return Analysis(analyze_dumps(path))


def analyze_dumps(folder: Path) -> list[Finding]:
    dumps, problems = read_folder(folder)
    if not any(dump.has_entries for dump in dumps.values()):
        raise InputError(f"the dumps in {folder} have no entries. Run the job with TORCH_NCCL_TRACE_BUFFER_SIZE=2000")
    members = {key: ranks for dump in dumps.values() for key, ranks in dump.members.items()}
    world_size = 1 + max(*dumps, *problems, *(max(ranks) for ranks in members.values()), 0)
    missing = [rank for rank in range(world_size) if rank not in dumps]
    problems = skipped_files(folder, missing) | problems if missing else problems
    # Gloo's dumps don't list a group's members, so count the ranks that have used it.
    users = Counter(key for dump in dumps.values() for key in dump.flight.enqueued)
    sizes = {key: max(count, 2) for key, count in users.items()} | {DEFAULT_GROUP: world_size}
    sizes |= {key: len(ranks) for key, ranks in members.items()}
    waits = analyse_waits(_positions(dumps), sizes, missing)
    if len(missing) > len(dumps) and waits.late == tuple(missing):  # With most dumps missing, blame none.
        waits = replace(waits, late=())
    notes = [("missing", f"no dump from {name_ranks(missing)}")] if missing else []
    notes += [("unread", problem) for problem in list(problems.values())[:LISTED_PROBLEMS]]
    if not waits.waiting and waits.cause is Cause.BLOCKED:
        return [_incomplete(notes, missing)] if missing else []
    finding = hang_finding(
        waits,
        {rank: _culprit(rank, waits, dumps) for rank in waits.late},
        summary=f"{plural(len(waits.calls), 'rank')} of {world_size:,} have unfinished calls",
    )
    if waits.cause is Cause.BLOCKED and not waits.late:
        finding = replace(finding, cause=None, advice="Collect the other ranks' dumps: the culprit is among them.")
    return [
        replace(
            finding,
            id="hang-1",
            places=tuple(Place(rank, None, None) for rank in waits.late),
            details=(*finding.details, *notes),
            evidence=finding.evidence | {"missing_ranks": missing},
        )
    ]


def _positions(dumps: dict[int, Dump]) -> list[Position]:
    """How far each rank got in each process group.

    Gloo retires a collective that has timed out. If no dump has a pending call, only the counts show which rank was
    behind.
    """
    any_pending = any(dump.flight.pending for dump in dumps.values())
    return [
        Position(
            rank=rank,
            enqueued=(dict.fromkeys(dump.members, 0) if any_pending else {}) | dump.flight.enqueued,
            flight=dump.flight if any_pending else None,
        )
        for rank, dump in sorted(dumps.items())
    ]


def _culprit(rank: int, waits: WaitAnalysis, dumps: dict[int, Dump]) -> Culprit:
    call = waits.calls.get(rank)
    if rank not in dumps:
        advice = "A rank that has died or is frozen writes no dump. Read its log, and check its node."
        return Culprit(doing="silent, and every rank that left a dump is waiting", advice=advice)
    if waits.cause is Cause.DEVICE:
        return stuck_device(call)
    if call is not None:
        return Culprit(doing=in_call(call), where=call.where)
    return Culprit(doing="outside any collective, with nothing pending")


def _incomplete(notes: list[tuple[str, str]], missing: list[int]) -> Finding:
    return Finding(
        id="not_measuring-1",
        kind=Kind.NOT_MEASURING,
        severity=Severity.WARNING,
        summary="no rank that left a dump is waiting, but some left none",
        advice="Collect the missing dumps, and read those ranks' logs.",
        details=tuple(notes),
        evidence={"missing_ranks": missing},
    )
