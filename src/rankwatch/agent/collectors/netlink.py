"""Asks the kernel for the counters of TCP sockets and of queueing disciplines, as `ss -ti` and `tc -s qdisc` do."""

import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

# From linux/netlink.h, rtnetlink.h, inet_diag.h, tcp.h and gen_stats.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_RTM_NEWQDISC, _RTM_GETQDISC = 36, 38
_REQUEST_DUMP = 0x301
_INET_DIAG_INFO = 2
_TCA_KIND, _TCA_STATS2, _TCA_STATS_QUEUE = 1, 7, 3
_TC_H_ROOT, _TC_H_INGRESS = 0xFFFFFFFF, 0xFFFFFFF1
ESTABLISHED, ALL_STATES = 1 << 1, 0xFFFFFFFF
_HEADER = struct.Struct("=IHHII")
_ATTRIBUTE = struct.Struct("=HH")
_ATTRIBUTE_TYPE = 0x3FFF  # The other bits are flags.
_SOCKET_REQUEST = struct.Struct("=BBBxI48x")
_SOCKET = struct.Struct("=8x16s16s20xI4xI")  # inet_diag_msg: both addresses, the send queue and the inode.
# tcp_info: rtt, rttvar, total_retrans, bytes_acked, bytes_received, data_segs_out, busy_time, rwnd_limited and
# dsack_dups.
_TCP_INFO = struct.Struct("=68xII24xI16xQQ20xI8xQQ32xI")
_QDISC = struct.Struct("=4xi4xI4x")  # tcmsg: the interface and the parent.
_QUEUE = struct.Struct("=4xII4xI")  # gnet_stats_queue: backlog, drops and overlimits.
_MAPPED_IPV4 = bytes(10) + b"\xff\xff"


class TcpSocket(NamedTuple):
    inode: int
    local: bytes  # An address of 4 or 16 bytes.
    remote: bytes
    queued_bytes: int  # Written by the process, and not yet acknowledged.
    acked_bytes: int
    received_bytes: int
    segments: int  # Sent with data, retransmitted ones too.
    retransmits: int
    # How long it has had data in flight or waiting to be sent, less the time in which the receiver had no room for it.
    sending_seconds: float
    round_trip_seconds: float  # The kernel's moving average.
    round_trip_deviation_seconds: float
    needless_retransmits: int  # Those of which the receiver said that it had the data already.


class Qdisc(NamedTuple):
    interface: int
    kind: str
    backlog_bytes: int
    drops: int
    overlimits: int  # How often a rate limit has held a packet back.


def tcp_sockets(states: int = ESTABLISHED) -> Iterator[TcpSocket]:
    """The TCP sockets of this network namespace. Raises OSError if the kernel doesn't tell."""
    for family, length in ((socket.AF_INET, 4), (socket.AF_INET6, 16)):
        request = _SOCKET_REQUEST.pack(family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), states)
        for message in _dump(_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, request, _SOCK_DIAG_BY_FAMILY):
            if (info := _attribute(message, _SOCKET.size, _INET_DIAG_INFO)) is None:
                continue
            local, remote, queued, inode = _SOCKET.unpack_from(message)
            # An older kernel has fewer fields. Without `busy_time`, from before 4.10, no socket seems slow.
            fields = _TCP_INFO.unpack_from(info.ljust(_TCP_INFO.size, b"\0"))
            round_trip, deviation, retransmits, acked, received, segments, busy, no_room, needless = fields
            local, remote = local[:length].removeprefix(_MAPPED_IPV4), remote[:length].removeprefix(_MAPPED_IPV4)
            seconds = (busy - no_room) / 1e6, round_trip / 1e6, deviation / 1e6
            counts = queued, acked, received, segments, retransmits
            yield TcpSocket(inode, local, remote, *counts, *seconds, needless)


def qdiscs() -> Iterator[Qdisc]:
    """Each interface's root and ingress disciplines, whose counters include their children's. May raise OSError."""
    for message in _dump(socket.NETLINK_ROUTE, _RTM_GETQDISC, bytes(_QDISC.size), _RTM_NEWQDISC):
        interface, parent = _QDISC.unpack_from(message)
        queue = _attribute(_attribute(message, _QDISC.size, _TCA_STATS2) or b"", 0, _TCA_STATS_QUEUE)
        if parent in (_TC_H_ROOT, _TC_H_INGRESS) and queue is not None:
            kind = (_attribute(message, _QDISC.size, _TCA_KIND) or b"").rstrip(b"\0").decode(errors="replace")
            yield Qdisc(interface, kind, *_QUEUE.unpack_from(queue))


def address_text(address: bytes) -> str:
    return socket.inet_ntop(socket.AF_INET if len(address) == 4 else socket.AF_INET6, address)


def _dump(protocol: int, request_type: int, request: bytes, reply_type: int) -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol) as kernel:
        kernel.settimeout(1.0)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), request_type, _REQUEST_DUMP, 0, 0) + request)
        while data := kernel.recv(1 << 16):
            at = 0
            while at < len(data):
                length, kind = _HEADER.unpack_from(data, at)[:2]
                if kind != reply_type:  # The dump's end, or an error, as for IPv6 where that is turned off.
                    return
                yield data[at + _HEADER.size : at + length]
                at += _aligned(length)


def _attribute(message: bytes, at: int, wanted: int) -> bytes | None:
    while at + _ATTRIBUTE.size <= len(message):
        length, kind = _ATTRIBUTE.unpack_from(message, at)
        if kind & _ATTRIBUTE_TYPE == wanted:
            return message[at + _ATTRIBUTE.size : at + length]
        at += _aligned(length)
    return None


def _aligned(length: int) -> int:
    return max((length + 3) & ~3, 4)
