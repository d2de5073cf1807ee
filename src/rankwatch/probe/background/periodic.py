"""A thread that runs another library's code now and then, so that the training thread never waits for it."""

import threading
from collections.abc import Callable
from time import monotonic, thread_time

CPU_SHARE = 0.005  # The work holds the GIL, so costly rounds are followed by longer pauses.


class Periodic:
    def __init__(self, name: str, work: Callable[[], object], least_seconds: float) -> None:
        self._work, self._least_seconds = work, least_seconds
        self._changed = threading.Condition()
        self._begun = self._ended = self._wanted = 0  # Counts of rounds.
        self._begun_at = 0.0
        self._is_stopped = False
        self.thread = threading.Thread(target=self._run, name=f"rankwatch-{name}", daemon=True)
        self.thread.start()

    def run_now(self, timeout_seconds: float) -> None:
        """Begin a round, and wait for its end. Time that a slow round has taken already counts towards the timeout."""
        if not self.thread.is_alive():  # A forked child has no such thread, and may have inherited its lock held.
            return
        with self._changed:
            self._wanted = wanted = self._begun + 1
            self._changed.notify_all()
            since = self._begun_at if self._begun > self._ended else monotonic()
            self._changed.wait_for(lambda: self._ended >= wanted, since + timeout_seconds - monotonic())

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()

    def _run(self) -> None:
        pause_seconds, costs = self._least_seconds, (0.0, 0.0)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_stopped or self._wanted > self._begun, pause_seconds)
                if self._is_stopped:
                    return
                self._begun, self._begun_at = self._begun + 1, monotonic()
            before = thread_time()
            self._work()
            costs = costs[-1], thread_time() - before  # The lesser counts: one may include an import.
            pause_seconds = max(self._least_seconds, min(costs) / CPU_SHARE)
            with self._changed:
                self._ended = self._begun
                self._changed.notify_all()
