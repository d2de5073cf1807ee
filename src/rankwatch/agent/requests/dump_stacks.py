"""Dumps the stacks of every rank on this node, and collects each rank's own report of what it waits for.

Stacks come from py-spy if it works, otherwise from the rank itself and, in a hang, from its signal handler.
"""

import ctypes
import os
import platform
import re
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import msgspec
import psutil

from rankwatch.agent.collectors import stacks
from rankwatch.agent.collectors.ras import ASK_SECONDS, ask_ras
from rankwatch.agent.ranks import quiet
from rankwatch.agent.ranks.rank_view import RankView
from rankwatch.agent.requests.handler import Handler, RequestContext
from rankwatch.base.frames import Frame, TrainingLoop, users_frame, where_of
from rankwatch.base.node_folder import NodeFolder
from rankwatch.base.process import ProcessId
from rankwatch.schema.rank import RankState
from rankwatch.schema.ras import RasReport
from rankwatch.schema.requests import DumpStacks, NodeStacks
from rankwatch.schema.stack_request import (
    MAX_FRAMES,
    MAX_THREADS,
    STACK_REQUEST_FILE,
    STACK_SIGNAL,
    RankSnapshot,
    SelfReport,
    Stack,
    StackGroup,
    StackRequest,
    merged,
)

SELF_REPORT_SECONDS = 2.5  # How long to wait for the ranks' answers. They look for a request twice a second.
HANDLER_SECONDS = 0.3  # How long the signal handler gets to write a stack.
POLL_SECONDS = 0.05
MAX_WORKERS = 16  # Of one rank.
_TGKILL = {"x86_64": 234, "aarch64": 131, "ppc64le": 250}.get(platform.machine())
_HANDLER_FRAME = re.compile(r'^  File "(.+)", line (\d+) in (.+)$', re.M)


def handle(request: DumpStacks, context: RequestContext) -> NodeStacks:
    folder, views, stack_request = context.folder, context.ranks, StackRequest(request.id, request.hung)
    with suppress(OSError):
        folder.write(STACK_REQUEST_FILE, msgspec.json.encode(stack_request))
    ras = _start_ras(views, request.ras_ranks)
    deadline = time.monotonic() + SELF_REPORT_SECONDS
    groups: list[StackGroup] = []
    snapshots = {}
    py_spy_stacks = [stacks.dump(view.processes.pid) for view in views]
    for view, threads in zip(views, py_spy_stacks, strict=True):
        rank, self_report = view.info.rank.rank, _wait_for_self_report(folder, view, stack_request, deadline)
        threads = threads or list(self_report.stacks if self_report else ())
        if not threads and stack_request.hung and view.state is not RankState.STOPPED:
            threads = _ask_signal_handler(folder, view.info.launch.process)
        loop = view.info.rank.loop
        training = stacks.training_stack(threads, loop)
        fetching = training is not None and stacks.waits_for_loader(training.frames)
        workers = {pid: stacks.dump(pid) for pid in view.processes.worker_pids()[:MAX_WORKERS] if fetching}
        groups += _groups(rank, "trainer", threads, loop)
        groups += [group for own in workers.values() for group in _groups(rank, "worker", own)]
        seen = snapshot_of(threads, workers, loop)
        is_frozen = self_report is None and stack_request.hung and view.state is RankState.RUNNING
        if is_frozen and (holder := stacks.other_gil_holder(threads, loop)):
            seen = RankSnapshot(where=where_of(holder.frames), within=f"thread {holder.thread}")
        snapshots[rank] = replace(
            seen,
            retry_loop=view.signs.retry_loop,
            self_report=self_report and replace(self_report, stacks=()),
        )
    before_init = _ranks_before_init(views) if views else {}
    working = quiet.at_work(list(before_init.values())) if stack_request.hung else set()
    for rank, pid in before_init.items():
        threads = stacks.dump(pid)
        groups += _groups(rank, "trainer", threads)
        snapshots[rank] = replace(snapshot_of(threads, {}), is_working=pid in working)
    return NodeStacks(stacks=merged(groups), snapshots=snapshots, ras=ras())


def _start_ras(views: Sequence[RankView], ras_ranks: tuple[int, ...]) -> Callable[[], RasReport | None]:
    """Ask NCCL's RAS on a thread, if this node is to. The returned function waits a limited time for it."""
    answers: list[RasReport | None] = []
    if not any(view.info.rank.rank in ras_ranks for view in views):
        return lambda: None
    pids = [view.processes.pid for view in views]
    thread = threading.Thread(target=lambda: answers.append(ask_ras(pids)), daemon=True)
    thread.start()
    deadline = time.monotonic() + ASK_SECONDS + POLL_SECONDS

    def answer() -> RasReport | None:
        thread.join(max(deadline - time.monotonic(), 0))
        return answers[0] if answers else None

    return answer


def _wait_for_self_report(
    folder: NodeFolder, view: RankView, stack_request: StackRequest, deadline: float
) -> SelfReport | None:
    """Wait until the deadline for a rank's own answer. It may be incomplete, or None."""
    while True:
        self_report = None
        with suppress(OSError, msgspec.DecodeError):
            saved = msgspec.json.decode(folder.read(f"{view.processes.pid}.account") or b"", type=SelfReport)
            self_report = saved if saved.id == stack_request.id else None
        cannot_answer = view.state in (RankState.STOPPED, RankState.FINISHED, RankState.FAILED)
        if (self_report and self_report.is_whole) or cannot_answer or time.monotonic() >= deadline:
            return self_report
        time.sleep(POLL_SECONDS)


def _ask_signal_handler(folder: NodeFolder, process: ProcessId) -> list[Stack]:
    """Have the rank's signal handler write its stack, as a last resort. It works even if the GIL is held.

    The signal is sent to the main thread with tgkill, since the handler dumps only the thread that it runs on.
    """
    name = f"{process.pid}.stack"
    if (before := folder.read(name)) is None or _TGKILL is None or not process.catches(STACK_SIGNAL):
        return []
    ctypes.CDLL(None).syscall(_TGKILL, process.pid, process.pid, STACK_SIGNAL)
    time.sleep(HANDLER_SECONDS)
    text = (folder.read(name) or b"")[len(before) :].decode(errors="replace")
    frames = tuple(Frame(row[1], int(row[2]), row[3]) for row in _HANDLER_FRAME.finditer(text))
    return [Stack("MainThread", True, frames)] if frames else []


def _groups(rank: int, process: str, threads: list[Stack], loop: TrainingLoop | None = None) -> list[StackGroup]:
    """One `StackGroup` for each thread, without libraries' helper threads.

    Numbers are removed from thread names, so that the same stack matches across ranks.
    """
    groups = []
    for stack in threads[:MAX_THREADS]:
        frames = stacks.in_worker(stack.frames)
        trains = stack.is_main or (loop is not None and stack.thread == loop.thread)
        where = where_of(frames, loop) if trains else users_frame(frames)
        name = "MainThread" if stack.is_main else re.sub(r"-\d+", "", stack.thread or "Thread")
        if frames and (trains or where or stack.thread is None):
            groups.append(
                StackGroup(ranks=(rank,), process=process, thread=name, where=where, frames=frames[:MAX_FRAMES])
            )
    return groups


def snapshot_of(
    threads: list[Stack], workers: dict[int, list[Stack]], loop: TrainingLoop | None = None
) -> RankSnapshot:
    """Find the line that a rank is at: in a loader worker that it waits for, or else in its own threads."""
    for pid, own in workers.items():
        if where := where_of(stacks.in_worker(stacks.main_frames(own))):
            return RankSnapshot(where=where, within=f"a loader worker (pid {pid})")
    stack = stacks.training_stack(threads, loop)
    if stack is None:
        return RankSnapshot()
    return RankSnapshot(where=where_of(stack.frames, loop), within=None if stack.is_main else f"thread {stack.thread}")


def _ranks_before_init(views: Sequence[RankView]) -> dict[int, int]:
    """The pids, by rank, of processes that the launcher has started and that haven't called `init()` yet."""
    launcher, known = views[0].info.launch.launcher, {view.info.rank.rank for view in views}
    found: dict[int, int] = {}
    if launcher is not None and len(known) < (views[0].info.launch.local_world_size or 0):
        with suppress(psutil.Error):
            for child in psutil.Process(launcher.pid).children(recursive=True):
                with suppress(psutil.Error, KeyError, ValueError):
                    rank = int(child.environ()["RANK"])
                    if rank not in known and child.exe() == os.path.realpath("/proc/self/exe"):
                        found.setdefault(rank, child.pid)
    return found


HANDLER = Handler(DumpStacks, handle)
