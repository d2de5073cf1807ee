"""Feeds one tracker from a thread of its own, with the updates that the agent leaves in the node's folder."""

import json
import threading
from dataclasses import field
from time import monotonic
from typing import Any, Protocol

from rankwatch.base.records import Record
from rankwatch.probe.background.periodic import Periodic
from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook
from rankwatch.schema.figures import BUILT_IN, TRACKER_FILE, FigureArea
from rankwatch.schema.slot import FIGURES_AT

PREFIX = "rankwatch/"  # Before every name, so that none is one of the script's.
LOOK_SECONDS = 0.5  # How often the thread looks for a run, and for an update.
LAST_SECONDS = 1.0  # As a run or the process ends, how long the last update is waited for.
RETRY_SECONDS = 15.0  # After a failed write. The library may log a warning at each try.
MAX_ERROR_LENGTH = 200


class Update(Record):
    step: int = 0
    numbers: dict[str, float] = field(default_factory=dict)
    findings: dict[str, str] = field(default_factory=dict)  # Each one's text, by id.


class Tracker(Protocol):
    def find_run(self) -> Any:
        """The run that the script has open, or None. It must be quick, and must never create one."""

    def send(self, run: Any, update: Update) -> None:
        """Add the numbers and the findings to the run. It may block or raise."""


class Feed:
    def __init__(self, name: str, tracker: Tracker, context: HookContext, hook: Hook) -> None:
        self._name, self._tracker, self._context = name, tracker, context
        self._run: Any = None
        self._sent = Update()  # What that run has.
        self._is_last = self._has_failed = False
        self._retry_at = 0.0
        self._periodic = Periodic(name, hook.guarded(self._send_news), LOOK_SECONDS)

    @property
    def is_own_thread(self) -> bool:
        return threading.current_thread() is self._periodic.thread

    def flush(self) -> None:
        """Send what is left, as the run is about to end. A tracker whose last call failed is not waited for."""
        self._is_last = True
        self._periodic.run_now(0.0 if self._has_failed else LAST_SECONDS)
        self._is_last = False

    def close(self) -> None:
        self.flush()
        self._periodic.stop()

    def _send_news(self) -> None:
        run = None
        try:
            if monotonic() < self._retry_at or (run := self._tracker.find_run()) is None:
                return
            if run != self._run:
                self._run, self._sent = run, Update()
            self._context.slot.live[FIGURES_AT + FigureArea.TRACKED] = 1  # The agent then asks the hub for updates.
            update, sent = self._latest(), self._sent
            findings = {key: text for key, text in update.findings.items() if sent.findings.get(key) != text}
            if findings or update.step not in (0, sent.step):  # The step falls when torchrun restarts the ranks.
                self._tracker.send(run, Update(update.step, update.numbers, findings))
                self._sent, self._has_failed = update, False
        except Exception as error:
            has_ended = run is not None and (self._tracker.find_run() != run or not threading.main_thread().is_alive())
            if not has_ended:
                self._has_failed, self._retry_at = True, monotonic() + RETRY_SECONDS
                problem = f"can't write to {self._name} ({type(error).__name__}: {str(error)[:MAX_ERROR_LENGTH]})"
                self._context.say_once(f"tracker-{self._name}", f"{problem}. Training goes on, and it is tried again.")

    def _latest(self) -> Update:
        """The hub's latest update. A run that ends before the first one gets this rank's own figures."""
        context = self._context
        if context.folder is not None and (content := context.folder.read(TRACKER_FILE)):
            update = Update(**json.loads(content))
            if update.step or not self._is_last:
                return update
        steps, area = context.timeline.steps, context.slot.live[FIGURES_AT:]
        if not (self._is_last and steps):
            return Update()
        known = [(name, index) for index, name in enumerate(BUILT_IN) if area[FigureArea.KNOWN + index]]
        return Update(steps, {name: area[FigureArea.LATEST + index] for name, index in known})
