"""Finds the TCP flows between nodes that are slower than the others, and which of their two ends is to blame.

In a ring every flow carries the same bytes, so rates can't tell them apart. The time in which a flow has data on its
way can: the slow one is sending all the time, and the others are waiting for it.
"""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from rankwatch.base.text import duration, size
from rankwatch.schema.network import PARTS, Flow, NetworkReading

BULK_SHARE = 1 / 3  # Only flows with this share of the largest one's bytes are compared. Small messages cost more each.
SLOW_FACTOR = 3.0  # Healthy flows' times for a byte differ by up to half on a busy machine.
MIN_EXCESS_RATIO = 0.1  # A slow flow takes this share of all time more than it would at the usual rate.
# A flow that retransmits more than this share, and this many times the usual flow's, is at fault however little slower
# it is. What loss costs varies, so it must take the first share of time in every interval, and the second in most.
LOSS_RATIO, LOSS_FACTOR = 0.005, 4.0
MIN_LOSSY_EXCESS_RATIO, USUAL_LOSSY_EXCESS_RATIO = 0.02, 0.05
STEADY_ROUND_TRIP_SHARE = 0.2  # Behind a queue a third or more of a round trip is steady, and otherwise none of it.
MIN_RETRANSMITS = 5  # Fewer say nothing about a rate of loss.
# The end with the fault has round trips to third nodes that are this many times the other end's, and this share of the
# slow flow's own.
ROUND_TRIP_FACTOR, ROUND_TRIP_SHARE = 3.0, 0.2
STEADY_SHARE = 0.7  # If the first interval has less of the last one's excess, the fault began during it.
QUEUED_BYTES = 128 * 1024  # A send queue this long shows a limit on the rate, and not only a longer path.


@dataclass(frozen=True)
class Path:
    sender: str
    receiver: str
    flow: Flow

    @property
    def loss_ratio(self) -> float:
        return self.flow.retransmits / self.flow.segments if self.flow.retransmits >= MIN_RETRANSMITS else 0.0

    @property
    def has_steady_round_trips(self) -> bool:
        return self.flow.steady_round_trip_seconds >= STEADY_ROUND_TRIP_SHARE * self.flow.round_trip_seconds

    def seconds_per_byte(self, part: int) -> float:
        return self.flow.sending_ratios[part] / self.flow.bytes_per_second[part]


@dataclass(frozen=True)
class SlowPath:
    path: Path
    excess_ratio: float  # The share of all time that it would save at the usual rate.
    bytes_per_second: float  # While it is sending.
    usual_bytes_per_second: float
    is_steady: bool = False  # It began before the first interval, so the other nodes' readings show it too.


@dataclass(frozen=True)
class Blame:
    slow: SlowPath
    reason: str  # Why this end of the path is blamed, and not the other.


class Flows:
    """The flows between the job's nodes. Those to other addresses, such as a storage server's, are left out."""

    def __init__(self, readings: Mapping[str, NetworkReading]) -> None:
        self._readings = readings
        owners: dict[str, str | None] = {}  # Behind NAT, several nodes may have the same address.
        for node, reading in readings.items():
            for address in reading.addresses:
                owners[address] = node if owners.get(address, node) == node else None
        self._paths = [
            Path(node, owner, flow)
            for node, reading in readings.items()
            for flow in reading.flows
            if (owner := owners.get(flow.address)) not in (None, node) and owner and _is_sound(flow)
        ]
        self._limited_nodes = sum(reading.qdisc is not None for reading in readings.values())
        self._by_node: dict[str, list[Path]] = {}

    def slow_lately(self) -> list[SlowPath]:
        """The flows that were slow in the latest interval."""
        return self._slow_in(-1)

    def slow_throughout(self) -> list[SlowPath]:
        """The flows that were slow in every interval, the worst first, each with its median interval's figures."""
        if not (lately := self._slow_in(-1)):
            return []
        earlier = [{id(slow.path): slow for slow in self._slow_in(part)} for part in range(-PARTS, -1)]
        found = []
        for last in lately:
            parts = [*(part[id(last.path)] for part in earlier if id(last.path) in part), last]
            middle = sorted(parts, key=lambda slow: slow.excess_ratio)[len(parts) // 2]
            if len(parts) == PARTS and middle.excess_ratio >= USUAL_LOSSY_EXCESS_RATIO:
                found.append(replace(middle, is_steady=parts[0].excess_ratio >= STEADY_SHARE * last.excess_ratio))
        return sorted(found, key=lambda slow: -slow.excess_ratio)

    def blame(self, slow_paths: Sequence[SlowPath], named: Collection[str] = ()) -> dict[str, Blame]:
        """The node that is to blame for each path, where one is. `named` are the nodes that are in findings already."""
        self._by_node = {}
        for path in self._paths if slow_paths else ():
            for node in (path.sender, path.receiver):
                self._by_node.setdefault(node, []).append(path)
        blamed: dict[str, Blame] = {}
        for rule in (self._by_losses, self._by_round_trips, self._by_qdisc):
            for slow in _unexplained(slow_paths, blamed):
                if found := rule(slow.path):
                    blamed.setdefault(found[0], Blame(slow, found[1]))
        left = _unexplained(slow_paths, blamed)
        partners = Counter(node for pair in {frozenset(_ends(slow.path)) for slow in left} for node in pair)
        for slow in left:
            ends = sorted(_ends(slow.path), key=partners.__getitem__)
            if partners[ends[0]] == 1 < partners[ends[1]]:
                blamed.setdefault(ends[1], Blame(slow, f"it is at one end of {partners[ends[1]]} slow paths"))
        for slow in _unexplained(slow_paths, blamed):
            if earlier := [node for node in _ends(slow.path) if node in named]:
                blamed.setdefault(earlier[0], Blame(slow, ""))
            elif len(slow_paths) == 1 and slow.is_steady and self._overflows_at_receiver(slow.path):
                reason = (
                    f"{slow.path.sender} holds nothing back, so the limit is most likely at this node's switch port"
                )
                blamed[slow.path.receiver] = Blame(slow, reason)
        return blamed

    def _slow_in(self, part: int) -> list[SlowPath]:
        paths = [path for path in self._paths if len(path.flow.bytes_per_second) >= -part]
        least = BULK_SHARE * max((path.flow.bytes_per_second[part] for path in paths), default=0.0)
        bulk = [path for path in paths if path.flow.bytes_per_second[part] >= least > 0]
        if len(bulk) < 2:
            return []
        # The lower quartile, since one node of three can slow two flows of three.
        usual = sorted(bulk, key=lambda path: path.seconds_per_byte(part))[(len(bulk) - 1) // 4]
        usual_cost = usual.seconds_per_byte(part)
        found = []
        for path in bulk:
            cost = path.seconds_per_byte(part)
            excess = (cost - usual_cost) * path.flow.bytes_per_second[part]
            is_lossy = path.loss_ratio >= max(LOSS_RATIO, LOSS_FACTOR * usual.loss_ratio)
            # A flow also seems to be sending while its receiver delays an acknowledgement, as in a healthy pipeline.
            is_held_up = (
                path.has_steady_round_trips or path.loss_ratio >= LOSS_RATIO or self._readings[path.sender].qdisc
            )
            is_slow = is_held_up and excess >= MIN_EXCESS_RATIO and cost >= SLOW_FACTOR * usual_cost
            if is_slow or (is_lossy and excess >= MIN_LOSSY_EXCESS_RATIO):
                found.append(SlowPath(path, excess, 1 / cost, 1 / usual_cost if usual_cost else math.inf))
        return found

    def _with_third_nodes(self, node: str, path: Path) -> list[Path]:
        return [each for each in self._by_node[node] if {each.sender, each.receiver} != {path.sender, path.receiver}]

    def _by_round_trips(self, path: Path) -> tuple[str, str] | None:
        """A queue or a delay on a node's link, in either direction, slows its round trips to every other node."""
        seconds = {
            node: min(each.flow.round_trip_seconds for each in others)
            for node in _ends(path)
            if (others := self._with_third_nodes(node, path))
        }
        if len(seconds) < 2:
            return None
        near, far = sorted(seconds, key=seconds.__getitem__)
        if seconds[far] < max(ROUND_TRIP_FACTOR * seconds[near], ROUND_TRIP_SHARE * path.flow.round_trip_seconds):
            return None
        if not any(each.has_steady_round_trips for each in self._with_third_nodes(far, path)):
            return None
        own, other = duration(seconds[far]), duration(seconds[near])
        return far, f"its round trips to other nodes take {own}, and those of {near} take {other}"

    def _losses_elsewhere(self, path: Path) -> tuple[float, float]:
        """The share of segments that are lost from the sender to third nodes, and from third nodes to the receiver."""
        out = [each for each in self._with_third_nodes(path.sender, path) if each.sender == path.sender]
        into = [each for each in self._with_third_nodes(path.receiver, path) if each.receiver == path.receiver]
        return fmean([each.loss_ratio for each in out] or [0]), fmean([each.loss_ratio for each in into] or [0])

    def _by_losses(self, path: Path) -> tuple[str, str] | None:
        out, into = self._losses_elsewhere(path)
        if path.loss_ratio < LOSS_RATIO or max(out, into) < max(path.loss_ratio / 3, 2 * min(out, into)):
            return None
        if out > into:
            return path.sender, f"{out:.1%} of what it sends to other nodes is retransmitted too"
        return path.receiver, f"{into:.1%} of what other nodes send to it is retransmitted too"

    def _by_qdisc(self, path: Path) -> tuple[str, str] | None:
        holding = [node for node in _ends(path) if self._readings[node].qdisc]
        if len(holding) != 1 or 2 * self._limited_nodes > len(self._readings):  # A limit on most nodes is no fault.
            return None
        reading = self._readings[holding[0]]
        queue = f"{size(reading.qdisc_backlog_bytes)} queued and {reading.qdisc_drops:,} dropped"
        return holding[0], f"its own {reading.qdisc} qdisc holds packets back, with up to {queue}"

    def _overflows_at_receiver(self, path: Path) -> bool:
        """Whether a flow that is the only slow one is held up behind the sender's link.

        A switch queues and drops packets at the port by which they leave it, which is the receiver's. A slow link
        between switches would slow more than one flow.
        """
        # The sender's own figures are as new as the slow flow's. The other nodes' may be older than the fault.
        sent = [each for each in self._with_third_nodes(path.sender, path) if each.sender == path.sender]
        own = min((each.flow.steady_round_trip_seconds for each in sent), default=0.0)
        others = [each.flow.round_trip_seconds for each in self._with_third_nodes(path.receiver, path)]
        if self._readings[path.sender].qdisc or own > ROUND_TRIP_FACTOR * min(others, default=math.inf):
            return False
        if path.loss_ratio >= LOSS_RATIO:
            return self._losses_elsewhere(path)[0] < path.loss_ratio / 3
        return path.flow.queued_bytes >= QUEUED_BYTES


def _ends(path: Path) -> tuple[str, str]:
    return path.sender, path.receiver


def _unexplained(slow_paths: Sequence[SlowPath], blamed: Collection[str]) -> list[SlowPath]:
    return [slow for slow in slow_paths if slow.path.sender not in blamed and slow.path.receiver not in blamed]


def _is_sound(flow: Flow) -> bool:
    return len(flow.bytes_per_second) == len(flow.sending_ratios) and flow.segments >= flow.retransmits
