"""Lists a process's descriptors, and finds the other end of a socket, if that is on this node."""

import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

Address = ipaddress.IPv4Address | ipaddress.IPv6Address
End = tuple[str, str]  # An address and a port, in the kernel's hexadecimal.
_LISTEN, _TIME_WAIT = "0A", "06"
# From linux/sock_diag.h and linux/unix_diag.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _SHOW_PEER, _PEER_ATTRIBUTE = 4, 20, 4, 2
_UNIX_REQUEST = struct.Struct("=IHHII BBxxIIIII")
_UNIX_REPLY = struct.Struct("=4xH10x 16x HHI")  # The message's type, and its first attribute.
_ALL = 0xFFFFFFFF
_MAPPED_PREFIX = "0" * 16 + ("FFFF0000" if sys.byteorder == "little" else "0000FFFF")


class _Row(NamedTuple):
    local: End
    remote: End
    state: str
    name: str


def open_files(pid: int) -> dict[int, str]:
    """What each descriptor of a process is, such as `socket:[4112]`, `pipe:[4113]` or a path."""
    found = {}
    with suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):  # noqa: PTH208 - several times faster than `Path`.
            with suppress(OSError):
                found[int(descriptor)] = os.readlink(f"/proc/{pid}/fd/{descriptor}")  # noqa: PTH115
    return found


class TcpTable:
    """The TCP sockets of a process's network namespace. Each is named as in `open_files`."""

    def __init__(self, pid: int) -> None:
        self._rows = [row for family in ("tcp", "tcp6") for row in _rows(Path(f"/proc/{pid}/net/{family}"))]
        self._listening = [row for row in self._rows if row.state == _LISTEN]
        self._by_name = {row.name: row for row in self._rows}
        self._by_ends = {(row.local, row.remote): row.name for row in self._rows}

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def far_end(self, name: str) -> str | None:
        """The socket that this one is connected to. Until a server accepts the connection, that is its listener."""
        row = self._by_name[name]
        far = self._by_ends.get((row.remote, row.local))
        return self._listener(row.remote) if far == "socket:[0]" else far

    def closed_connections(self) -> set[tuple[End, End]]:
        """The ends of the connections that were closed within the last minute."""
        return {(row.local, row.remote) for row in self._rows if row.state == _TIME_WAIT}

    def server_of(self, ends: tuple[End, End]) -> str | None:
        """The listener that a closed connection was made to, if both of its ends were on this node."""
        return (self._listener(ends[0]) or self._listener(ends[1])) if ends[0][0] == ends[1][0] else None

    def listeners(self) -> list[tuple[str, Address, int]]:
        """The name, address and port of each listening socket."""
        return [(row.name, _address(row.local[0]), int(row.local[1], 16)) for row in self._listening]

    def _listener(self, end: End) -> str | None:
        for row in self._listening:
            if row.local[1] == end[1] and (row.local[0] == end[0] or not int(row.local[0], 16)):
                return row.name
        return None


def unix_far_end(name: str) -> str | None:
    """The socket that a Unix socket of this network namespace is connected to."""
    inode = int(name.removeprefix("socket:[").removesuffix("]"))
    with (
        suppress(OSError, struct.error),
        socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel,
    ):
        kernel.settimeout(1.0)
        header = _UNIX_REQUEST.size, _SOCK_DIAG_BY_FAMILY, 1, 0, 0
        kernel.send(_UNIX_REQUEST.pack(*header, socket.AF_UNIX, 0, _ALL, inode, _SHOW_PEER, _ALL, _ALL))
        kind, _, attribute, peer = _UNIX_REPLY.unpack_from(kernel.recv(4096))
        if kind == _SOCK_DIAG_BY_FAMILY and attribute == _PEER_ATTRIBUTE and peer:
            return f"socket:[{peer}]"
    return None


def _rows(path: Path) -> Iterator[_Row]:
    with suppress(OSError):
        for text in path.read_text().splitlines()[1:]:
            words = text.split()
            yield _Row(_end(words[1]), _end(words[2]), words[3], f"socket:[{words[9]}]")


def _end(text: str) -> End:
    """An IPv6 socket shows an IPv4 address behind a prefix. Without that, the two ends of a connection match."""
    address, _, port = text.partition(":")
    return address.removeprefix(_MAPPED_PREFIX), port


def _address(text: str) -> Address:
    words = (int(text[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(text), 8))
    return ipaddress.ip_address(b"".join(words))
