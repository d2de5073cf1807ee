"""Splits each rank's time in collectives into waiting and transfer.

The last rank to arrive waits only for the transfer. So a kernel's time past the shortest of its peers' is waiting. This
needs no common clock.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from rankwatch.advice.traces.timeline import Timeline


@dataclass
class Split:
    """One rank's NCCL kernels that were matched with their peers'."""

    matched_seconds: float = 0.0
    waiting_seconds: float = 0.0
    exposed_transfer_seconds: float = 0.0
    # These leave out each trace's first collective, which ranks reach as their profilers happen to start.
    exposed_waits: list[float] = field(default_factory=list)
    caused_seconds: float = 0.0  # How long its peers waited, on average, in the collectives that it reached last.


def split_waiting(by_rank: Mapping[int, Sequence[Timeline]]) -> dict[int, Split]:
    """Each rank's timelines must be in order. Ranks are matched by the number of the trace, group and operation."""
    splits = {rank: Split() for rank in by_rank}
    peers: dict[tuple[int, tuple[str, str]], dict[int, Timeline]] = {}
    for rank, timelines in by_rank.items():
        for number, timeline in enumerate(timelines):
            for key in timeline.collectives:
                peers.setdefault((number, key), {})[rank] = timeline
    firsts = {
        id(timeline): min(each.starts[0] for each in timeline.collectives.values())
        for timelines in by_rank.values()
        for timeline in timelines
        if timeline.collectives
    }
    for (_, key), members in peers.items():
        own = [timeline.collectives[key] for timeline in members.values()]
        if len(own) < 2 or len({len(each.seconds) for each in own}) > 1:
            continue  # With unequal counts, nothing says which kernels belong together.
        seconds, exposed = np.array([each.seconds for each in own]), np.array([each.exposed_seconds for each in own])
        transfer = seconds.min(axis=0)
        waits = seconds - transfer
        exposed_transfer = np.minimum(exposed, transfer)  # The transfer comes last, and computation runs out first.
        is_first = any(each.starts[0] == firsts[id(whole)] for each, whole in zip(own, members.values(), strict=True))
        counted = (exposed - exposed_transfer)[:, int(is_first) :]
        caused = np.bincount(seconds.argmin(axis=0)[int(is_first) :], counted.mean(axis=0), len(own))
        for index, rank in enumerate(members):
            split = splits[rank]
            split.matched_seconds += float(seconds[index].sum())
            split.waiting_seconds += float(waits[index].sum())
            split.exposed_transfer_seconds += float(exposed_transfer[index].sum())
            split.exposed_waits += counted[index][counted[index] > 0].tolist()
            split.caused_seconds += float(caused[index])
    return splits
