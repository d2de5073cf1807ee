"""Follows what the node's ranks send to other nodes over TCP, and how long that takes.

Gloo and NCCL's socket transport use TCP. Over InfiniBand or RoCE the sockets are idle, and are then read less often.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import median_low

from rankwatch.agent.collectors import netlink
from rankwatch.agent.collectors.sockets import open_files
from rankwatch.schema.network import PARTS, Flow, NetworkReading
from rankwatch.schema.phases import STEP_PHASES, Phase
from rankwatch.schema.report import RankReport
from rankwatch.schema.slot import Column

READ_EVERY_SECONDS = 2.5  # A slowdown is found after 5 seconds. By then a reading must show whether a link is to blame.
IDLE_EVERY_SECONDS, IDLE_BYTES_PER_SECOND = 10.0, 2000  # Heartbeats and calls to the store stay far below this rate.
PAUSE_SECONDS_PER_SOCKET = 0.002  # With thousands of sockets, this keeps the readings to half a percent of a core.
MAX_READINGS_IN_PART = 16  # Enough for steps of 20 seconds. With longer ones, some intervals have no collective.
MAX_FLOWS = 8  # Bounds the size of a report. In a ring or a tree, a node has a few neighbours.
_WAIT = Column.PHASES + STEP_PHASES.index(Phase.WAIT)

_log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Sent:
    """What was sent to one address between two readings."""

    bytes: int = 0
    sending_seconds: float = 0.0  # Connections send at the same time, so this is of the one that took longest.
    round_trip_seconds: float = math.inf  # These two are of the same connection.
    deviation_seconds: float = 0.0
    segments: int = 0
    retransmits: int = 0
    queued_bytes: int = 0


@dataclass(frozen=True)
class _Interval:
    seconds: float
    sent: dict[bytes, _Sent]
    holding: dict[int, netlink.Qdisc]  # By interface, those that held packets back, with their drops in this time.


class FlowWatch:
    def __init__(
        self,
        read_sockets: Callable[[], Iterable[netlink.TcpSocket]] = netlink.tcp_sockets,
        read_qdiscs: Callable[[], Iterable[netlink.Qdisc]] = netlink.qdiscs,
    ) -> None:
        self._read_sockets, self._read_qdiscs = read_sockets, read_qdiscs
        self._sockets: dict[int, netlink.TcpSocket] = {}  # The ranks' own, by inode.
        self._foreign: set[int] = set()
        self._qdiscs: dict[tuple[int, str], netlink.Qdisc] = {}
        self._intervals: deque[_Interval] = deque(maxlen=PARTS * MAX_READINGS_IN_PART)
        self._read_at: float | None = None
        self._due_at = -math.inf
        self._latest: NetworkReading | None = None

    def latest(self, now: float, ranks: Sequence[RankReport]) -> NetworkReading | None:
        """The newest reading, or None if the ranks have no connection to another node."""
        if now >= self._due_at:
            try:
                self._read(now, [rank.pid for rank in ranks if rank.alive])
            except OSError as error:
                _log.warning("can't read the sockets' counters: %s", error)
                self._due_at, self._latest = now + 60 * IDLE_EVERY_SECONDS, None
                return None
            self._latest = self._summarize(_work_seconds(ranks))
            flows = self._latest.flows if self._latest else ()
            is_idle = len(self._intervals) >= PARTS and all(
                max(flow.bytes_per_second) < IDLE_BYTES_PER_SECOND for flow in flows
            )
            pause = IDLE_EVERY_SECONDS if is_idle else READ_EVERY_SECONDS
            self._due_at = now + max(pause, PAUSE_SECONDS_PER_SOCKET * (len(self._sockets) + len(self._foreign)))
        return self._latest

    def _read(self, now: float, pids: list[int]) -> None:
        found = {each.inode: each for each in self._read_sockets() if each.local != each.remote}
        if found.keys() - self._sockets.keys() - self._foreign:
            names = {name for pid in pids for name in open_files(pid).values()}
            self._foreign = {inode for inode in found if f"socket:[{inode}]" not in names}
        sockets = {inode: each for inode, each in found.items() if inode not in self._foreign}
        qdiscs = {(each.interface, each.kind): each for each in self._read_qdiscs()} if sockets else {}
        if self._read_at is not None:
            holding = _holding(self._qdiscs, qdiscs)
            self._intervals.append(_Interval(now - self._read_at, _sent(self._sockets, sockets), holding))
        self._sockets, self._qdiscs, self._read_at = sockets, qdiscs, now

    def _summarize(self, work_seconds: float) -> NetworkReading | None:
        """Join the intervals into `PARTS` parts, each long enough to include collectives in a job of long steps."""
        if not self._sockets:
            return None
        parts: list[list[_Interval]] = []
        for interval in reversed(self._intervals):
            if not parts or len(parts[0]) == MAX_READINGS_IN_PART or _seconds(parts[0]) >= 2 * work_seconds:
                if len(parts) == PARTS:
                    break
                parts.insert(0, [])
            parts[0].insert(0, interval)
        intervals = [interval for part in parts for interval in part]
        busy: dict[bytes, tuple[float, int]] = {}
        for interval in intervals:
            for address, sent in interval.sent.items():
                seconds, size = busy.get(address, (0.0, 0))
                busy[address] = seconds + sent.sending_seconds, size + sent.bytes
        held = [{interface for interval in part for interface in interval.holding} for part in parts[-2:]]
        interface = min(set.intersection(*held), default=None) if held else None
        qdiscs = [interval.holding[interface] for interval in intervals if interface in interval.holding]
        return NetworkReading(
            addresses=tuple(sorted(map(netlink.address_text, {each.local for each in self._sockets.values()}))),
            flows=tuple(_flow(each, parts) for each in sorted(busy, key=busy.__getitem__, reverse=True)[:MAX_FLOWS]),
            qdisc=qdiscs[-1].kind if qdiscs else None,
            qdisc_backlog_bytes=max((each.backlog_bytes for each in qdiscs), default=0),
            qdisc_drops=sum(each.drops for each in qdiscs),
        )


def _sent(before: dict[int, netlink.TcpSocket], after: dict[int, netlink.TcpSocket]) -> dict[bytes, _Sent]:
    by_address: dict[bytes, _Sent] = {}
    for inode, now in after.items():
        then = before.get(inode)
        if then is None or now.acked_bytes <= then.acked_bytes:
            continue
        sent = by_address.setdefault(now.remote, _Sent())
        sent.bytes += now.acked_bytes - then.acked_bytes
        sent.segments += (now.segments - then.segments) % 2**32
        needless = (now.needless_retransmits - then.needless_retransmits) % 2**32
        sent.retransmits += max((now.retransmits - then.retransmits) % 2**32 - needless, 0)
        sent.queued_bytes = max(sent.queued_bytes, now.queued_bytes)
        if (seconds := max(now.sending_seconds - then.sending_seconds, 0.0)) >= sent.sending_seconds:
            sent.sending_seconds, sent.round_trip_seconds = seconds, now.round_trip_seconds
            sent.deviation_seconds = now.round_trip_deviation_seconds
    return by_address


def _holding(
    before: dict[tuple[int, str], netlink.Qdisc], after: dict[tuple[int, str], netlink.Qdisc]
) -> dict[int, netlink.Qdisc]:
    holding = {}
    for key, now in after.items():
        then = before.get(key) or now._replace(drops=0, overlimits=0)
        if before and (now.backlog_bytes or (now.drops, now.overlimits) != (then.drops, then.overlimits)):
            holding[now.interface] = now._replace(drops=max(now.drops - then.drops, 0))
    return holding


def _flow(address: bytes, parts: list[list[_Interval]]) -> Flow:
    by_part = [([each.sent[address] for each in part if address in each.sent], _seconds(part)) for part in parts]
    every = [sent for own, _ in by_part for sent in own]
    return Flow(
        address=netlink.address_text(address),
        bytes_per_second=tuple(sum(sent.bytes for sent in own) / seconds for own, seconds in by_part),
        sending_ratios=tuple(sum(sent.sending_seconds for sent in own) / seconds for own, seconds in by_part),
        round_trip_seconds=median_low(sent.round_trip_seconds for sent in every),
        steady_round_trip_seconds=median_low(
            max(sent.round_trip_seconds - sent.deviation_seconds, 0) for sent in every
        ),
        segments=sum(sent.segments for sent in every),
        retransmits=sum(sent.retransmits for sent in every),
        queued_bytes=max(sent.queued_bytes for sent in every),
    )


def _seconds(part: list[_Interval]) -> float:
    return sum(interval.seconds for interval in part)


def _work_seconds(ranks: Sequence[RankReport]) -> float:
    """The mean time in a step that the first rank doesn't wait, which is about the gap between bursts of traffic."""
    record = ranks and (ranks[0].newest or (ranks[0].records and ranks[0].records[-1]))
    if not record:
        return 0.0
    return (record.totals[Column.SECONDS] - record.totals[_WAIT]) / max(record.totals[Column.STEP], 1)
