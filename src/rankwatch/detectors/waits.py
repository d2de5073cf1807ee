"""Follows who waits for whom, by how many collectives each rank has enqueued in each process group.

On a GPU a victim's host isn't blocked in the collective, but somewhere past it. It has still enqueued more
than the culprit has.
"""

from collections import Counter
from dataclasses import dataclass

from rankwatch.detectors.track import Track


@dataclass(frozen=True)
class Blame:
    late: list[Track]  # Empty if every rank waits in the same collective.
    waiting: list[Track]
    mismatch: bool = False  # Every rank waits, and the late ones do so in another collective.
    sequence: int | None = None  # The first collective that a late rank never entered.


def follow(tracks: list[Track]) -> Blame:
    counts = {
        track.rank: dict(zip((group.key for group in track.info.groups), track.report.sequences, strict=False))
        for track in tracks
    }
    least: dict[str, int] = {}
    most: dict[str, int] = {}
    for sequences in counts.values():
        for key, sequence in sequences.items():
            least[key] = min(least.get(key, sequence), sequence)
            most[key] = max(most.get(key, sequence), sequence)
    ahead = {rank: frozenset(key for key, n in own.items() if n > least[key]) for rank, own in counts.items()}
    behind = {rank: [n for key, n in own.items() if n == least[key] < most[key]] for rank, own in counts.items()}

    free = [track for track in tracks if not ahead[track.rank] and not track.report.waiting_in]
    # Where the numbers single out nobody, as with send and receive, what the hosts are doing is all there is.
    late = [track for track in free if behind[track.rank]] or free
    mismatch = False
    if not late:
        positions = Counter(ahead.values())
        if len(positions) > 1:
            usual = max(positions, key=lambda position: (positions[position], bool(position)))
            late = [track for track in tracks if ahead[track.rank] != usual]
            mismatch = True
    not_waiting = {*late, *free}
    waiting = [track for track in tracks if track not in not_waiting]
    missed = [n for track in late for n in behind[track.rank]]
    return Blame(late, waiting, mismatch, max(missed) + 1 if missed else None)
