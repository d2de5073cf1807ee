"""The hub's console lines, each kept until an agent says that it has printed it."""

import hashlib
import secrets
from collections.abc import Iterable
from threading import Lock

from rankwatch.schema.report import MAX_CONSOLE_LINES

HANDOVER_SECONDS = 5.0  # How long lines that one agent was given are kept from another. It reports more often.


class ConsoleQueue:
    """An agent remembers the ids that it has printed, so a line that is sent again is not printed again."""

    def __init__(self) -> None:
        self._lock = Lock()  # The threads that write files and post to the webhook add lines too.
        self._lines: dict[str, str] = {}
        self._given: tuple[str, float] | None = None  # Which agent was last given lines, and when.

    def add(self, text: str, identity: object = None) -> None:
        """Give an `identity` to a line that a restarted hub might say again. Its `repr` makes the id."""
        digest = hashlib.blake2b(repr(identity).encode(), digest_size=8)
        self.restore({secrets.token_hex(8) if identity is None else digest.hexdigest(): text})

    def restore(self, lines: dict[str, str]) -> None:
        with self._lock:
            self._lines = dict([*(self._lines | lines).items()][-MAX_CONSOLE_LINES:])

    def waiting(self) -> dict[str, str]:
        """The lines by id, oldest first."""
        with self._lock:
            return dict(self._lines)

    def acknowledge(self, agent: str, ids: Iterable[str]) -> None:
        with self._lock:
            for printed in ids:
                self._lines.pop(printed, None)
        if self._given is not None and self._given[0] == agent:
            self._given = None

    def give(self, agent: str, now: float) -> dict[str, str]:
        """The lines for this agent to print: none while another agent may have printed them and not yet said so."""
        if self._given is not None and self._given[0] != agent and now - self._given[1] < HANDOVER_SECONDS:
            return {}
        lines = self.waiting()
        self._given = (agent, now) if lines else None
        return lines
