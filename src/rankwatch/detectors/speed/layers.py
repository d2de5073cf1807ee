"""Finds the layer in which a rank takes longer than its peers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median_low

from rankwatch.schema.profile import Capture, Difference, RowKind
from rankwatch.state.step_times import WARNING_RATIO

MIN_EXCESS_SHARE = 0.5  # To be named, a layer must hold this share of the rank's extra time.
# It must also be slowed this much more than the rest of the rank. A slow GPU slows all layers alike.
SLOWER_RATIO = 1.2

Key = tuple[str, str, bool]  # A row's name, its folded name, and whether it is of the backward pass.


def differences(captures: Sequence[Capture], peers: Iterable[Sequence[int]]) -> tuple[Difference, ...]:
    """Where each slow rank differs from its peers, largest difference first.

    Compares self time, which excludes inner layers and waiting for other ranks.
    """
    by_rank = {capture.rank: capture for capture in captures if capture.steps}
    found: dict[int, Difference] = {}
    for members in peers:
        own = [by_rank[rank] for rank in members if rank in by_rank]
        if len(own) < 2:
            continue
        # Try GPU time and then CPU time: a layer that is slow on the CPU leaves its kernels' times unchanged.
        for on_gpu in (True, False) if all(capture.on_gpu for capture in own) else (False,):
            times = {capture.rank: _self_seconds(capture, on_gpu) for capture in own}
            keys = {key: None for seconds in times.values() for key in seconds}
            usual = {key: median_low(seconds.get(key, 0.0) for seconds in times.values()) for key in keys}
            work = median_low(sum(seconds.values()) for seconds in times.values())
            for rank, seconds in times.items():
                if rank not in found and sum(seconds.values()) > WARNING_RATIO * work:
                    found[rank] = _locate(rank, seconds, usual, work, on_gpu)
    return tuple(sorted(found.values(), key=lambda difference: difference.peer_seconds - difference.seconds))


def _self_seconds(capture: Capture, on_gpu: bool) -> dict[Key, float]:
    seconds: defaultdict[Key, float] = defaultdict(float)
    for layer in capture.layers:
        if layer.kind is not RowKind.WAIT:
            spent = layer.own.cuda_seconds if on_gpu else layer.own.cpu_seconds
            seconds[layer.name, layer.folded, layer.backward] += spent / capture.steps
    return seconds


def _locate(rank: int, seconds: dict[Key, float], usual: dict[Key, float], work: float, on_gpu: bool) -> Difference:
    """Find the layer that explains a rank's extra time.

    Tries single layers first, and then all repeats of a layer together, by their folded name.
    """
    total = sum(seconds.values())
    for naming in (0, 1):
        excess: defaultdict[str, float] = defaultdict(float)
        for key, spent in seconds.items():
            excess[key[:2][naming]] += spent - usual[key]
        name = max(excess, key=excess.__getitem__)
        own, peer = [0.0, 0.0], [0.0, 0.0]  # Forward and backward.
        for key in (key for key in seconds if key[:2][naming] == name):
            own[key[2]] += seconds[key]
            peer[key[2]] += usual[key]
        backward = own[True] - peer[True] > own[False] - peer[False]
        rest = (total - sum(own)) / (work - sum(peer)) if work > WARNING_RATIO * sum(peer) else 1.0
        if (
            excess[name] >= MIN_EXCESS_SHARE * (total - work)
            and own[backward] >= SLOWER_RATIO * max(rest, 1) * peer[backward]
        ):
            return Difference(
                rank=rank,
                name=name,
                backward=backward,
                seconds=own[backward],
                peer_seconds=peer[backward],
                on_gpu=on_gpu,
            )
    return Difference(rank=rank, name=None, seconds=total, peer_seconds=work, on_gpu=on_gpu)
