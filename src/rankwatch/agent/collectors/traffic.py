"""Counts the bytes that a process has moved to and from files and TCP sockets, and its calls to read and write."""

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
            io = _io_counters(pid)
            totals[f"process {pid}"] = max(io["rchar"] + io["wchar"], io["read_bytes"] + io["write_bytes"])
            names.update(open_files(pid).values())
    with suppress(OSError):
        for each in netlink.tcp_sockets(netlink.ALL_STATES):
            if f"socket:[{each.inode}]" in names:
                totals[f"socket {each.inode}"] = each.acked_bytes + each.received_bytes
    return totals


def io_calls(pids: list[int]) -> int:
    """How many system calls these processes have made to read or write."""
    calls = 0
    for pid in pids:
        with suppress(OSError):
            calls += sum(count for name, count in _io_counters(pid).items() if name in ("syscr", "syscw"))
    return calls


def _io_counters(pid: int) -> dict[str, int]:
    rows = (row.split(": ") for row in Path(f"/proc/{pid}/io").read_text().splitlines())
    return {name: int(count) for name, count in rows}
