"""Inspects a rank whose hooks have stopped firing, to learn which line it is on and whether it is still working."""

import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass

from rankwatch.agent.collectors import stacks
from rankwatch.agent.collectors.peers import ProcessScan
from rankwatch.agent.collectors.processes import READ_EVERY_SECONDS, ProcessWatch
from rankwatch.agent.collectors.work import MIN_STACKS_SEEN, Look, Looker, retry_loop, sign_of_work
from rankwatch.base.frames import Frame, TrainingLoop, where_of

QUIET_AFTER_SECONDS = 2.0  # Most steps fire a hook sooner, so a healthy rank is seldom inspected.
LOOK_EVERY_SECONDS = 2.0  # Each look runs py-spy. This still gives several looks before a hang times out.
SIGN_LASTS_SECONDS = 12.0  # How long a look counts. Work comes in bursts, as when a large write is flushed.

_one_at_a_time = threading.Lock()  # Limits py-spy to one run, since a node's ranks all go quiet together.
_scan = ProcessScan()


@dataclass(frozen=True)
class Signs:
    """The line that a quiet rank is on, and a phrase that says how it is working, if it is."""

    where: Frame | None = None
    working: str | None = None
    retry_loop: Frame | None = None  # The loop that it goes round without getting anywhere.


class QuietWatch:
    def __init__(self, processes: ProcessWatch, rank_pids: Callable[[], Collection[int]] = tuple) -> None:
        """`rank_pids` gives the pids of the node's ranks, whose work is their own and not this rank's."""
        self._pid, self._rank_pids = processes.pid, rank_pids
        self._looker = Looker(processes, _scan)
        self._looks: list[Look] = []
        self._signs = Signs()
        self._thread: threading.Thread | None = None
        self._look_at = 0.0

    def observe(self, quiet_seconds: float, loop: TrainingLoop) -> Signs:
        """What has been seen since the rank went quiet. Starts another look in the background when one is due."""
        now = time.monotonic()
        if quiet_seconds < QUIET_AFTER_SECONDS:
            return Signs()
        if now >= self._look_at and not (self._thread and self._thread.is_alive()):
            self._look_at = now + LOOK_EVERY_SECONDS
            arguments = loop, now - quiet_seconds, self._rank_pids()
            self._thread = threading.Thread(target=self._look, args=arguments, daemon=True)
            with suppress(RuntimeError):  # The node is at its limit of threads. The next look tries again.
                self._thread.start()
        return self._signs if self._looks and now - self._looks[-1].at <= quiet_seconds else Signs()

    def _look(self, loop: TrainingLoop, quiet_since: float, ranks: Collection[int]) -> None:
        with _one_at_a_time:
            look = self._looker.look(stacks.dump(self._pid), ranks, loop)
        looks = [earlier for earlier in self._looks if earlier.at >= max(quiet_since, look.at - SIGN_LASTS_SECONDS)]
        looks.append(look)
        self._signs, self._looks = Signs(where_of(look.frames, loop), sign_of_work(looks), retry_loop(looks)), looks


def at_work(pids: list[int]) -> set[int]:
    """The processes among `pids` that are working, for ranks that have no slot. Blocks for about two seconds."""
    looks: dict[int, list[Look]] = {pid: [] for pid in pids}
    watches = [ProcessWatch(pid) for pid in pids]
    lookers = [Looker(watch, _scan) for watch in watches]
    for number in range(MIN_STACKS_SEEN if pids else 0):
        time.sleep(READ_EVERY_SECONDS if number else 0)
        for watch, looker in zip(watches, lookers, strict=True):
            watch.usage()
            with _one_at_a_time:
                looks[watch.pid].append(looker.look(stacks.dump(watch.pid), pids))
    return {pid for pid, own in looks.items() if sign_of_work(own)}
