"""Counts the bytes that a process has moved to and from files and TCP sockets."""

from contextlib import suppress
from pathlib import Path

from rankwatch.agent.collectors import netlink
from rankwatch.agent.collectors.sockets import open_files


def moved_bytes(pids: list[int]) -> dict[str, int]:
    """The bytes moved so far by each process and by each of their TCP sockets.

    Sockets are counted apart because /proc/PID/io misses `send` and `recv`.
    """
    totals: dict[str, int] = {}
    names: set[str] = set()
    for pid in pids:
        with suppress(OSError):
            io = dict(row.split(": ") for row in Path(f"/proc/{pid}/io").read_text().splitlines())
            calls, storage = int(io["rchar"]) + int(io["wchar"]), int(io["read_bytes"]) + int(io["write_bytes"])
            totals[f"process {pid}"] = max(calls, storage)
            names.update(open_files(pid).values())
    with suppress(OSError):
        for each in netlink.tcp_sockets(netlink.ALL_STATES):
            if f"socket:[{each.inode}]" in names:
                totals[f"socket {each.inode}"] = each.acked_bytes + each.received_bytes
    return totals
