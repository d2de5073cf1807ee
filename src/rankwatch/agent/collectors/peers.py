"""Finds the processes of this node that a rank waits for over a socket or a pipe, such as a generation server."""

import os
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cached_property

import psutil

from rankwatch.agent.collectors.blocking import Blocking, Call, blocking_of, thread_ids
from rankwatch.agent.collectors.sockets import End, TcpTable, open_files, unix_far_end

HOPS = 2  # A server may be behind a proxy or a router.
MAX_PEERS = 64  # Processes that are measured for one rank.
MAX_THREADS = 256  # Of one process, that are asked what they wait for.
SCAN_LASTS_SECONDS = 5.0  # A scan reads every descriptor on the node, so the node's ranks share it for this long.
_CHANNELS = ("socket:", "pipe:")
_NO_NAMED_PIPES = ("/dev/nvidia", "/dev/infiniband/", "/dev/pts/", "/dev/tty", "/proc/", "/sys/")
_CONSOLE = (0, 1, 2)  # Whatever reads a rank's output doesn't work for it.


class ProcessScan:
    """Which process holds each socket, pipe and file, and each process's children. It is made only when needed."""

    def __init__(self) -> None:
        self._at = -SCAN_LASTS_SECONDS
        self.holders: dict[str, list[int]] = {}
        self.children: dict[int, list[int]] = {}

    def refresh(self) -> None:
        if time.monotonic() - self._at < SCAN_LASTS_SECONDS:
            return
        holders: dict[str, list[int]] = {}
        children: dict[int, list[int]] = {}
        for pid in psutil.pids():
            with suppress(psutil.Error):
                if files := open_files(pid):  # Kernel threads and other users' processes have none that can be read.
                    children.setdefault(psutil.Process(pid).ppid(), []).append(pid)
                for name in set(files.values()):
                    holders.setdefault(name, []).append(pid)
        self.holders, self.children, self._at = holders, children, time.monotonic()  # Other threads may be reading.


class _Descriptors:
    """A process's sockets and pipes, read only if a thread waits on one."""

    def __init__(self, pid: int) -> None:
        self.pid = pid

    @cached_property
    def files(self) -> dict[int, str]:
        return {descriptor: name for descriptor, name in open_files(self.pid).items() if descriptor not in _CONSOLE}

    @property
    def channels(self) -> list[str]:
        return [name for name in self.files.values() if name.startswith(_CHANNELS)]

    @cached_property
    def tcp(self) -> TcpTable:
        return TcpTable(self.pid)

    def awaited(self, blockings: Iterable[Blocking]) -> set[str]:
        found = set()
        for blocking in blockings:
            names = [self.files.get(descriptor, "") for descriptor in blocking.descriptors]
            found |= {name for name in names if name.startswith(_CHANNELS)}
            if blocking.on_pipe or blocking.call is Call.POLL:  # Polling a plain file never blocks.
                found |= {name for name in names if name.startswith("/") and not name.startswith(_NO_NAMED_PIPES)}
        return found

    def awaited_by_any_thread(self) -> set[str]:
        return self.awaited(blocking_of(self.pid, thread) for thread in thread_ids(self.pid)[:MAX_THREADS])

    def far_ends(self, names: Iterable[str]) -> set[str]:
        ends = (
            (self.tcp.far_end(name) if name in self.tcp else unix_far_end(name)) if name.startswith("socket:") else name
            for name in names
        )
        return {end for end in ends if end}


class PeerFinder:
    def __init__(self, pid: int, scan: ProcessScan) -> None:
        self._pid, self._scan = pid, scan
        self._closed: set[tuple[End, End]] | None = None

    def find(self, blocking: Blocking, ranks: Collection[int], *, polls: bool, used: Collection[str]) -> set[int]:
        """The processes that the training thread waits for, with their children. Ranks are never among them.

        A connection that is merely open doesn't count. A thread that `polls` sleeps between requests, so it waits for
        the far end of the sockets that it has `used` since the last call, and for servers that have had new clients.
        """
        own = _Descriptors(self._pid)
        ranks = {self._pid, *ranks}
        ends = own.far_ends(own.channels if blocking.call is Call.UNKNOWN else own.awaited([blocking]))
        if polls:
            closed = own.tcp.closed_connections()
            new = closed - self._closed if self._closed is not None else set()
            ends |= {server for each in new if (server := own.tcp.server_of(each))}
            ends |= own.far_ends(used)
        self._closed = closed if polls else None
        peers = self._holders(ends, ranks)
        if not peers and (polls or blocking.call in (Call.LOCK, Call.POLL)):  # Another thread may do the talking.
            peers = self._holders(own.far_ends(own.awaited_by_any_thread()), ranks)
        found: set[int] = set()
        for hop in range(1, HOPS + 1):
            new_peers = sorted(self._with_children(peers, ranks) - found)[: MAX_PEERS - len(found)]
            found.update(new_peers)
            further = [_Descriptors(pid) for pid in new_peers if hop < HOPS]
            peers = self._holders(
                {end for each in further for end in each.far_ends(each.awaited_by_any_thread())}, ranks
            )
        return found

    def _holders(self, ends: set[str], ranks: set[int]) -> set[int]:
        # Forked loader workers inherit their rank's sockets, so a socket that a rank holds leads to nobody else.
        for rank in ranks:
            if any(end.startswith("socket:") for end in ends):
                ends = ends - {name for name in open_files(rank).values() if name.startswith("socket:")}
        if not ends:
            return set()
        self._scan.refresh()
        return {pid for end in ends for pid in self._scan.holders.get(end, ())} - ranks - {os.getpid()}

    def _with_children(self, pids: set[int], ranks: set[int]) -> set[int]:
        """Add the descendants of each process. A launcher's are left out, since they are the job itself."""
        found = set(pids)
        for pid in pids:
            below, fresh = {pid}, {pid}
            while fresh := {child for parent in fresh for child in self._scan.children.get(parent, ())} - below:
                below |= fresh
            if not below & ranks:
                found |= below
        return found - {os.getpid()}
