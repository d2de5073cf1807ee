"""Passes the script's own Prometheus metrics to the agent. It does nothing unless the script imports the library."""

import errno
import json
import os
import sys
import threading
from contextlib import suppress
from typing import Any

from rankwatch.probe.background.periodic import Periodic
from rankwatch.probe.context import HookContext
from rankwatch.probe.figures.registry import read_registry
from rankwatch.probe.guard import RAISED, Hook
from rankwatch.schema.figures import FigureArea, metrics_file
from rankwatch.schema.slot import FIGURES_AT

MIN_SECONDS = 1.0  # As often as the agent reports.
RANKS_PER_SECOND = 512  # A larger job's ranks send their metrics less often, so that the hub's work stays the same.
WAIT_SECONDS = 1.0  # How long an exit or a fork waits for the registry to be read. A script's own collector may block.


def install(context: HookContext, hook: Hook) -> None:
    metrics = _ScriptMetrics(context, hook)
    context.when_imported("prometheus_client", hook, metrics.see_library)
    context.on_join.append(hook.guarded(lambda _folder: metrics.start()))
    context.on_fork.append(metrics.reset)
    context.on_close.append(hook.guarded(lambda _failed: metrics.close()))


class _ScriptMetrics:
    def __init__(self, context: HookContext, hook: Hook) -> None:
        self._context, self._hook = context, hook
        self._library: Any = None
        self.reset()

    def reset(self) -> None:
        self._periodic: Periodic | None = None
        self._saved = b"[]"
        self._reading = threading.RLock()

    def see_library(self, library: Any) -> None:
        self._library = library
        resume = self._resume_after_fork  # In the child too: a launcher's child becomes a rank with no `reset`.
        os.register_at_fork(before=self._pause_for_fork, after_in_parent=resume, after_in_child=resume)
        # `start_http_server` calls this, even if the script imported it before `init()`.
        if hasattr(library.exposition, "make_server"):
            self._hook.bracket(library.exposition, "make_server", lambda args, _: args, self._explain_port_clash)
        self.start()

    def start(self) -> None:
        """Start reading, once the library is imported and the process is a rank."""
        if self._library is not None and self._context.folder is not None and self._periodic is None:
            seconds = max(MIN_SECONDS, self._context.info.world_size / RANKS_PER_SECOND)
            self._periodic = Periodic("metrics", self._hook.guarded(self._save), seconds)

    def close(self) -> None:
        if self._periodic is not None:
            self._periodic.run_now(WAIT_SECONDS)
            self._periodic.stop()

    def _save(self) -> None:
        context = self._context
        with self._reading:
            families = read_registry(self._library, context.say_once)
        content = json.dumps(families).encode()
        if content != self._saved and context.folder is not None:
            with suppress(OSError):  # The folder may be full for now.
                context.folder.write(metrics_file(os.getpid()), content)
                context.slot.live[FIGURES_AT + FigureArea.METRICS_VERSION] += 1
                self._saved = content

    def _pause_for_fork(self) -> None:
        """Reading takes each metric's lock. A loader's worker that inherited one held would block on it for ever."""
        self._reading.acquire(timeout=WAIT_SECONDS)

    def _resume_after_fork(self) -> None:
        with suppress(RuntimeError):  # The wait timed out, or `reset` has replaced the lock.
            self._reading.release()

    def _explain_port_clash(self, args: tuple[Any, ...], server: object) -> None:
        """The error is still raised, since the script may catch it and try the next port."""
        if server is RAISED and getattr(sys.exc_info()[1], "errno", None) == errno.EADDRINUSE and len(args) > 1:
            self._context.say_once(
                "port-clash",
                f"the script's start_http_server() can't have port {args[1]}, which only one rank of a node can. "
                "Remove that call: rankwatch serves every rank's metrics at its own /metrics, with the label rank.",
            )
