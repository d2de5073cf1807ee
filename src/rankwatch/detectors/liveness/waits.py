"""Follows who waits for whom through every process group. It serves live ranks and saved dumps alike.

On a GPU a victim's host isn't blocked in the collective, but somewhere past it. So this goes by what each rank has
enqueued and, where its Flight Recorder has answered, by what has completed.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from rankwatch.schema.flight import Call, Flight

# No rank can complete one of these before every member's device has played its part.
_NEED_EVERYONE = ("all_reduce", "allreduce", "all_gather", "allgather", "reduce_scatter", "all_to_all", "barrier")

Side = tuple[str, int, str, str | None]  # A group, a sequence number, and the operation and size where known.


class Cause(str, Enum):
    BLOCKED = "blocked"
    STOPPED = "stopped"
    DEVICE = "device"
    MISMATCH = "collective_mismatch"
    TRANSPORT = "transport"


class Position(NamedTuple):
    rank: int
    enqueued: Mapping[str, int]  # For each group that it is in.
    flight: Flight | None = None
    waiting_in: str | None = None  # What its host is blocked in.
    device_waits: bool | None = None
    out_of_data: bool = False


@dataclass(frozen=True)
class Blame:
    cause: Cause
    late: tuple[int, ...]  # Empty if no rank stands out.
    waiting: tuple[int, ...]
    calls: Mapping[int, Call] = field(default_factory=dict)  # The oldest unfinished one of each rank that has any.
    missed: frozenset[str] = frozenset()  # The groups in which a late rank is behind.


def follow(positions: Sequence[Position], sizes: Mapping[str, int], silent: Collection[int] = ()) -> Blame:
    """`silent` are ranks of which nothing is known. They are blamed if nothing else explains the wait."""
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

    def blame(cause: Cause, late: Collection[int]) -> Blame:
        late = set(late)
        missed = frozenset(group for position in positions if position.rank in late for group in behind(position))
        return Blame(cause, tuple(sorted(late)), tuple(p.rank for p in waiting if p.rank not in late), calls, missed)

    if overtaken := _overtaken(positions):
        return blame(Cause.DEVICE, overtaken)
    busy = {position.rank for position in waiting}
    if free := [position for position in positions if position.rank not in busy]:
        # Where the numbers single out nobody, as with send and receive, what the hosts are doing is all there is.
        late = [position for position in free if behind(position)] or free
        on_device = all(position.device_waits is False for position in late)
        return blame(Cause.DEVICE if on_device else Cause.BLOCKED, [position.rank for position in late])
    computing = [position.rank for position in positions if position.device_waits is False]
    if computing and any(position.device_waits for position in positions):
        return blame(Cause.DEVICE, computing)
    odd = _odd_ones(positions, calls, sizes, trust_absence=not silent)
    if odd is not None:
        return blame(Cause.MISMATCH, odd)
    return blame(Cause.BLOCKED, silent) if silent else blame(Cause.TRANSPORT, ())


def _oldest_call(position: Position, least: Mapping[str, int]) -> Call | None:
    if position.flight is not None:
        return next(iter(position.flight.pending), None)
    ahead = next((group for group, sequence in position.enqueued.items() if sequence > least[group]), None)
    if ahead is None:
        return None
    return Call(group=ahead, sequence=least[ahead] + 1, name=position.waiting_in or "a collective")


def _overtaken(positions: Sequence[Position]) -> list[int]:
    """The ranks that are still in a collective which a peer has completed.

    A number past all that the rank has enqueued can't be that of such a collective: it counts sends and receives.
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


def _odd_ones(
    positions: Sequence[Position], calls: Mapping[int, Call], sizes: Mapping[str, int], *, trust_absence: bool
) -> list[int] | None:
    """Every rank waits. None if they agree on what for, and empty if they don't and no side is the odd one."""
    sides: dict[Side, list[Position]] = {}
    for position in positions:
        if (call := calls.get(position.rank)) and not call.is_transfer:
            side = call.group, call.sequence, call.name if position.flight else "", call.size
            sides.setdefault(side, []).append(position)
    versions = Counter(side[:2] for side in sides if side[2])
    attendance = Counter((call.group, call.sequence) for call in calls.values() if not call.is_transfer)
    suspects = {side: members for side, members in sides.items() if side[2] and versions[side[:2]] > 1}
    if not suspects:
        # A collective that all its members are in should have completed, and the rest may only be queued behind it.
        if not sides or not trust_absence or any(n >= sizes.get(group, 2) for (group, _), n in attendance.items()):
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
