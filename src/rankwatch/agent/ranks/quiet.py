"""Inspects a rank whose hooks have stopped firing, to learn which line it is on and whether it is still working.

A rank's own CPU use is no sign of work, since one that is blocked on CUDA spins. CPU use counts only if py-spy is
missing or denied, because a late hang verdict costs less than a false one.
"""

import threading
import time
from dataclasses import dataclass

from rankwatch.agent.collectors import stacks
from rankwatch.agent.collectors.processes import READ_EVERY_SECONDS, ProcessWatch
from rankwatch.agent.collectors.traffic import moved_bytes
from rankwatch.base.frames import Frame, TrainingLoop, where_of

QUIET_AFTER_SECONDS = 2.0  # Most steps fire a hook sooner, so a healthy rank is seldom inspected.
LOOK_EVERY_SECONDS = 2.0  # Each look runs py-spy. This still gives several looks before a hang times out.
SIGN_LASTS_SECONDS = 12.0  # How long a look counts. Work comes in bursts, as when a large write is flushed.
MIN_BYTES_PER_SECOND = 100e3  # Heartbeats and logs are far below this, and any real transfer is far above.
MIN_CHILD_CPU_SHARE = 0.3  # Of one core. An idle loader worker uses almost none, and a compiler uses all of it.
MIN_STACKS_SEEN = 3  # Distinct stacks that show progress. A polling loop often shows two, and seldom three.

_one_at_a_time = threading.Lock()  # Limits py-spy to one run, since a node's ranks all go quiet together.


@dataclass(frozen=True)
class Signs:
    """The line that a quiet rank is on, and a phrase that says how it is working, if it is."""

    where: Frame | None = None
    working: str | None = None


@dataclass(frozen=True)
class _Look:
    at: float
    frames: tuple[Frame, ...]
    moved: dict[str, int]
    child_cpu_seconds: float
    own_cpu_seconds: float


class QuietWatch:
    def __init__(self, processes: ProcessWatch) -> None:
        self._processes = processes
        self._looks: list[_Look] = []
        self._thread: threading.Thread | None = None
        self._look_at = 0.0

    def observe(self, quiet_seconds: float, loop: TrainingLoop) -> Signs:
        """What has been seen since the rank went quiet. Starts another look in the background when one is due."""
        now = time.monotonic()
        if quiet_seconds < QUIET_AFTER_SECONDS:
            return Signs()
        if now >= self._look_at and not (self._thread and self._thread.is_alive()):
            self._look_at = now + LOOK_EVERY_SECONDS
            self._thread = threading.Thread(target=self._look, args=(loop,), daemon=True)
            self._thread.start()
        looks = [look for look in self._looks if now - look.at <= quiet_seconds]
        return Signs(where_of(looks[-1].frames, loop), _sign_of_work(looks)) if looks else Signs()

    def _look(self, loop: TrainingLoop) -> None:
        look = _look_at(self._processes, loop)
        self._looks = [earlier for earlier in self._looks if look.at - earlier.at <= SIGN_LASTS_SECONDS] + [look]


def at_work(pids: list[int]) -> set[int]:
    """The processes among `pids` that are working, for ranks that have no slot. Blocks for about two seconds."""
    looks: dict[int, list[_Look]] = {pid: [] for pid in pids}
    watches = [ProcessWatch(pid) for pid in pids]
    for number in range(MIN_STACKS_SEEN if pids else 0):
        time.sleep(READ_EVERY_SECONDS if number else 0)
        for watch in watches:
            watch.usage()
            looks[watch.pid].append(_look_at(watch))
    return {pid for pid, own in looks.items() if _sign_of_work(own)}


def _look_at(processes: ProcessWatch, loop: TrainingLoop | None = None) -> _Look:
    own, workers = processes.latest
    with _one_at_a_time:
        stack = stacks.training_stack(stacks.dump(processes.pid), loop)
        return _Look(
            time.monotonic(),
            stack.frames if stack else (),
            moved_bytes([processes.pid, *processes.worker_pids()]),
            workers.cpu_seconds if workers else 0.0,
            own.cpu_seconds if own else 0.0,
        )


def _sign_of_work(looks: list[_Look]) -> str | None:
    """A phrase that says how the process worked between the first look and the last, or None if it didn't."""
    first, last = looks[0], looks[-1]
    if (seconds := last.at - first.at) <= 0:
        return None
    moved = sum(max(count - first.moved.get(source, 0), 0) for source, count in last.moved.items())
    if moved / seconds >= MIN_BYTES_PER_SECOND:
        return f"moving {moved / seconds / 1e6:.1f} MB/s"
    if (last.child_cpu_seconds - first.child_cpu_seconds) / seconds >= MIN_CHILD_CPU_SHARE:
        return "a child process is busy"
    if len({look.frames for look in looks if look.frames}) >= MIN_STACKS_SEEN:
        return "its stack is moving"
    unread = not any(look.frames for look in looks)
    if unread and (last.own_cpu_seconds - first.own_cpu_seconds) / seconds >= MIN_CHILD_CPU_SHARE:
        return "it is busy, and its stack can't be read"
    return None
