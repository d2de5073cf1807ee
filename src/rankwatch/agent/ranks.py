"""The ranks on this node: finds their slots, and says how each is doing."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from rankwatch.agent.checks import CheckReader
from rankwatch.agent.exit_watch import ExitWatch
from rankwatch.agent.oom import OomWatch
from rankwatch.agent.processes import ProcessWatch
from rankwatch.agent.quiet import QuietWatch, Signs
from rankwatch.agent.rank_memory import MemoryWatch
from rankwatch.agent.sampler import Sampler
from rankwatch.agent.slot import SlotReader
from rankwatch.schema.ending import Ending
from rankwatch.schema.node_folder import NodeFolder
from rankwatch.schema.phases import OPERATIONS, PHASES, Phase
from rankwatch.schema.rank import AllocatorMemory, RankState
from rankwatch.schema.report import RankReport, Reply
from rankwatch.schema.slot import FAILED, FINISHED, SECTIONS_AT, SEQUENCES_AT, Launch, Live, SlotInfo

LOOK_SECONDS = 0.25  # Between looks at the folder and at /proc, until a rank begins to exit.
STOPPED_SECONDS = 2.0  # A tracer or a blocking profiler stops a process again and again, for moments.


class RankView:
    def __init__(self, slot: SlotReader, info: SlotInfo) -> None:
        self.slot = slot
        self.checks = CheckReader(slot.live)
        self.info = info
        self.process_state = info.launch.process.state()
        self.stopped_at: float | None = None
        self.info_delivered = False
        self.end_delivered = False
        self.processes = ProcessWatch(info.launch.process.pid)
        self.memory = MemoryWatch(self.processes, slot.live)
        self.quiet = QuietWatch(self.processes)
        self.sampler = Sampler(self.processes)
        self.exit = ExitWatch(info.launch.process)
        self._signs = Signs()
        self._oom_killed: bool | None = None

    @property
    def alive(self) -> bool:
        return self.process_state is not None

    @property
    def state(self) -> RankState:
        ending = self.slot.live[Live.ENDING]
        status, farewell = self.exit.wait_status, self.info.farewell
        if status is not None and os.WIFEXITED(status):  # `raise SystemExit(1)` passes every hook.
            return RankState.FAILED if os.WEXITSTATUS(status) else RankState.FINISHED
        if ending == FINISHED:
            return RankState.FINISHED
        if ending == FAILED or not self.alive or (farewell and farewell.fatal):
            return RankState.FAILED
        if self.stopped_at is not None and time.monotonic() - self.stopped_at >= STOPPED_SECONDS:
            return RankState.STOPPED
        return RankState.RUNNING if self.slot.live[Live.STEPS] else RankState.STARTING

    def refresh_info(self) -> None:
        if info := self.slot.changed_info():
            self.info, self.info_delivered = info, False

    def kill(self) -> None:
        """With its children, since a stuck loader worker wouldn't notice that its rank is gone."""
        if self.info.launch.process.state() is not None:
            for pid in (self.processes.pid, *self.processes.worker_pids()):
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)

    def _ending(self, state: RankState, now: float, oom_killed: bool) -> Ending | None:
        if self.alive and state is not RankState.FAILED:
            return None
        live, status, farewell = self.slot.live, self.exit.wait_status, self.info.farewell
        if farewell and farewell.at < live[Live.STEP_AT]:  # The rank got over it.
            farewell = None
        if self._oom_killed is None:
            self._oom_killed = oom_killed
        at = farewell.at if farewell else live[Live.MARK_AT] if live[Live.ENDING] else self.exit.ended_at or now
        return Ending(
            age_seconds=max(now - at, 0.0),
            failure=farewell.failure if farewell else None,
            status=os.WEXITSTATUS(status) if status is not None and os.WIFEXITED(status) else None,
            signal=os.WTERMSIG(status) if status is not None and os.WIFSIGNALED(status) else None,
            oom_killed=self._oom_killed,
            asked_to_stop=bool(farewell and farewell.asked_to_stop),
        )

    def report(self, *, oom_killed: bool = False) -> RankReport:
        state = self.state
        newest = self.slot.newest()
        self.refresh_info()  # After the records, so that it labels all of their rates.
        live, rank, now = self.slot.live, self.info.rank, time.monotonic()
        trainer, workers = self.processes.usage() if self.alive else (None, None)
        mark_age = max(now - max(live[Live.MARK_AT], live[Live.LEFT_AT]), 0.0)
        leaving = bool(live[Live.ENDING]) or live[Live.LEFT_AT] >= live[Live.MARK_AT]
        signs = self._signs = self.quiet.observe(mark_age) if self.alive else Signs(self._signs.where)
        allocator = map(int, live[Live.ALLOCATED_BYTES : Live.ALLOCATOR_RETRIES + 1])
        return RankReport(
            rank=rank.rank,
            pid=self.info.launch.process.pid,
            info=None if self.info_delivered else rank,
            state=state,
            alive=self.alive,
            phase=Phase.EXIT if leaving else PHASES[int(live[Live.PHASE])],
            leaving=leaving,
            ending=self._ending(state, now, oom_killed),
            waiting_in=OPERATIONS[int(live[Live.OPERATION])] or None,
            steps=int(live[Live.STEPS]),
            step_age_seconds=max(now - live[Live.STEP_AT], 0.0),
            mark_age_seconds=mark_age,
            process_age_seconds=self.info.launch.process.age_seconds(),
            sequences=tuple(map(int, live[SEQUENCES_AT : SEQUENCES_AT + len(rank.groups)])),
            section_seconds=tuple(live[SECTIONS_AT : SECTIONS_AT + len(rank.sections)]),
            records=tuple(self.slot.backlog),
            newest=None if self.slot.backlog and newest == self.slot.backlog[-1] else newest,
            checks=self.checks.undelivered(),
            nonfinite=self.checks.nonfinite(),
            allocator=AllocatorMemory(*allocator) if live[Live.RESERVED_BYTES] else None,
            trainer=trainer,
            workers=workers,
            where=signs.where,
            working=signs.working,
            profile=self.sampler.profile,
        )


class Ranks:
    def __init__(self, folder: NodeFolder) -> None:
        self._folder = folder
        self.views: dict[Path, RankView] = {}
        self._look_at = 0.0
        self._oom = OomWatch()
        self._launcher_alive = True
        self._states: list[tuple[RankState, bool]] = []

    @property
    def launch(self) -> Launch:
        """That of the lowest rank, from among the live ones if there are any."""
        return min(self.views.values(), key=lambda view: (not view.alive, view.info.rank.rank)).info.launch

    def has_first(self, *, alive: bool = False) -> bool:
        return any(view.info.rank.rank == 0 and (view.alive or not alive) for view in self.views.values())

    def local_rank(self, view: RankView) -> int:
        stated = view.info.launch.local_rank
        below = {other.info.rank.rank for other in self.views.values() if other.info.rank.rank < view.info.rank.rank}
        return len(below) if stated is None else stated

    def poll(self) -> bool:
        """Read the slots. Returns whether a rank's state has changed."""
        now = time.monotonic()
        exiting = any(view.slot.live[Live.ENDING] or not view.alive for view in self.views.values())
        if exiting or now >= self._look_at:
            self._look_at = now + LOOK_SECONDS
            self._look()
        for view in self.views.values():
            view.slot.collect()
        before, self._states = self._states, [(view.state, view.alive) for view in self.views.values()]
        return before != self._states

    def job_ended(self) -> bool:
        """Workers outlive a killed launcher, and a launcher restarts its workers, so both must be gone."""
        if self.views and self.launch.launcher is None:
            return all(view.state in (RankState.FINISHED, RankState.FAILED) for view in self.views.values())
        return not any(view.alive for view in self.views.values()) and not (self.views and self._launcher_alive)

    def reports(self) -> list[tuple[RankView, RankReport]]:
        """Oldest process first, so that the hub sees a restarted rank's two lives in order."""
        views = sorted(self.views.values(), key=lambda view: view.info.launch.process.started_ticks)
        oom_killed = self._oom.has_just_killed()
        return [(view, view.report(oom_killed=oom_killed)) for view in views]

    def delivered(self, reply: Reply) -> None:
        requests = {request.rank: request for request in reply.sample}
        for view in self.views.values():
            view.sampler.serve(requests.get(view.info.rank.rank) if view.alive else None)
            view.info_delivered = not reply.needs_info
            if view.processes.pid in reply.abort:
                view.kill()
            if not reply.needs_info:
                view.slot.backlog.clear()
                view.checks.delivered()
                view.end_delivered = not view.alive

    def _look(self) -> None:
        for path in self._folder.slots():
            if path not in self.views:
                slot = SlotReader(path)
                if info := slot.changed_info():
                    self.views[path] = RankView(slot, info)
        for view in self.views.values():
            view.process_state = view.info.launch.process.state()
            view.stopped_at = (view.stopped_at or time.monotonic()) if view.process_state in ("T", "t") else None
            view.refresh_info()
            if not view.alive:
                view.exit.settle()
        if self.views and (launcher := self.launch.launcher):
            self._launcher_alive = launcher.state() is not None
        self._forget_replaced()

    def _forget_replaced(self) -> None:
        """After a restart, drop the last attempt's ranks."""
        local_ranks = {view.info.launch.local_rank for view in self.views.values() if view.alive} - {None}
        for path, view in list(self.views.items()):
            if view.end_delivered and view.info.launch.local_rank in local_ranks:
                for own in path.parent.glob(f"{path.stem}.*"):
                    own.unlink(missing_ok=True)
                del self.views[path]
