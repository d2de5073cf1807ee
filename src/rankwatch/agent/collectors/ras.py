"""Asks NCCL's RAS on this node for a report on a job.

It connects only to the address in the job's NCCL_RAS_ADDR, if that is this node's, or to NCCL's default port if one of
the job's own processes listens there. So a job without NCCL causes no connection.
"""

import ipaddress
import os
import re
import socket
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from rankwatch.agent.collectors.sockets import TcpTable, open_files
from rankwatch.base.errors import InputError
from rankwatch.schema.ras import MAX_RAS_BYTES, RasReport
from rankwatch.schema.ras_json import is_json, parse_json
from rankwatch.schema.ras_text import parse_text

DEFAULT_PORT = 28028
ASK_SECONDS = 4.5  # RAS waits 2 s for a rank that doesn't answer. The hub waits 8 s for the agent.
ATTEMPTS = 6  # One user's jobs on a node share the port, and the kernel gives each connection to any of them.
# NCCL before 2.28.7 refuses the second line, and answers in text.
_REQUEST = b"TIMEOUT 2\nSET FORMAT json\nVERBOSE STATUS\n"


@dataclass(frozen=True)
class _Server:
    host: str
    port: int
    is_shared: bool  # A process outside the job listens there.


def ask_ras(pids: Collection[int], seconds: float = ASK_SECONDS) -> RasReport | None:
    """The report on the job that has these ranks on this node, or None if RAS isn't there or doesn't answer for it."""
    deadline = time.monotonic() + seconds
    for server in _servers(pids):
        for _ in range(ATTEMPTS):
            if time.monotonic() >= deadline or (report := _ask(server, deadline)) is None:
                break
            if _is_about(report, pids, server):
                return report.condensed()
    return None


def _servers(pids: Collection[int]) -> list[_Server]:
    """Where the job's RAS may be asked. In another network namespace, the same address is somebody else's."""
    here = [pid for pid in pids if _network_of(pid) == _network_of(os.getpid())]
    if not here:
        return []
    named = list(dict.fromkeys(address for pid in here if (address := _named_address(pid))))
    sockets = {name for pid in here for name in open_files(pid).values()}
    listeners = TcpTable(here[0]).listeners()
    default = [(str(host), port) for name, host, port in listeners if port == DEFAULT_PORT and name in sockets]
    return [
        _Server(_reachable(host), port, any(own == port and name not in sockets for name, _, own in listeners))
        for host, port in named or dict.fromkeys(default)
    ]


def _network_of(pid: int) -> int | None:
    try:
        return Path(f"/proc/{pid}/ns/net").stat().st_ino
    except OSError:
        return None


def _named_address(pid: int) -> tuple[str, int] | None:
    """The address in a process's NCCL_RAS_ADDR. It is None unless it is one of this node's, as it is for NCCL."""
    with suppress(psutil.Error, OSError, ValueError, OverflowError):
        if found := re.fullmatch(r"\[?(.+?)\]?:(\d{1,5})", psutil.Process(pid).environ().get("NCCL_RAS_ADDR", "")):
            family, _, _, _, address = socket.getaddrinfo(found[1], None, type=socket.SOCK_STREAM)[0]
            with socket.socket(family) as trial:
                trial.bind(address)
            return (str(address[0]), int(found[2])) if 0 < int(found[2]) < 1 << 16 else None
    return None


def _reachable(host: str) -> str:
    address = ipaddress.ip_address(host)
    return host if not address.is_unspecified else "127.0.0.1" if address.version == 4 else "::1"


def _ask(server: _Server, deadline: float) -> RasReport | None:
    answer = bytearray()
    with suppress(OSError), socket.create_connection((server.host, server.port), timeout=1.0) as connection:
        connection.sendall(_REQUEST)  # The sending side stays open, since RAS drops a client that closes it.
        while len(answer) <= MAX_RAS_BYTES and (left := deadline - time.monotonic()) > 0:
            connection.settimeout(left)
            if not (piece := connection.recv(1 << 20)):
                break
            answer += piece
    text = answer.decode(errors="replace")
    with suppress(InputError):
        # The text form's start comes at once, and would look healthy if the rest never came.
        reports = parse_json(text) if is_json(text) else parse_text(text) if "Warnings" in text or "#" in text else []
        return reports[-1] if reports else None
    return None


def _is_about(report: RasReport, pids: Collection[int], server: _Server) -> bool:
    """Whether the answer is this job's. Nodes can have equal pids, so most of one host's must be the job's."""
    ours = {alias for pid in pids for alias in _aliases(pid)}
    by_host: dict[str | None, set[int]] = {}
    for member in report.members():
        if member.pid is not None:
            by_host.setdefault(member.host, set()).add(member.pid)
    if any(2 * len(own & ours) > min(len(own), len(pids)) for own in by_host.values()):
        return True
    # The text form lists only the ranks that stand out, which may all be on other nodes.
    return not report.is_complete and not server.is_shared


def _aliases(pid: int) -> set[int]:
    """A process's pid here, and in its own container."""
    with suppress(OSError):
        if found := re.search(r"^NSpid:(.*)", Path(f"/proc/{pid}/status").read_text(errors="replace"), re.M):
            return {pid, *map(int, found[1].split())}
    return {pid}
