"""Counts the bytes that a process has moved to and from files and TCP sockets."""

import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

# From linux/netlink.h, linux/inet_diag.h and linux/tcp.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_REQUEST_DUMP = 0x301
_INET_DIAG_INFO = 2
_ALL_STATES = 0xFFFFFFFF
_HEADER = struct.Struct("=IHHII")
_REQUEST = struct.Struct("=BBBxI48x")
_MESSAGE = struct.Struct("=68xI")  # inet_diag_msg, which ends with the inode.
_ATTRIBUTE = struct.Struct("=HH")
_TCP_BYTES = struct.Struct("=120xQQ")  # tcp_info's bytes_acked and bytes_received.


def moved_bytes(pids: list[int]) -> dict[str, int]:
    """The bytes moved so far by each process and by each of their TCP sockets.

    Sockets are counted apart because /proc/PID/io misses `send` and `recv`.
    """
    totals, inodes = {}, set()
    for pid in pids:
        with suppress(OSError):
            io = dict(row.split(": ") for row in Path(f"/proc/{pid}/io").read_text().splitlines())
            calls, storage = int(io["rchar"]) + int(io["wchar"]), int(io["read_bytes"]) + int(io["write_bytes"])
            totals[f"process {pid}"] = max(calls, storage)
            inodes |= set(_socket_inodes(pid))
    with suppress(OSError):
        for family in (socket.AF_INET, socket.AF_INET6):
            totals |= {f"socket {inode}": count for inode, count in _tcp_bytes(family) if inode in inodes}
    return totals


def _socket_inodes(pid: int) -> Iterator[int]:
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            if (target := os.fspath(link.readlink())).startswith("socket:["):
                yield int(target[8:-1])


def _tcp_bytes(family: int) -> Iterator[tuple[int, int]]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1.0)
        request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), _ALL_STATES)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _REQUEST_DUMP, 0, 0) + request)
        while data := kernel.recv(1 << 16):
            while data:
                length, kind = _HEADER.unpack_from(data)[:2]
                if kind != _SOCK_DIAG_BY_FAMILY:
                    return
                yield from _parse(data[_HEADER.size : length])
                data = data[_aligned(length) :]


def _parse(message: bytes) -> Iterator[tuple[int, int]]:
    at = _MESSAGE.size
    while at < len(message):
        length, kind = _ATTRIBUTE.unpack_from(message, at)
        if kind == _INET_DIAG_INFO and length >= _ATTRIBUTE.size + _TCP_BYTES.size:
            yield _MESSAGE.unpack_from(message)[0], sum(_TCP_BYTES.unpack_from(message, at + _ATTRIBUTE.size))
        at += _aligned(length)


def _aligned(length: int) -> int:
    return max((length + 3) & ~3, 4)
