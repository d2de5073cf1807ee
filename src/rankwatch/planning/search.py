"""Finds a chain's best segments, for every amount of recomputation at once.

Chen et al., "Training Deep Nets with Sublinear Memory Cost", keep each segment's input and recompute one segment at a
time, so the peak is the inputs kept so far plus one segment's activations. Here the cuts come from dynamic
programming: early segments come out longer, since fewer inputs are held while they run.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rankwatch.planning.blocks import Segment
from rankwatch.planning.chain import Link

_WORK_STEPS = 500  # The chain's work is rounded to this many units, to bound the table. Each block has at least one.
_KEEP = -1  # In `ends`: the link keeps its activations, and begins no segment.


@dataclass(frozen=True)
class Choice:
    estimated_bytes: int
    work: int
    segments: tuple[Segment, ...]


def best_choices(links: list[Link]) -> list[Choice]:
    """The best segments for each amount of recomputation, ordered from the least work to the least memory."""
    total = sum(link.work for link in links) or 1
    steps = [max(round(link.work * _WORK_STEPS / total), 1) if link.block else 0 for link in links]
    spared = np.arange(sum(steps) + 1)
    # peaks[i, s] is the least peak of links i and after, with at least s steps of their work not recomputed.
    # ends[i, s] is where the segment that begins at i then ends.
    peaks = np.full((len(links) + 1, len(spared)), np.inf)
    peaks[-1, 0] = 0
    ends = np.full(peaks.shape, _KEEP)
    sizes = np.array([(link.saved, link.peak, link.kept_later, link.extra_later) for link in links]).T
    stop, most = len(links), 0
    for first in reversed(range(len(links))):
        link = links[first]
        peaks[first] = np.maximum(link.peak, link.saved + peaks[first + 1, np.maximum(spared - steps[first], 0)])
        if link.block is not None:
            needed, kept = _segments_from(link, sizes[:, first:stop])
            options = np.maximum(needed[:, None], kept[:, None] + peaks[first + 1 : stop + 1, : most + 1])
            least = options.min(axis=0)
            better = np.flatnonzero(least < peaks[first, : most + 1])
            peaks[first, better] = least[better]
            ends[first, better] = first + 1 + options[:, better].argmin(axis=0)
        most += steps[first]
        if not link.follows:
            stop = first
    lower = np.flatnonzero(peaks[0] < np.append(peaks[0, 1:], np.inf))
    return [_choice(links, steps, ends, int(s), int(peaks[0, s])) for s in lower[::-1]]


def _segments_from(first: Link, sizes: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each length of a segment that begins at `first`: its peak in recomputation, and what it keeps until then."""
    saved, peak, kept, extra = sizes
    needed = saved.cumsum() - saved + peak + extra.cumsum() + first.extra_first - first.extra_later
    return np.maximum.accumulate(needed), kept.cumsum() + first.kept_first - first.kept_later


def _choice(links: list[Link], steps: list[int], ends: NDArray[np.int64], spared: int, peak: int) -> Choice:
    segments, work, first = [], 0, 0
    while first < len(links):
        end = int(ends[first, spared])
        if end == _KEEP:
            spared = max(spared - steps[first], 0)
            first += 1
        else:
            segments.append(tuple(link.block for link in links[first:end] if link.block))
            work += sum(link.work for link in links[first:end])
            first = end
    return Choice(peak, work, tuple(segments))
