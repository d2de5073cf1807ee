"""Samples the stacks of a rank and of one of its loader workers with py-spy, without pausing them."""

import re
import subprocess
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from rankwatch.agent.collectors import stacks
from rankwatch.agent.collectors.source import source_line
from rankwatch.agent.collectors.stacks import Frames
from rankwatch.agent.collectors.threads import Threads, gil_holders, producer_busy_ratio, worker_busy_ratio
from rankwatch.agent.ranks.rank_view import RankView
from rankwatch.agent.requests.handler import Handler, RequestContext
from rankwatch.base.frames import Frame, TrainingLoop, is_users, users_frame, where_of
from rankwatch.schema.phases import Phase
from rankwatch.schema.requests import Line, SampleStacks, StackSamples

POLL_SECONDS = 0.1
MAX_HERTZ, MAX_SAMPLES = 100, 1000
MAX_LINES, MAX_SOURCE_CHARACTERS = 200, 160
PUT_WITHIN_LINES = 4  # A producer hands a batch over about this close to where it makes it.
_FRAME = re.compile(r"(.*?) \((.*):(\d+)\)")


class _Recording:
    def __init__(self, program: str, pid: int, seconds: int, hertz: int, only_gil: bool) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as the child.
        rate = max(min(hertz, MAX_SAMPLES // seconds), 1)
        options = ["--nonblocking", "--idle", "--threads", "--full-filenames", "--format", "raw", "--rate", str(rate)]
        target = ["--pid", str(pid), "--duration", str(seconds), "--output", f"/proc/self/fd/{self._output.fileno()}"]
        self.child = subprocess.Popen(
            [program, "record", *options, *["--gil"] * only_gil, *target],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[self._output.fileno()],
        )

    def finish(self) -> str:
        self.child.kill()
        self.child.wait()
        with self._output as output:
            return output.read().decode(errors="replace")


def handle(request: SampleStacks, context: RequestContext) -> StackSamples:
    view = next((view for view in context.ranks if view.info.rank.rank == request.rank), None)
    if view is None:
        return StackSamples()
    pid = view.processes.pid
    targets = [(pid, False), (pid, True), *((worker, False) for worker in view.processes.worker_pids()[:1])]
    rank, held, worker, *_ = *_record(targets, request.seconds, context.cancelled, MAX_HERTZ), "", "", ""
    return summarise(rank, worker, held, loop=view.info.rank.loop)


def record(
    view: RankView, seconds: int, cancelled: threading.Event, hertz: int = MAX_HERTZ, *, with_worker: bool = True
) -> list[str]:
    """Return py-spy's collapsed stacks of a rank, and then of one of its workers. Any that can't start is missing."""
    pids = view.processes.pid, *view.processes.worker_pids()[: int(with_worker)]
    return _record([(pid, False) for pid in pids], seconds, cancelled, hertz)


def _record(targets: list[tuple[int, bool]], seconds: int, cancelled: threading.Event, hertz: int) -> list[str]:
    """Each target is a pid, and whether to sample only the thread that holds the GIL."""
    if (program := stacks.py_spy()) is None:
        return []
    recordings = []
    try:
        with suppress(OSError):  # The node may have no room for one more process or file.
            for pid, only_gil in targets:
                recordings.append(_Recording(program, pid, seconds, hertz, only_gil))
        while any(each.child.poll() is None for each in recordings) and not cancelled.wait(POLL_SECONDS):
            pass
    finally:
        outputs = [recording.finish() for recording in recordings]
    return outputs


def training_thread(threads: Threads, loop: TrainingLoop) -> Counter[Frames]:
    return next((own for name, own in threads.items() if name.endswith(f": {loop.thread}")), Counter())


def summarise(rank: str = "", worker: str = "", held: str = "", *, loop: TrainingLoop | None = None) -> StackSamples:
    """Turn py-spy's collapsed stacks of a rank and one of its workers into each source line's share of the time.

    `held` has those samples of the rank in which a thread held the GIL.
    """
    loop, threads, workers = loop or TrainingLoop(), parse(rank), parse(worker)
    main = training_thread(threads, loop)
    threads = {name: own for name, own in threads.items() if own is main or not name.endswith(": MainThread")}
    if not (samples := main.total()):
        return StackSamples()
    shares: dict[Line, float] = {}
    for line, share in (
        *_rank_lines(threads, main, loop),
        *producer_lines(threads, main, loop),
        *_worker_lines(workers),
        *(
            (replace(_line(frame, Phase.OTHER, inner=False), thread=name), count / samples)
            for name, frame, count in gil_holders(parse(held), loop)
        ),
    ):
        shares[line] = shares.get(line, 0.0) + share
    if (busy := worker_busy_ratio(workers)) is None:
        busy = producer_busy_ratio(own for own in threads.values() if own is not main and any(map(_is_producing, own)))
    busiest = sorted(shares.items(), key=lambda pair: -pair[1])[:MAX_LINES]
    return StackSamples(samples=samples, shares=tuple(busiest), loader_busy_ratio=busy)


def _rank_lines(threads: Threads, main: Counter[Frames], loop: TrainingLoop) -> Iterator[tuple[Line, float]]:
    for own in threads.values():
        for frames, count in own.items():
            # A thread that Python didn't start is autograd's.
            is_autograd = own is not main and not frames[-1].file.endswith("/threading.py")
            is_work = (own is main or is_autograd) and not stacks.waits_for_ranks(frames)
            if is_work and (frame := where_of(frames, loop)):
                yield (
                    _line(frame, Phase.BACKWARD if is_autograd else _phase(frames, loop), is_autograd),
                    count / main.total(),
                )


def producer_lines(threads: Threads, main: Counter[Frames], loop: TrainingLoop) -> Iterator[tuple[Line, float]]:
    """The lines of threads that make batches, if the training thread was seen to wait for a thread in `data`."""
    if not any(frames[0].file.endswith("/threading.py") and _phase(frames, loop) is Phase.DATA for frames in main):
        return
    for own in threads.values():
        if own is not main and any(map(_is_producing, own)):
            for frames, count in own.items():
                if not frames[0].file.endswith("/threading.py") and (frame := users_frame(frames)):
                    yield _line(frame, Phase.DATA, inner=True), count / main.total()


def _is_producing(frames: Frames) -> bool:
    """Whether this is the stack of a thread in a pool, or of one whose code puts something into a queue."""
    if any(frame.file.endswith("/concurrent/futures/thread.py") for frame in frames):
        return True
    offsets = range(-PUT_WITHIN_LINES, PUT_WITHIN_LINES + 1)
    own = (frame for frame in frames if is_users(frame.file))
    return any(".put(" in source_line(frame.file, frame.line + offset) for frame in own for offset in offsets)


def _worker_lines(threads: Threads) -> Iterator[tuple[Line, float]]:
    for own in threads.values():
        for frames, count in own.items():
            # Skip samples outside the worker's loop, which only show the stack that it inherited at the fork.
            if stacks.is_in_worker_loop(frames) and (frame := where_of(stacks.in_worker(frames))):
                yield _line(frame, Phase.DATA, inner=True), count / own.total()


def _line(frame: Frame, phase: Phase, inner: bool) -> Line:
    return Line(frame, phase, inner, source_line(frame.file, frame.line)[:MAX_SOURCE_CHARACTERS])


def _phase(frames: Frames, loop: TrainingLoop) -> Phase:
    """The training phase that a main thread's stack is in. Forward can't be recognised, and counts as `other`."""
    for frame in frames:
        if stacks.waits_for_loader((frame,)) or loop.makes_batches(frame):
            return Phase.DATA
        if stacks.starts_backward(frame):
            return Phase.BACKWARD
        if frame.file.endswith("rankwatch/probe/hooks/optimizer.py"):  # In a closure.
            break
        if frame.function == "wrapper" and frame.file.endswith("torch/optim/optimizer.py"):
            return Phase.OPTIMIZER
    return Phase.OTHER


def parse(text: str) -> Threads:
    """Count each stack of each thread in py-spy's collapsed stacks."""
    threads: Threads = {}
    for row in text.splitlines():
        stack, _, count = row.rpartition(" ")
        thread, *parts = stack.split(";")
        frames = tuple(
            stacks.frame_of(m[2], int(m[3]), m[1]) for part in reversed(parts) if (m := _FRAME.fullmatch(part))
        )
        if frames and count.isdecimal():
            threads.setdefault(thread, Counter())[frames] += int(count)
    return threads


HANDLER = Handler(SampleStacks, handle)
