"""The hub's console lines, each kept until an agent has printed it."""

import hashlib
import secrets
from threading import Lock

from rankwatch.schema.requests import MAX_CONSOLE_LINES, PrintLine
from rankwatch.state.broker import Broker

# How long an agent has to confirm lines before another may get them. Agents report more often than this.
HANDOVER_SECONDS = 5.0


class ConsoleQueue:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._lock = Lock()  # The threads that write files and post to the webhook add lines too.
        self._lines: dict[str, str] = {}
        self._agent: str | None = None  # The agent that was last given lines.

    def add(self, text: str, identity: object = None) -> None:
        """Queue a line. Give an `identity` to one that a restarted hub might say again, so that it is printed once."""
        digest = hashlib.blake2b(repr(identity).encode(), digest_size=8)
        self.restore({secrets.token_hex(8) if identity is None else digest.hexdigest(): text})

    def restore(self, lines: dict[str, str]) -> None:
        with self._lock:
            self._lines = dict([*(self._lines | lines).items()][-MAX_CONSOLE_LINES:])

    def waiting(self) -> dict[str, str]:
        """The lines that no agent has printed, by id, oldest first."""
        with self._lock:
            self._lines = {line_id: text for line_id, text in self._lines.items() if not self._broker.answers(line_id)}
            return dict(self._lines)

    def withdraw_from(self, agent: str) -> None:
        """Take back the unprinted lines of an agent that no longer has the console, so another can get them at once."""
        if agent == self._agent:
            self._agent = None
            for line_id in self.waiting():
                self._broker.cancel(line_id)

    def send_to(self, agent: str) -> None:
        """Ask this agent to print the lines, unless another agent has them and may still confirm them."""
        lines = self.waiting()
        if agent == self._agent or not any(map(self._broker.is_pending, lines)):
            self._agent = agent
            for line_id, text in lines.items():
                self._broker.ask([agent], PrintLine(id=line_id, text=text), expires_seconds=HANDOVER_SECONDS)
