"""Runs each of the hub's requests once, on a thread of its own, and keeps the answer until the hub has it."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from msgspec import structs

from rankwatch.agent.console import Console
from rankwatch.agent.ranks.rank_view import RankView
from rankwatch.agent.requests.handler import Handler, RequestContext
from rankwatch.base.guard import Guard
from rankwatch.base.node_folder import NodeFolder
from rankwatch.base.plugins import modules_with
from rankwatch.schema.requests import MAX_CONSOLE_LINES, AnyAnswer, AnyRequest, Done, Failed

DONE_FILE = "done-requests"  # In the node's folder, so that a restarted agent repeats no request.
# How many ids that file keeps. No more answers than this can be unconfirmed at once.
REMEMBERED = 2 * MAX_CONSOLE_LINES

_log = logging.getLogger(__name__)


@dataclass
class _Task:
    context: RequestContext
    thread: threading.Thread | None = None
    answer: AnyAnswer | None = None


class Dispatcher:
    def __init__(
        self,
        folder: NodeFolder,
        console: Console,
        on_answer: Callable[[], object],
        handlers: Iterable[Handler[Any]] | None = None,
    ) -> None:
        """`on_answer` is called from a handler's thread when it has ended."""
        if handlers is None:
            handlers = [module.HANDLER for module in modules_with("HANDLER", "rankwatch.agent.requests")]
        self._folder, self._console, self._on_answer = folder, console, on_answer
        self._handlers = {
            each.request: (each, Guard(f"the agent's handler of {each.request.__name__} requests", console.say))
            for each in handlers
        }
        self._tasks: dict[str, _Task] = {}  # By id, for as long as the hub repeats the request.
        self._last_threads: dict[type, threading.Thread] = {}
        self._lock = threading.Lock()
        self._done = (folder.read(DONE_FILE) or b"").decode().split()
        self.has_news = False  # Whether an answer has come since `answers` was called.

    def serve(self, requests: Sequence[AnyRequest], ranks: Sequence[RankView]) -> None:
        """Start the requests of a reply that are new, and cancel those that are no longer in it."""
        for request_id in self._tasks.keys() - {request.id for request in requests}:
            self._tasks.pop(request_id).context.cancelled.set()
        for request in requests:
            if request.id not in self._tasks and type(request) in self._handlers:
                _log.debug("the hub asks for %s %s", type(request).__name__, request.id)
                task = _Task(RequestContext(self._folder, self._console, ranks, threading.Event()))
                arguments = request, task, self._last_threads.get(type(request))
                task.thread = threading.Thread(target=self._run, args=arguments, daemon=True)
                try:
                    task.thread.start()
                except RuntimeError:  # The node is at its limit of threads. The next reply repeats the rest, in order.
                    return
                self._tasks[request.id], self._last_threads[type(request)] = task, task.thread

    def answers(self) -> tuple[AnyAnswer, ...]:
        self.has_news = False
        return tuple(task.answer for task in self._tasks.values() if task.answer is not None)

    def wait(self, timeout_seconds: float) -> None:
        """Wait until every handler has ended."""
        self._join(self._tasks.values(), timeout_seconds)

    def close(self, timeout_seconds: float) -> None:
        """Cancel every request, and give the handlers time to end their child processes."""
        tasks = list(self._tasks.values())
        self.serve((), ())
        self._join(tasks, timeout_seconds)

    def _join(self, tasks: Iterable[_Task], timeout_seconds: float) -> None:
        deadline = time.monotonic() + timeout_seconds
        for task in tasks:
            if task.thread is not None:
                task.thread.join(max(deadline - time.monotonic(), 0))

    def _run(self, request: AnyRequest, task: _Task, before: threading.Thread | None) -> None:
        handler, guard = self._handlers[type(request)]
        if handler.in_order and before is not None:
            before.join()
        if task.context.cancelled.is_set():
            return
        if request.id in self._done:
            answer: AnyAnswer = Done()
        elif isinstance(answer := guard.run(handler.handle, request, task.context) or Failed(), Done):
            self._remember(request.id)
        task.answer, self.has_news = structs.replace(answer, id=request.id), True
        self._on_answer()

    def _remember(self, request_id: str) -> None:
        with self._lock, suppress(OSError):
            self._done = [*self._done, request_id][-REMEMBERED:]
            self._folder.write(DONE_FILE, " ".join(self._done).encode())
