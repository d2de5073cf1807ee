"""Takes all ranks through the check's stages together, through torchrun's store and with no leader.

Each rank posts its result. The one that posts last plans the next stage. If some never post, any rank may plan it once
the time is up, and the first plan in the store counts. So the check goes on whichever rank hangs, rank 0 too.
"""

import socket
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from rankwatch.check.launch import Launch
from rankwatch.check.records import Evidence, Plan, Result

T = TypeVar("T")
GRACE_SECONDS = 2.0  # After a test's timeout, how long its rank has to report that.
PLANNING_SECONDS = 5.0  # If the rank that is planning takes longer, another takes over.
LEAVE_SECONDS = 3.0  # The longest that a rank waits for the others to print and save the verdict.
MIN_POLL_SECONDS = 0.05
POLLS_PER_SECOND = 10_000  # By all ranks together. The store serves that easily.

_decode_results = msgspec.json.Decoder(Result).decode_lines


class StoreLost(Exception):
    """The store has stopped answering, or is gone."""


class Board:
    """One rank's connection to the store. Any method raises `StoreLost` if the store fails or stops answering."""

    def __init__(self, launch: Launch, timeout_seconds: float) -> None:
        self._launch, self._timeout_seconds = launch, timeout_seconds
        self._poll_seconds = max(MIN_POLL_SECONDS, launch.world_size / POLLS_PER_SECOND)
        # The stubs of torch lack `Store.append`.
        self._store: Any = self._call(lambda: launch.connect(timeout_seconds, may_host=True))
        self.stage = 0
        self._began_at = time.monotonic()

    def exchange(
        self, result: Result | None, before: Plan | None, plan: Callable[[Evidence, list[Result]], Plan]
    ) -> Plan:
        """Post the rank's result of the stage that `before` began, and wait for the next stage's plan.

        `result` is None for a rank that has been given up, and only follows the others to hear the verdict.
        """
        store, key = self._store, f"{self.stage}/"
        expected = self._launch.world_size - (len(before.silent) if before else 0)
        is_last = False
        if result is not None:
            self._call(store.append, key + "results", msgspec.json.encode(result) + b"\n")
            is_last = self._call(store.add, key + "count", 1) == expected
        tried_turn = -1
        while not self._call(store.check, [key + "plan"]):
            overdue = time.monotonic() - self._began_at - self._timeout_seconds - GRACE_SECONDS - self._poll_seconds
            if not is_last and (turn := int(overdue // PLANNING_SECONDS)) > tried_turn:
                tried_turn, is_last = turn, self._call(store.add, f"{key}turn/{turn}", 1) == 1
            if is_last:
                self._publish(key, before, plan)
            else:
                time.sleep(self._poll_seconds)
        decided = msgspec.json.decode(self._call(store.get, key + "plan"), type=Plan)
        self.stage, self._began_at = self.stage + 1, time.monotonic()
        return decided

    def leave(self, ranks: int) -> None:
        """Wait a moment for this many ranks to be done with the verdict. When one exits, torchrun may end them all."""
        ends_at, added = time.monotonic() + LEAVE_SECONDS + self._poll_seconds, 1
        while self._call(self._store.add, "done", added) < ranks and time.monotonic() < ends_at:
            added = 0  # The rank is counted once. After that it only reads the count.
            time.sleep(self._poll_seconds)

    def _publish(self, key: str, before: Plan | None, plan: Callable[[Evidence, list[Result]], Plan]) -> None:
        store = self._store
        self._call(store.append, key + "results", b"\n")  # So that the key exists.
        results = _decode_results(self._call(store.get, key + "results"))
        evidence = Evidence()
        if before is not None:
            evidence = msgspec.json.decode(self._call(store.get, before.evidence_key), type=Evidence)
        made = plan(evidence, results)
        evidence_key = f"{key}evidence/{self._launch.rank}"
        made = msgspec.structs.replace(made, evidence_key=evidence_key, first_name=evidence.nodes[0].name)
        self._call(store.set, evidence_key, msgspec.json.encode(evidence))
        self._call(store.compare_set, key + "plan", "", msgspec.json.encode(made))

    def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Call the store from a thread, since a call ignores its timeout while the store's process is stopped."""
        outcome: list[Any] = []

        def call() -> None:
            try:
                outcome.append(function(*arguments))
            except RuntimeError as error:  # Torch's errors for the store and the network are of this class.
                outcome.append(StoreLost(str(error).partition("\n")[0]))

        thread = threading.Thread(target=call, daemon=True)
        thread.start()
        thread.join(self._timeout_seconds)
        if not outcome:
            raise StoreLost("it has stopped answering")
        if isinstance(outcome[0], StoreLost):
            raise outcome[0]
        result: T = outcome[0]
        return result


def accepts_connections(launch: Launch) -> bool:
    """Whether the store's port can be reached. If so and the store is silent, its node hangs, and not the network."""
    try:
        socket.create_connection((launch.store_host, launch.store_port), timeout=GRACE_SECONDS).close()
    except OSError:
        return False
    return True
