"""Works out which ranks wait for which, across all process groups. Used for live jobs and for saved dumps.

With NCCL, a waiting rank's CPU isn't blocked in the collective, but somewhere after it. So this compares the sequence
numbers that each rank has enqueued and, where Flight Recorder data is available, those that have completed.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from rankwatch.schema.flight import Call, Flight

# No rank can complete one of these collectives until every member's GPU has joined it.
_NEED_EVERYONE = ("all_reduce", "allreduce", "all_gather", "allgather", "reduce_scatter", "all_to_all", "barrier")

Side = tuple[str, int, str, str | None]  # A group, a sequence number, and the operation and size where known.


class Cause(str, Enum):
    BLOCKED = "blocked"
    STOPPED = "stopped"
    DEVICE = "device"
    MISMATCH = "collective_mismatch"
    TRANSPORT = "transport"
    UNRESPONSIVE = "unresponsive"  # It doesn't answer NCCL's RAS.


class Position(NamedTuple):
    """How far one rank has got in its collectives."""

    rank: int
    enqueued: Mapping[str, int]  # The last sequence number, by process group.
    flight: Flight | None = None
    waiting_in: str | None = None  # The call that its CPU thread is blocked in.
    device_waits: bool | None = None  # Whether its GPU is waiting for other ranks. None if unknown.
    out_of_data: bool = False


@dataclass(frozen=True)
class WaitAnalysis:
    """Which ranks hold the job up (`late`), why, and which only wait for them."""

    cause: Cause
    late: tuple[int, ...]  # Empty if no rank stands out.
    waiting: tuple[int, ...]
    calls: Mapping[int, Call] = field(default_factory=dict)  # Each rank's oldest unfinished call, if it has one.
    missed: frozenset[str] = frozenset()  # The groups in which a late rank is behind.


def analyse_waits(
    positions: Sequence[Position], sizes: Mapping[str, int], silent: Collection[int] = ()
) -> WaitAnalysis:
    """Find the ranks that the others wait for.

    `sizes` gives each process group's size. `silent` lists ranks of which nothing is known, which are blamed only if
    nothing else explains the wait.
    """
    least: dict[str, int] = {}
    most: dict[str, int] = {}
    for position in positions:
        for group, sequence in position.enqueued.items():
            least[group] = min(least.get(group, sequence), sequence)
            most[group] = max(most.get(group, sequence), sequence)
    calls = {position.rank: call for position in positions if (call := _oldest_call(position, least))}
    waiting = [p for p in positions if p.rank in calls or p.waiting_in or p.device_waits]

    def behind(position: Position) -> list[str]:
        return [group for group, n in position.enqueued.items() if n == least[group] < most[group]]

    def analysis(cause: Cause, late: Collection[int]) -> WaitAnalysis:
        late = set(late)
        missed = frozenset(group for position in positions if position.rank in late for group in behind(position))
        return WaitAnalysis(
            cause, tuple(sorted(late)), tuple(p.rank for p in waiting if p.rank not in late), calls, missed
        )

    if stuck := _stuck_in_completed_collective(positions):
        return analysis(Cause.DEVICE, stuck)
    busy = {position.rank for position in waiting}
    if free := [position for position in positions if position.rank not in busy]:
        # If the sequence numbers show no rank behind, as with send and recv, blame all that aren't waiting.
        late = [position for position in free if behind(position)] or free
        on_device = all(position.device_waits is False for position in late)
        return analysis(Cause.DEVICE if on_device else Cause.BLOCKED, [position.rank for position in late])
    computing = [position.rank for position in positions if position.device_waits is False]
    if computing and any(position.device_waits for position in positions):
        return analysis(Cause.DEVICE, computing)
    odd = _mismatched_ranks(positions, calls, sizes, trust_absence=not silent)
    if odd is not None:
        return analysis(Cause.MISMATCH, odd)
    return analysis(Cause.BLOCKED, silent) if silent else analysis(Cause.TRANSPORT, ())


def _oldest_call(position: Position, least: Mapping[str, int]) -> Call | None:
    """A rank's oldest unfinished call, from its Flight Recorder or else inferred from the sequence numbers."""
    if position.flight is not None:
        return next(iter(position.flight.pending), None)
    ahead = next((group for group, sequence in position.enqueued.items() if sequence > least[group]), None)
    if ahead is None:
        return None
    return Call(group=ahead, sequence=least[ahead] + 1, name=position.waiting_in or "a collective")


def _stuck_in_completed_collective(positions: Sequence[Position]) -> list[int]:
    """The ranks that are still in a collective which a peer has completed, so their GPU is stuck.

    A completed number above all that the rank has enqueued is ignored, since it counts sends and receives.
    """
    flights = {position.rank: position.flight for position in positions if position.flight}
    completed: dict[str, int] = {}
    for flight in flights.values():
        for group, sequence in flight.completed.items():
            completed[group] = max(completed.get(group, 0), sequence)
    return [
        rank
        for rank, flight in flights.items()
        if any(
            call.name.startswith(_NEED_EVERYONE)
            and call.sequence <= completed.get(call.group, 0) <= flight.enqueued.get(call.group, 0)
            for call in flight.pending
        )
    ]


def _mismatched_ranks(
    positions: Sequence[Position], calls: Mapping[int, Call], sizes: Mapping[str, int], *, trust_absence: bool
) -> list[int] | None:
    """Look for a collective mismatch when every rank is waiting, and return the ranks that made the odd call.

    Returns None if there is no mismatch, and an empty list if there is one but no side stands out. With
    `trust_absence`, a member that is missing from a collective is evidence of a mismatch.
    """
    sides: dict[Side, list[Position]] = {}
    for position in positions:
        if (call := calls.get(position.rank)) and not call.is_transfer:
            side = call.group, call.sequence, call.name if position.flight else "", call.size
            sides.setdefault(side, []).append(position)
    versions = Counter(side[:2] for side in sides if side[2])
    ranks_in_call = Counter((call.group, call.sequence) for call in calls.values() if not call.is_transfer)
    suspects = {side: members for side, members in sides.items() if side[2] and versions[side[:2]] > 1}
    if not suspects:
        # If all members are in one collective, it should have completed. That is no mismatch, and the other calls may
        # only be queued behind it.
        if not sides or not trust_absence or any(n >= sizes.get(group, 2) for (group, _), n in ranks_in_call.items()):
            return None
        suspects = sides

    def normality(side: Side) -> tuple[bool, bool, float]:
        members = suspects[side]
        has_data = not all(position.out_of_data for position in members)
        routine = any(calls[position.rank].is_routine for position in members)
        return has_data, routine, len(members) / sizes.get(side[0], 2)

    scores = {side: normality(side) for side in suspects}
    oddest = min(scores.values())
    odd = [position.rank for side, members in suspects.items() if scores[side] == oddest for position in members]
    return odd if len(odd) < len(positions) else []
