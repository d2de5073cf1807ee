"""Opens the hub's listening sockets."""

import errno
import socket
from collections.abc import Callable

from rankwatch.schema.settings import Address

NEXT_PORTS = 100  # More than the jobs that share a node. If all are taken, the kernel picks a port.
BACKLOG = 4096  # Every agent of a large job connects at once.


def listen(wanted: Address, purpose: str, say: Callable[[str], None]) -> socket.socket:
    """Listen at the wanted address, or else on the next free port, or else on loopback. A fallback is said.

    `purpose` goes into that line, as in "so metrics are on 127.0.0.1:29591".
    """
    ports = [*range(wanted.port, min(wanted.port + NEXT_PORTS, 65536)), 0] if wanted.port else [0]
    reason = "the port is taken"
    for port in ports:
        try:
            server = _bind(wanted.host, port)
            break
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                reason = (error.strerror or str(error)).partition(" (")[0].lower()
                server = _bind("127.0.0.1", 0)
                break
    else:
        raise OSError(f"there is no free port on {wanted.host}")
    if port != wanted.port or reason != "the port is taken":
        say(f"can't listen on {wanted} ({reason}), so {purpose} on {address_of(server)}.")
    return server


def address_of(server: socket.socket) -> Address:
    return Address(*server.getsockname()[:2])


def every_interface() -> str:
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


def _bind(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    both = host == "::" and socket.has_dualstack_ipv6()
    return socket.create_server((host, port), family=family, backlog=BACKLOG, dualstack_ipv6=both)
