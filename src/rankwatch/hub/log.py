"""The hub's two files in the run folder: its own log, and the lines that all agents send with their reports."""

import logging
import os
import platform
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rankwatch.base import log
from rankwatch.schema.hub_files import HubPlan
from rankwatch.schema.report import NodeReport
from rankwatch.schema.version import __version__

HUB_LOG, AGENTS_LOG = "hub.log", "agents.log"
FLUSH_SECONDS = 1.0  # A healthy disk needs far less, and a stuck one must not keep the hub from exiting.

_log = logging.getLogger(__name__)


class HubLog:
    def __init__(self) -> None:
        self._own, self._agents = log.LogFile(), log.LogFile()
        self._last_batch: dict[str, int] = {}  # By agent, a hash of the last lines that it sent.

    @contextmanager
    def capturing(self, plan: HubPlan) -> Iterator[None]:
        """Log while the block runs, and write out what is left when it ends or raises."""
        settings = plan.settings
        log.hide(plan.token, *settings.secrets())
        try:
            with log.capturing(lambda _level, lines: self._own.add(lines)):
                log.set_level(settings.log_level)
                where = os.getpid(), socket.gethostname(), platform.python_version()
                _log.info("hub of rankwatch %s started as pid %d on %s, with Python %s", __version__, *where)
                _log.info("run %s, with settings: %s", plan.run, settings.describe())
                yield
                _log.info("the hub exits")
        finally:
            self.flush()

    def open(self, run_folder: Path) -> None:
        """Start writing, beginning with whatever has been logged so far."""
        self._own.open(run_folder / HUB_LOG)
        self._agents.open(run_folder / AGENTS_LOG)

    def take(self, report: NodeReport) -> None:
        """Write the report's log lines, each after its node's name. An agent that got no reply sends them again."""
        if report.agent not in self._last_batch:
            self._last_batch[report.agent] = 0
            _log.info("first report from node %s, agent %s", report.node, report.agent)
        if report.log and self._last_batch[report.agent] != (batch := hash(report.log)):
            self._last_batch[report.agent] = batch
            self._agents.add([log.clean(f"{report.node} {line}") for line in report.log])

    def flush(self) -> None:
        deadline = time.monotonic() + FLUSH_SECONDS
        for file in (self._own, self._agents):
            file.flush(deadline - time.monotonic())
