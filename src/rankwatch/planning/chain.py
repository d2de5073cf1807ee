"""Cuts a traced forward pass into a chain of consecutive parts (links), and estimates the memory of each.

No module class is known by name. The first chain is the model's children, with containers replaced by their contents.
Each further chain splits the largest modules of the one before. So one chain consists of the model's repeated blocks,
and later ones of their parts.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rankwatch.planning.blocks import Block
from rankwatch.planning.meter import Storage
from rankwatch.planning.trace import Trace, Visit

_MAX_CHAINS = 8  # Each at least halves the largest module, or goes a level down. Models are seldom deeper.
_MAX_LINKS = 1200  # The search's time grows with the cube of this, to a few seconds. The first chain may be longer.


@dataclass
class Link:
    """A block, or the code between two blocks, which can't be recomputed. Sizes are in bytes."""

    block: Block | None
    follows: bool = False  # It takes an output of the link before, and so may share its segment.
    work: int = 0
    saved: int = 0  # What it holds for the backward pass, unless it is recomputed.
    peak: int = 0  # Its peak in the forward or backward pass, beyond what earlier links hold.
    kept_first: int = 0  # The inputs that it holds if it begins a segment.
    kept_later: int = 0  # The inputs that it holds if it continues a segment.
    extra_first: int = 0  # The part of `kept_first` that isn't in `saved`.
    extra_later: int = 0  # The part of `kept_later` that isn't in `saved`.


class Usage:
    """The memory in use at each operator of the trace, with nothing recomputed."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        meter = trace.meter
        ends = {storage: storage.died for storage in meter.storages}
        self.last_saved: dict[Storage, int] = {}
        for save in trace.saves:
            ends[save.storage] = max(ends[save.storage], save.released)
            if save.storage.died <= trace.backward_start:  # Otherwise the model's output holds it, whatever we do.
                self.last_saved[save.storage] = save.at
        changes = np.zeros(meter.now + 1, dtype=np.int64)
        for storage, end in ends.items():
            changes[storage.born] += storage.size
            changes[min(end, meter.now)] -= storage.size
        self.bytes = changes.cumsum()[:-1]
        self.peak_bytes = int(self.bytes.max())
        self.work_before = np.concatenate([[0], np.cumsum(meter.work[: trace.backward_start], dtype=np.float64)])
        saved = np.zeros(trace.backward_start + 2, dtype=np.int64)
        for storage, at in self.last_saved.items():
            saved[at + 1] += storage.size
        self.saved_before = saved.cumsum()
        # The backward pass retraces the forward pass, so each of its operators has a forward time. A node is numbered
        # before its operator runs, and one that adds to a weight's gradient has no number.
        nodes = np.array(meter.nodes, dtype=np.uint64)
        forward, backward = nodes[: trace.backward_start], np.minimum.accumulate(nodes[trace.backward_start :])
        self.forward_time = np.concatenate([np.arange(len(forward)), np.searchsorted(forward, backward, side="right")])

    def saved_by(self, visit: Visit) -> int:
        return int(self.saved_before[visit.end] - self.saved_before[visit.start])


def chains(usage: Usage) -> Iterator[list[Link]]:
    visits = _parts(usage.trace.root)
    for _ in range(_MAX_CHAINS):
        yield _links(usage, visits)
        largest = max((usage.saved_by(visit) for visit in visits if visit.children), default=0)
        visits = [
            part
            for visit in visits
            for part in (_parts(visit) if visit.children and 2 * usage.saved_by(visit) > largest else [visit])
        ]
        if not largest or len(visits) > _MAX_LINKS:
            return


def _parts(visit: Visit) -> list[Visit]:
    """A module call's children. A child that runs no operator itself is a container, and is replaced by its parts."""
    parts = []
    for child in visit.children:
        is_container = child.children and sum(c.end - c.start for c in child.children) == child.end - child.start
        parts += _parts(child) if is_container else [child]
    return parts


def _links(usage: Usage, visits: list[Visit]) -> list[Link]:
    trace = usage.trace
    save_times = sorted(save.at for save in trace.saves)
    starts: list[int] = [0]
    members: list[Visit | None] = [None]
    for visit, following in zip(visits, [*(visit.start for visit in visits[1:]), trace.backward_start], strict=False):
        starts.append(visit.start)
        members.append(visit)
        if bisect_right(save_times, following - 1) > bisect_right(save_times, visit.end - 1):
            starts.append(visit.end)
            members.append(None)
    starts.append(trace.backward_start)  # The loss.
    members.append(None)

    held_before = usage.saved_before[[*starts, -1]]
    peaks = np.zeros(len(starts), dtype=np.int64)
    np.maximum.at(peaks, np.searchsorted(starts, usage.forward_time, side="right") - 1, usage.bytes)
    last_taker = {storage: member for member in members if member for storage, _ in member.inputs}
    links = []
    for index, member in enumerate(members):
        saved = int(held_before[index + 1] - held_before[index])
        link = Link(None, saved=saved, peak=max(int(peaks[index] - held_before[index]), 0))
        if member is not None:
            _describe_block(link, usage, member, members[index - 1], last_taker)
        links.append(link)
    return links


def _describe_block(
    link: Link, usage: Usage, visit: Visit, before: Visit | None, last_taker: dict[Storage, Visit]
) -> None:
    """Fill in a link's block, its work, and the sizes of the inputs that it must keep to be recomputed."""
    copies = any(storage.written >= visit.start for storage, _ in visit.inputs)
    link.block = Block(visit.name, visit.kind, visit.turn, usage.trace.turns[visit.name], copies)
    link.work = int(usage.work_before[visit.end] - usage.work_before[visit.start])
    inputs = dict(visit.inputs)
    hands_on = inputs.keys() >= set(visit.outputs.values())  # As `Flatten` does. The next link needn't hold them then.
    for storage, number in inputs.items():
        passed_on = before is not None and number in before.outputs
        link.follows |= passed_on
        saved_at = usage.last_saved.get(storage, -1)
        outlives = storage.died > usage.trace.backward_start
        held_later = not hands_on and (last_taker[storage] is not visit or saved_at >= visit.end)
        if not copies and (outlives or held_later):
            continue  # A tensor that several links hold is charged to the last.
        extra = storage.size if copies or not visit.start <= saved_at < visit.end else 0
        link.kept_first += storage.size
        link.extra_first += extra
        if not passed_on:
            link.kept_later += storage.size
            link.extra_later += extra
