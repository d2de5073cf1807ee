"""What an agent reports of its ranks' TCP connections to other nodes."""

from rankwatch.schema.message import Message

PARTS = 3  # A reading covers this many consecutive intervals. A fault must show in each, so that a burst doesn't count.


class Flow(Message, frozen=True, kw_only=True):
    """What the node's ranks send to one address, over all their connections to it."""

    address: str
    # These two have a value for each interval, the oldest first. Intervals from before the agent started are missing.
    bytes_per_second: tuple[float, ...]
    sending_ratios: tuple[float, ...]  # The share of time with data on its way that the receiver had room for.
    round_trip_seconds: float
    # That, less its mean deviation. A queue or a delay lengthens every round trip, and shows here. A receiver that
    # delays its acknowledgement of a message's end lengthens only a few, and doesn't.
    steady_round_trip_seconds: float = 0.0
    segments: int = 0
    retransmits: int = 0  # Without those of which the receiver had the data already.
    queued_bytes: int = 0  # The longest that a socket's send queue was seen to be.


class NetworkReading(Message, frozen=True, kw_only=True):
    addresses: tuple[str, ...]  # This node's ends of the connections.
    flows: tuple[Flow, ...] = ()
    # The kind of the node's queueing discipline that has held packets back in the last two intervals, if one has.
    qdisc: str | None = None
    qdisc_backlog_bytes: int = 0
    qdisc_drops: int = 0
