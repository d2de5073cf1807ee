"""What a sink implements, and what it is given.

A sink is a module in this folder that defines `create(context: SinkContext) -> Sink | None`. It returns None unless the
settings ask for the sink. `create` runs while the hub starts, so it leaves slow imports and I/O to `send`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from rankwatch.detectors.store import Change
from rankwatch.schema.finding import Finding
from rankwatch.schema.settings import Settings
from rankwatch.schema.status import Status


class Mailbox:
    """The newest update for the ranks that have a tracker's run. Each agent that asks gets each update once."""

    def __init__(self) -> None:
        self.was_asked = False
        self._newest: tuple[bytes, set[str]] = b"", set()  # With the agents that have it.

    def put(self, content: bytes) -> None:
        self._newest = content, set()

    def take(self, agent: str) -> bytes:
        """The update, or nothing if the agent has had it. If a reply is lost, the next update makes up for it."""
        self.was_asked, (content, agents) = True, self._newest
        is_new = agent not in agents
        agents.add(agent)
        return content if is_new else b""


@dataclass(frozen=True)
class SinkContext:
    settings: Settings
    run: str
    say: Callable[[str], None]  # Prints a line on the job's console. Any thread may call it.
    for_ranks: Mailbox = field(default_factory=Mailbox)


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """The job at one moment. A sink reads this, and never the hub's own state, which changes under its thread."""

    status: Status
    findings: tuple[Finding, ...] = ()  # Open and resolved.
    # The most that any rank has, by use: `trainer`, `workers`, `cuda_allocated` and `cuda_peak`.
    memory_bytes: Mapping[str, int] = field(default_factory=dict)
    # The mean over ranks of their latest `loss`, `gradient_norm`, and `value/NAME` for each logged value.
    figures: Mapping[str, float] = field(default_factory=dict)
    is_final: bool = False  # The job has ended.


@dataclass(frozen=True, kw_only=True)
class Update:
    """Everything that has happened since the last call of `send`."""

    # Oldest first. `before` is the finding as it was last announced, or None if it is new to this sink.
    changes: tuple[Change, ...] = ()
    dropped_changes: int = 0  # How many older ones didn't fit the queue.
    snapshot: Snapshot | None = None  # The newest, if one was due.


class SinkError(Exception):
    """Turns the sink off. Its message is the whole console line, for a failure that the user can mend."""


class Sink(Protocol):
    """Subclass it to inherit the defaults. Its methods run on the sink's own thread, where they may block or raise."""

    # Time between snapshots, or None for a sink that takes only changes. `send` may change it. A snapshot also comes
    # with every change and at the job's end, and a large job gives fewer.
    snapshot_seconds: float | None = None
    timeout_seconds: float = 60.0  # A `send` that takes longer is reported as stuck. A busy disk takes less.

    def send(self, update: Update) -> float | None:
        """Deliver the update. Returns the seconds to wait before the next, if any. A closing hub doesn't wait."""

    def close(self, timeout_seconds: float) -> None:
        """Called after the last update. The hub's process exits within the timeout."""
        return
