"""Follows one rank on this node, and builds its report from its slot and its process."""

import os
import signal
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace

from rankwatch.agent.collectors.descriptors import DescriptorWatch
from rankwatch.agent.collectors.processes import ProcessWatch
from rankwatch.agent.collectors.rank_memory import MemoryWatch
from rankwatch.agent.ranks.checks import CheckReader
from rankwatch.agent.ranks.exit_watch import ExitWatch
from rankwatch.agent.ranks.figures import FigureReader
from rankwatch.agent.ranks.quiet import QuietWatch, Signs
from rankwatch.agent.ranks.slot import SlotReader
from rankwatch.schema.collectives import COLLECTIVES
from rankwatch.schema.ending import Ending
from rankwatch.schema.phases import OPERATIONS, PHASES, Phase
from rankwatch.schema.rank import AllocatorMemory, RankState
from rankwatch.schema.report import RankReport
from rankwatch.schema.slot import COLLECTIVE_BYTES_AT, FAILED, FINISHED, SECTIONS_AT, SEQUENCES_AT, Live, SlotInfo

STOPPED_SECONDS = 2.0  # A rank counts as stopped after this long. A tracer or a profiler stops it only for moments.


class RankView:
    def __init__(
        self,
        slot: SlotReader,
        info: SlotInfo,
        on_exit: Callable[[], object],
        rank_pids: Callable[[], Collection[int]] = tuple,
    ) -> None:
        self.slot = slot
        self.checks = CheckReader(slot.live)
        self.figures = FigureReader(slot.live)
        self.info = info
        self.process_state = info.launch.process.state()
        self.stopped_at: float | None = None
        self.info_delivered = False
        self.end_delivered = False
        self.processes = ProcessWatch(info.launch.process.pid)
        self.memory = MemoryWatch(self.processes, slot.live)
        self.descriptors = DescriptorWatch(self.processes.pid, self.processes.worker_pids)
        self.quiet = QuietWatch(self.processes, rank_pids)
        self.exit = ExitWatch(info.launch.process, on_exit)
        self.signs = Signs()
        self._oom_killed: bool | None = None

    @property
    def alive(self) -> bool:
        return self.process_state is not None

    @property
    def state(self) -> RankState:
        ending = self.slot.live[Live.ENDING]
        status, exit_notice = self.exit.wait_status, self.info.exit_notice
        if status is not None and os.WIFEXITED(status):  # No hook sees `raise SystemExit(1)`, so the status decides.
            return RankState.FAILED if os.WEXITSTATUS(status) else RankState.FINISHED
        if ending == FINISHED:
            return RankState.FINISHED
        if ending == FAILED or not self.alive or (exit_notice and exit_notice.fatal):
            return RankState.FAILED
        if self.stopped_at is not None and time.monotonic() - self.stopped_at >= STOPPED_SECONDS:
            return RankState.STOPPED
        return RankState.RUNNING if self.slot.live[Live.STEPS] else RankState.STARTING

    @property
    def is_training(self) -> bool:
        """Whether the rank is running its steps, with no sign that it is being stopped or is exiting."""
        live = self.slot.live
        return self.state is RankState.RUNNING and self.stopped_at is None and live[Live.LEFT_AT] < live[Live.MARK_AT]

    def refresh_info(self) -> None:
        if info := self.slot.changed_info():
            self.info, self.info_delivered = info, False

    def kill(self) -> None:
        """Kill the rank and its children. A stuck loader worker would not notice that its rank is gone."""
        if self.info.launch.process.state() is not None:
            for pid in (self.processes.pid, *self.processes.worker_pids()):
                with suppress(OSError):
                    os.kill(pid, signal.SIGKILL)

    def _ending(self, state: RankState, now: float, oom_killed: bool) -> Ending | None:
        """How the rank ended, or None if it has not."""
        live, exit_notice = self.slot.live, self.info.exit_notice
        if exit_notice and exit_notice.at < live[Live.STEP_AT]:  # The rank has stepped since, so it recovered.
            exit_notice = None
        # With no launcher, the summary is printed before the process is gone, so it needs the ending early.
        is_stopping = state is RankState.FINISHED and exit_notice is not None and exit_notice.asked_to_stop
        if self.alive and state is not RankState.FAILED and not is_stopping:
            return None
        if self._oom_killed is None:
            self._oom_killed = oom_killed
        at = exit_notice.at if exit_notice else live[Live.MARK_AT] if live[Live.ENDING] else self.exit.ended_at or now
        return replace(
            self.exit.ending(now),
            age_seconds=max(now - at, 0.0),
            failure=exit_notice.failure if exit_notice else None,
            oom_killed=self._oom_killed,
            asked_to_stop=exit_notice.asked_to_stop if exit_notice else self._was_killed_as_usual(),
            handled_signal=exit_notice.handled_signal if exit_notice else None,
        )

    def _was_killed_as_usual(self) -> bool:
        """Whether the rank's framework killed it as its normal way to stop a worker, so that its end is no crash.

        Ray has an actor exit from native code, which no hook sees, or sends it a signal. A signal can come from
        anyone, so it counts only between steps.
        """
        live, status = self.slot.live, self.exit.wait_status
        if not self.info.launch.ends_by_kill or self.alive or self._oom_killed or live[Live.ENDING]:
            return False
        if status is not None and os.WIFEXITED(status):
            return bool(os.WEXITSTATUS(status)) and not live[Live.OPERATION]
        is_idle = not live[Live.OPERATION] and PHASES[int(live[Live.PHASE])] in (Phase.OTHER, Phase.EVAL, Phase.EXIT)
        return is_idle and (status is None or os.WTERMSIG(status) in (signal.SIGKILL, signal.SIGTERM))

    def report(self, *, oom_killed: bool = False) -> RankReport:
        state = self.state
        newest, withdrawn_steps = self.slot.newest(), self.slot.withdrawn_steps
        self.refresh_info()  # Read after the records, so that it names every learning rate in them.
        if self.slot.withdrawn_steps != withdrawn_steps:
            self.slot.collect()
            newest = self.slot.newest()
        live, rank, now = self.slot.live, self.info.rank, time.monotonic()
        trainer, workers = self.processes.usage() if self.alive else (None, None)
        mark_age = max(now - max(live[Live.MARK_AT], live[Live.LEFT_AT]), 0.0)
        leaving = bool(live[Live.ENDING]) or live[Live.LEFT_AT] >= live[Live.MARK_AT]
        signs = self.signs = self.quiet.observe(mark_age, rank.loop) if self.alive else Signs(self.signs.where)
        allocator = map(int, live[Live.ALLOCATED_BYTES : Live.ALLOCATOR_RETRIES + 1])
        moved = tuple(map(int, live[COLLECTIVE_BYTES_AT : COLLECTIVE_BYTES_AT + len(COLLECTIVES)]))
        return RankReport(
            rank=rank.rank,
            pid=self.info.launch.process.pid,
            started_ticks=self.info.launch.process.started_ticks,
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
            collective_bytes=moved if any(moved) else (),
            records=tuple(self.slot.backlog),
            newest=None if self.slot.backlog and newest == self.slot.backlog[-1] else newest,
            checks=self.checks.undelivered(),
            nonfinite=self.checks.nonfinite(),
            figures=self.figures.latest(),
            allocator=AllocatorMemory(*allocator) if live[Live.RESERVED_BYTES] else None,
            trainer=trainer,
            workers=workers,
            open_files=self.descriptors.observe(int(live[Live.STEPS]), now) if self.alive else None,
            where=signs.where,
            working=signs.working,
        )
