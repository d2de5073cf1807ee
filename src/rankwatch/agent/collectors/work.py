"""Tells a slow rank from a hung one, by signs of work in its threads, its children or a server that it waits for.

A rank's own CPU use is no sign of work, since one that is blocked on CUDA spins. CPU use counts only if py-spy is
missing or denied, because a late hang verdict costs less than a false one.
"""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from rankwatch.agent.collectors import stacks
from rankwatch.agent.collectors.blocking import Blocking, Call, ThreadUse, blocking_of, use_of
from rankwatch.agent.collectors.peers import PeerFinder, ProcessScan
from rankwatch.agent.collectors.processes import ProcessWatch
from rankwatch.agent.collectors.retries import is_in_short_loop, retry_of
from rankwatch.agent.collectors.sockets import open_files
from rankwatch.agent.collectors.stacks import Frames
from rankwatch.agent.collectors.traffic import io_calls, moved_bytes
from rankwatch.base.frames import Frame, TrainingLoop, users_frame
from rankwatch.schema.stack_request import Stack

MIN_BYTES_PER_SECOND = 100e3  # Heartbeats and logs are far below this, and any real transfer is far above.
MIN_BYTES_PER_CALL = 2048  # A retry loop can log fast, but only a line at a time. A transfer moves blocks.
MIN_STREAMED_BYTES_PER_SECOND = 100.0  # Of an answer that comes token by token. A keep-alive is far below this.
MIN_BUSY_SHARE = 0.3  # Of one core. An idle loader worker uses almost none, and a compiler uses all of it.
MIN_SERVER_SHARE = 0.1  # Lower, since a server may leave most of its work to a GPU. An idle one uses a few percent.
MIN_STACKS_SEEN = 3  # Distinct stacks that show progress. A polling loop often shows two, and seldom three.
RECENT_SECONDS = 1.5  # A server is judged on at least this much of the latest looks, so that its stopping shows soon.
MAX_WORKERS_READ = 4  # Running loader workers whose stacks are read in one look.
STACK_MOVES = "its stack is moving"
_SERVES = "/socketserver.py"


@dataclass(frozen=True, kw_only=True)
class Look:
    """One observation of a process, from py-spy and /proc. Counters are totals, so work shows between two looks."""

    at: float
    frames: Frames = ()  # Of the training thread.
    threads: tuple[Stack, ...] = ()
    blocking: Blocking = field(default_factory=lambda: Blocking(Call.UNKNOWN))
    use: ThreadUse = field(default_factory=ThreadUse)  # Of the training thread.
    # By thread id, the other threads that are in the user's code, each with its CPU time.
    helpers: Mapping[int, tuple[Stack, float]] = field(default_factory=dict)
    moved: Mapping[str, int] = field(default_factory=dict)
    io_calls: int = 0
    reading: str | None = None  # The key in `moved` of the one socket that the training thread is blocked on.
    child_cpu_seconds: float = 0.0
    own_cpu_seconds: float = 0.0
    worker_frames: tuple[Frames, ...] = ()  # Of running loader workers, if the rank waits for a batch.
    peer_cpu_seconds: Mapping[int, float] = field(default_factory=dict)  # By pid.


class Looker:
    """Makes each `Look` at one process. It keeps the last, to tell which sockets have been used since."""

    def __init__(self, processes: ProcessWatch, scan: ProcessScan) -> None:
        self._processes = processes
        self._peers = PeerFinder(processes.pid, scan)
        self._last: Look | None = None

    def look(self, threads: list[Stack], ranks: Collection[int], loop: TrainingLoop | None = None) -> Look:
        """Add what /proc shows to the stacks that were just read. `ranks` has the pids of the node's ranks."""
        pid, last = self._processes.pid, self._last
        own, workers = self._processes.latest
        stack = stacks.training_stack(threads, loop)
        frames, thread = stack.frames if stack else (), (stack.native_id if stack else None) or pid
        children = [child for child in self._processes.worker_pids() if child not in ranks]
        blocking, use, moved = blocking_of(pid, thread), use_of(pid, thread), moved_bytes([pid, *children])
        polls = blocking.call is Call.SLEEP and last is not None and use.wakeups != last.use.wakeups
        used = [key for key, count in moved.items() if last and count != last.moved.get(key, count)]
        sockets = [f"socket:[{key.split()[1]}]" for key in used if key.startswith("socket ")]
        peers = self._peers.find(blocking, ranks, polls=polls, used=sockets)
        reading = open_files(pid).get(blocking.descriptors[0], "") if len(blocking.descriptors) == 1 else ""
        self._last = Look(
            at=time.monotonic(),
            frames=frames,
            threads=tuple(threads),
            blocking=blocking,
            use=use,
            helpers={
                other.native_id: (other, use_of(pid, other.native_id).cpu_seconds)
                for other in threads
                if other is not stack and other.native_id and users_frame(other.frames)
            },
            moved=moved,
            io_calls=io_calls([pid, *children]),
            reading=f"socket {reading[8:-1]}" if reading.startswith("socket:") else None,
            child_cpu_seconds=workers.cpu_seconds if workers else 0.0,
            own_cpu_seconds=own.cpu_seconds if own else 0.0,
            worker_frames=_running_workers(children) if stacks.waits_for_loader(frames) else (),
            # The rank's own children are judged apart, and loader workers are among them.
            peer_cpu_seconds=_cpu_seconds(peers.difference(children) if stacks.waits_for_loader(frames) else peers),
        )
        return self._last


def sign_of_work(looks: Sequence[Look]) -> str | None:
    """A phrase that says how the process worked between the first look and the last, or None if it didn't."""
    first, last = looks[0], looks[-1]
    if (seconds := last.at - first.at) <= 0:
        return None
    busy = is_busy(looks)
    retries = retry_loop(looks) is not None
    if (rate := _moved(first, last, only_blocks=retries) / seconds) >= MIN_BYTES_PER_SECOND:
        return f"moving {rate / 1e6:.1f} MB/s"
    if (last.child_cpu_seconds - first.child_cpu_seconds) / seconds >= MIN_BUSY_SHARE and not _workers_retry(looks):
        return "a child process is busy"
    if count_stacks((look.frames for look in looks), busy=busy) >= MIN_STACKS_SEEN:
        return STACK_MOVES
    if sign := _sign_of_server(looks, retries=retries) or _sign_of_thread(looks):
        return sign
    unread = not any(look.frames for look in looks)
    if unread and (last.own_cpu_seconds - first.own_cpu_seconds) / seconds >= MIN_BUSY_SHARE:
        return "it is busy, and its stack can't be read"
    return None


def is_busy(looks: Sequence[Look]) -> bool:
    """Whether the training thread has been using a CPU."""
    first, last = looks[0], looks[-1]
    return last.use.cpu_seconds - first.use.cpu_seconds >= MIN_BUSY_SHARE * (last.at - first.at) > 0


def retry_loop(looks: Sequence[Look]) -> Frame | None:
    """The loop that the training thread is going round, if it is in one that retries or polls in most looks."""
    busy = is_busy(looks)
    loops = [loop for look in looks if (loop := _idle_loop(look.frames, busy=busy))]
    return max(loops, key=loops.count) if 2 * len(loops) > len(looks) else None


def count_stacks(samples: Iterable[Frames], *, busy: bool) -> int:
    """How many places a thread was seen in. A retry loop is one place, and so is a function that calls itself again."""
    return len({_idle_loop(frames, busy=busy) or frozenset(frames) for frames in samples if frames})


def _idle_loop(frames: Frames, *, busy: bool) -> Frame | None:
    retry = retry_of(frames)
    return retry.loop if retry and not (retry.may_be_work and busy) else None


def _moved(first: Look, last: Look, *, only_blocks: bool) -> int:
    moved = {source: max(count - first.moved.get(source, 0), 0) for source, count in last.moved.items()}
    by_calls = sum(count for source, count in moved.items() if source.startswith("process "))
    is_chatter = only_blocks and by_calls < MIN_BYTES_PER_CALL * (last.io_calls - first.io_calls)
    return sum(moved.values()) - (by_calls if is_chatter else 0)


def _workers_retry(looks: Sequence[Look]) -> bool:
    samples = [frames for look in looks for frames in look.worker_frames]
    return bool(samples) and all(_idle_loop(frames, busy=True) for frames in samples)


def _sign_of_server(looks: Sequence[Look], *, retries: bool) -> str | None:
    last = looks[-1]
    first = next((look for look in reversed(looks) if last.at - look.at >= RECENT_SECONDS), looks[0])
    seconds, before = last.at - first.at, first.peer_cpu_seconds
    used = {pid: total - before.get(pid, total) for pid, total in last.peer_cpu_seconds.items()}
    least = MIN_BUSY_SHARE if retries else MIN_SERVER_SHARE  # Refusing a loop's attempts takes some CPU too.
    if used and max(used.values()) / seconds >= least:
        return f"it waits for process {max(used, key=used.__getitem__)}, which is busy"
    if last.reading is not None and last.reading == first.reading and not retries:
        streamed = last.moved.get(last.reading, 0) - first.moved.get(last.reading, 0)
        if streamed / seconds >= MIN_STREAMED_BYTES_PER_SECOND:
            return "an answer is streaming in"
    return None


def _sign_of_thread(looks: Sequence[Look]) -> str | None:
    """A phrase for a busy thread that makes progress while the training thread waits on a future, a queue or an event.

    While the training thread reads a socket, a thread counts if it is serving a request.
    """
    last = looks[-1]
    awaits_thread = bool(last.frames) and last.frames[0].file.endswith("/threading.py")
    for thread, (stack, cpu_seconds) in last.helpers.items():
        if not (awaits_thread or (last.reading and any(each.file.endswith(_SERVES) for each in stack.frames))):
            continue
        seen = [look for look in looks if thread in look.helpers]
        busy = cpu_seconds - seen[0].helpers[thread][1] >= MIN_BUSY_SHARE * (last.at - seen[0].at)
        if busy and _makes_progress([look.helpers[thread][0].frames for look in seen]):
            return f"its thread {stack.thread or thread} is busy"
    return None


def _makes_progress(samples: Sequence[Frames]) -> bool:
    """Whether a busy thread's stack moves, or is in a loop that can end and is too short for it to be seen moving."""
    if count_stacks(samples, busy=True) >= MIN_STACKS_SEEN:
        return True
    return len(samples) > 1 and all(own and is_in_short_loop(own[0]) and not retry_of(own) for own in samples)


def _running_workers(pids: list[int]) -> tuple[Frames, ...]:
    running = [pid for pid in pids if blocking_of(pid, pid).call is Call.RUNNING]
    if len(running) > MAX_WORKERS_READ:  # Those that would go unread may be the ones that work.
        return ((),)
    return tuple(stacks.in_worker(stacks.main_frames(stacks.dump(pid))) for pid in running)


def _cpu_seconds(pids: Iterable[int]) -> dict[int, float]:
    """Each process's CPU time, with that of the children that it has reaped."""
    found = {}
    for pid in pids:
        with suppress(psutil.Error):
            found[pid] = sum(psutil.Process(pid).cpu_times()[:4])
    return found
