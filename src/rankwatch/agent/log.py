"""The agent's log. Its lines travel to the hub with the reports, and the hub writes them to the run folder.

So a node needs no access to that folder, and a shared file system has one writer in place of thousands.
"""

import logging
import os
import platform
import re
import socket
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from rankwatch.base import log
from rankwatch.base.node_folder import NodeFolder
from rankwatch.base.text import name_ranks
from rankwatch.schema.ending import Ending, signal_name
from rankwatch.schema.report import NodeReport, RankReport, Reply
from rankwatch.schema.settings import Settings
from rankwatch.schema.version import __version__

MAX_WAITING_LINES = 2000  # At most 4 MB. Past this, new lines are dropped, since the first ones show what went wrong.
MAX_LINES_PER_REPORT = 200  # Keeps a report far below its size limit, and still fits a whole traceback.
WRITE_SECONDS = 1.0  # How long an exiting agent waits for the run folder's disk.
NEW_SIGNAL_SECONDS = 0.5  # A signal's time is worked out from its age, so it varies a little between reports.
UNSENT_FILE, RUN_FOLDER_FILE = "unsent-log", "run-folder"  # In the node folder, for a restarted agent.

_log = logging.getLogger(__name__)


class AgentLog:
    """Holds log lines until the hub has them. It also logs what changes from one report or reply to the next."""

    def __init__(self, folder: NodeFolder) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._waiting: deque[tuple[int, str]] = deque()  # Each line with its level.
        self._dropped = 0
        # The lines of the last report, until it is answered. They are sent again unchanged, so the hub spots a repeat.
        self._sent = tuple((folder.read(UNSENT_FILE) or b"").decode().splitlines())
        (folder.path / UNSENT_FILE).unlink(missing_ok=True)
        self._run_folder = (folder.read(RUN_FOLDER_FILE) or b"").decode()
        self._node = socket.gethostname()
        self._is_configured = self._has_ended = False
        self._is_answered: bool | None = None  # Whether the last report was. None until the hub first answers.
        self._problem: str | None = None
        self._ranks: dict[tuple[int, int], tuple[object, ...]] = {}  # By pid and start time, the state last logged.
        self._signalled_at: float | None = None

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Log while the block runs. When it ends or raises, save any lines that the hub does not have."""
        try:
            with log.capturing(self._add):
                log.set_level("debug")  # Until a rank's settings give the level.
                where = os.getpid(), self._node, platform.python_version()
                _log.info("agent of rankwatch %s started as pid %d on %s, with Python %s", __version__, *where)
                yield
        finally:
            if self._sent or self.has_unsent():
                self._save_unsent()

    def has_unsent(self) -> bool:
        """Whether lines wait for the next report. Those at `debug` don't count, since any report may cause more."""
        with self._lock:
            return any(level > logging.DEBUG for level, _ in self._waiting)

    def attach(self, report: NodeReport, settings: Settings) -> NodeReport:
        """Log what is new in the report, and return it with the next lines to send."""
        self._node = report.node
        if not self._is_configured:
            self._configure(settings)
        self._log_changes(report)
        with self._lock:
            if not self._sent:
                count = min(len(self._waiting), MAX_LINES_PER_REPORT)
                self._sent = tuple(self._waiting.popleft()[1] for _ in range(count))
                if self._dropped and not self._waiting:
                    self._sent, self._dropped = (*self._sent, log.dropped_line(self._dropped)), 0
        return replace(report, log=self._sent) if self._sent else report

    def answered(self, reply: Reply) -> None:
        """The hub has the last report's lines."""
        self._sent = ()
        if not self._is_answered:
            _log.info("the hub answers%s", "" if self._is_answered is None else " again")
        self._is_answered, self._problem = True, None
        if reply.hub is not None and reply.hub.run_folder not in (None, self._run_folder):
            self._run_folder = reply.hub.run_folder or ""
            _log.info("the hub is on node %s, and the run folder is %s", reply.hub.node, self._run_folder)
            with suppress(OSError):
                self._folder.write(RUN_FOLDER_FILE, self._run_folder.encode())

    def unanswered(self, problem: str) -> None:
        """The last report got no reply. Only an outage's first reason is logged above `debug`."""
        if self._is_answered:
            self._is_answered = False
            _log.warning("lost the hub: %s", problem)
        elif problem != self._problem:
            _log.log(logging.DEBUG if self._problem else logging.INFO, "waiting for the hub: %s", problem)
        self._problem = problem

    def _add(self, level: int, lines: list[str]) -> None:
        with self._lock:
            # A fatal error is always kept: the agent logs at most one.
            if len(self._waiting) < MAX_WAITING_LINES or level >= logging.CRITICAL:
                self._waiting.extend((level, line) for line in lines)
            else:
                self._dropped += len(lines)

    def _configure(self, settings: Settings) -> None:
        """Apply the level and the secrets, to the lines that are already waiting too."""
        self._is_configured = True
        log.hide(*settings.secrets())
        log.set_level(settings.log_level)
        with self._lock:
            kept = [(level, log.redact(line)) for level, line in self._waiting if _log.isEnabledFor(level)]
            self._waiting = deque(kept)
        _log.info("settings: %s", settings.describe())

    def _log_changes(self, report: NodeReport) -> None:
        before, self._ranks = self._ranks, {}
        changed: dict[str, list[RankReport]] = {}
        for rank in report.ranks:
            process = rank.pid, rank.started_ticks
            self._ranks[process] = state = rank.state, rank.alive
            if before.get(process) != state:
                appeared = "" if process in before else "appeared, "
                exited = "" if rank.alive else ", exited"
                changed.setdefault(f"{appeared}{rank.state.value}{exited}{_how(rank.ending)}", []).append(rank)
        for change, ranks in changed.items():
            pids = ", ".join(str(rank.pid) for rank in sorted(ranks, key=lambda rank: rank.rank))
            _log.info("%s (pid %s): %s", name_ranks(rank.rank for rank in ranks), pids, change)
        if (received := report.stop_signal) is not None:
            signalled_at = time.monotonic() - received.age_seconds
            if self._signalled_at is None or signalled_at - self._signalled_at > NEW_SIGNAL_SECONDS:
                self._signalled_at = signalled_at
                _log.info("received %s", signal_name(received.number))
        if report.ended and not self._has_ended:
            _log.info("the job has ended on this node%s", _how(report.launcher_ending))
        self._has_ended = report.ended

    def _save_unsent(self) -> None:
        """Write them to a file of this node's in the run folder. Failing that, leave them for the next agent."""
        with self._lock:
            lines = [*self._sent, *(line for _, line in self._waiting)]
        file = log.LogFile()
        file.add(lines)
        if lines and self._run_folder:
            name = re.sub(r"[^\w.-]", "_", self._node, flags=re.ASCII)
            file.open(Path(self._run_folder, f"agent-{name}.log"))
        if not file.flush(WRITE_SECONDS):
            with suppress(OSError):  # The node folder is gone if the job is over.
                self._folder.write(UNSENT_FILE, "\n".join(lines[-MAX_LINES_PER_REPORT:]).encode())


def _how(ending: Ending | None) -> str:
    """How a process ended, as " (status 1)", or "" if nothing is known."""
    if ending is None:
        return ""
    facts = [
        ending.failure and ending.failure.error,
        ending.status is not None and f"status {ending.status}",
        ending.signal and signal_name(ending.signal),
    ]
    known = ", ".join(fact for fact in facts if isinstance(fact, str))
    return known and f" ({known})"
