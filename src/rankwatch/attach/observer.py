"""Observes a job's ranks on this node for some seconds. It only reads: no rank is paused, signalled or changed."""

import random
import shlex
import socket
import sys
import threading
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from rankwatch.agent.collectors import stacks
from rankwatch.agent.collectors.peers import ProcessScan
from rankwatch.agent.collectors.processes import ProcessWatch
from rankwatch.agent.collectors.ras import ASK_SECONDS, ask_ras
from rankwatch.agent.collectors.sockets import TcpTable, open_files
from rankwatch.agent.collectors.work import Look, Looker
from rankwatch.agent.requests.dump_stacks import MAX_WORKERS, snapshot_of
from rankwatch.attach.discovery import FoundJob
from rankwatch.attach.numbering import number
from rankwatch.attach.rank_summary import summarize
from rankwatch.base.process import ProcessId
from rankwatch.schema.observation import Doing, SeenJob, SeenRank
from rankwatch.schema.phases import Phase
from rankwatch.schema.ras import RasReport

LOOK_EVERY_SECONDS = 0.5  # On average. The gaps vary, so that the looks don't fall in time with the steps.
RECENT_SECONDS = 3.0  # A job whose ranks all moved in this time is healthy. A rank stopped this long is a hang.
JUDGED_SHARE = 0.85  # Of the time. The start is left out, since the last ranks may still be reaching their collective.
WORKERS_SECONDS = 2.0  # How long reading a stuck loader's workers may take.


class _RankWatch:
    """Looks at one rank on a thread of its own, since reading a process that is stuck in the kernel can block."""

    def __init__(self, rank: SeenRank, pids: Collection[int], scan: ProcessScan, done: threading.Event) -> None:
        self.rank = rank
        self._process = ProcessId.of(rank.pid)
        self._processes = ProcessWatch(rank.pid)
        self._looks: list[Look] = []
        self._stopped_at: float | None = None
        self.is_denied = stacks.py_spy() is None or stacks.is_denied(rank.pid)
        if not self.is_denied:
            arguments = Looker(self._processes, scan), pids, done
            threading.Thread(target=self._watch, args=arguments, daemon=True).start()

    def poll(self) -> bool:
        """Note whether the process is stopped. Returns whether it is alive."""
        state = self._process.state() if self._process else None
        self._stopped_at = (self._stopped_at or time.monotonic()) if state in ("T", "t") else None
        return state is not None

    def summary(self, seconds: float) -> SeenRank:
        """What the rank did in the last `seconds`."""
        now = time.monotonic()
        rank = summarize(self.rank, [look for look in self._looks if now - look.at <= seconds])
        is_stopped = self._stopped_at is not None and now - self._stopped_at >= RECENT_SECONDS
        return replace(rank, doing=Doing.STOPPED) if is_stopped else rank

    def with_inner_line(self, rank: SeenRank) -> SeenRank:
        """Follow a blocked rank into the loader worker or the thread that it waits for."""
        if rank.doing is not Doing.BLOCKED or rank.within:
            return rank
        pids = self._processes.worker_pids()[:MAX_WORKERS] if rank.phase is Phase.DATA else []
        deadline = time.monotonic() + WORKERS_SECONDS
        workers = {pid: stacks.dump(pid) for pid in pids if time.monotonic() < deadline}
        workers = {pid: own for pid, own in workers.items() if stacks.is_in_worker_loop(stacks.main_frames(own))}
        seen = snapshot_of(list(self._looks[-1].threads), workers)
        return replace(rank, where=seen.where, within=seen.within) if seen.within else rank

    def _watch(self, looker: Looker, pids: Collection[int], done: threading.Event) -> None:
        while not done.is_set():
            self._processes.usage()
            self._looks.append(looker.look(stacks.dump(self.rank.pid), pids))
            done.wait(LOOK_EVERY_SECONDS * random.uniform(0.5, 1.5))


def observe(job: FoundJob, seconds: float) -> SeenJob:
    """Watch until the job is seen to move, a rank is seen to be stopped, or `seconds` have passed."""
    started_at, done, scan = time.monotonic(), threading.Event(), ProcessScan()
    numbering, pids, node = number(job.ranks), [each.pid for each in job.ranks], socket.gethostname()
    watches = [
        _RankWatch(SeenRank(rank=rank, node=node, pid=pid, doing=Doing.UNREAD, on_gpu=_uses_gpu(pid)), pids, scan, done)
        for rank, pid in sorted(zip(numbering.ranks, pids, strict=True))
    ]
    reports: list[RasReport] = []
    ras = threading.Thread(target=_ask_ras_twice, args=(pids, reports, started_at + seconds, done), daemon=True)
    is_healthy = False
    try:
        while watches := [watch for watch in watches if watch.poll()]:
            if (passed := time.monotonic() - started_at) >= min(RECENT_SECONDS + LOOK_EVERY_SECONDS, seconds):
                ranks = [watch.summary(RECENT_SECONDS) for watch in watches]
                if is_healthy := all(rank.doing is Doing.MOVING for rank in ranks):
                    break
                if ras.ident is None:
                    ras.start()
                is_blind = all(watch.is_denied for watch in watches) and not ras.is_alive() and not reports
                if passed >= seconds or is_blind or any(rank.doing is Doing.STOPPED for rank in ranks):
                    break
            time.sleep(LOOK_EVERY_SECONDS / 2)
        judged = JUDGED_SHARE * (time.monotonic() - started_at)
        if not is_healthy:
            # All at once, since a file server that hangs blocks every rank, and each may take `WORKERS_SECONDS`.
            with ThreadPoolExecutor(len(watches) or 1) as pool:
                ranks = list(pool.map(lambda watch: watch.with_inner_line(watch.summary(judged)), watches))
    finally:
        done.set()
    if ras.ident is not None and not is_healthy:
        ras.join(ASK_SECONDS)
    size = numbering.world_size
    is_whole = max(len(pids), numbering.local_size or 0) >= size if size else not _has_remote_peers(pids)
    return SeenJob(
        key=job.key,
        name=job.name,
        ranks=tuple(ranks),
        world_size=size,
        may_have_other_nodes=not is_whole,
        seconds=judged,
        ras=tuple(reports),
        remedy=_remedy([rank.pid for rank in ranks if rank.doing is Doing.UNREAD]),
        slurm_job=job.slurm_job,
        are_numbers_guessed=numbering.is_guessed,
    )


def _ask_ras_twice(pids: list[int], reports: list[RasReport], ends_at: float, done: threading.Event) -> None:
    """Ask now and near the end, so that the two reports show whether any collective was launched in between."""
    if (first := ask_ras(pids)) is None:
        return
    reports.append(first)
    if not done.wait(max(ends_at - ASK_SECONDS - time.monotonic(), 1.0)) and (second := ask_ras(pids)):
        reports.append(second)


def _uses_gpu(pid: int) -> bool:
    """Whether the process has started CUDA. NVML opens the GPUs' device files too, but not this one."""
    return any(name == "/dev/nvidia-uvm" for name in open_files(pid).values())


def _has_remote_peers(pids: list[int]) -> bool:
    table = TcpTable(pids[0])
    listening = {name for name, _, _ in table.listeners()}
    sockets = {name for pid in pids for name in open_files(pid).values() if name in table} - listening
    return any(table.far_end(name) is None for name in sockets)


def _remedy(unread: list[int]) -> str | None:
    """Exactly what to run so that these processes' stacks can be read."""
    if not unread:
        return None
    if (program := stacks.py_spy()) is None:
        return (
            f"Install py-spy, which reads the stacks: {shlex.join([sys.executable, '-m', 'pip', 'install', 'py-spy'])}"
        )
    if not stacks.is_denied(unread[0]):
        return (
            f"To see why py-spy fails, run: {shlex.join([program, 'dump', '--nonblocking', '--pid', str(unread[0])])}"
        )
    command = shlex.join(["sudo", sys.executable, "-m", "rankwatch", "attach", "--pid", str(unread[0])])
    return (
        f"Run `{command}`. Or have an administrator run `sysctl kernel.yama.ptrace_scope=0`. "
        "A container also needs the capability SYS_PTRACE, as with `docker exec --privileged`."
    )
