"""The ranks on this node: finds their slots, and forgets those that a restart has replaced."""

import os
import threading
import time
from contextlib import suppress

from rankwatch.agent.collectors import stacks
from rankwatch.agent.collectors.oom import OomWatch
from rankwatch.agent.ranks.exit_watch import ExitWatch
from rankwatch.agent.ranks.rank_view import RankView
from rankwatch.agent.ranks.slot import SlotReader
from rankwatch.base.node_folder import NodeFolder
from rankwatch.base.process import ProcessId
from rankwatch.schema.ending import Ending
from rankwatch.schema.rank import RankState
from rankwatch.schema.report import RankReport, Reply
from rankwatch.schema.slot import Launch, Live, SlotInfo

POLL_SECONDS = 0.05  # Short, so that the job's summary is printed before the shell's prompt returns.
LOOK_SECONDS = 0.25  # Between scans of the node folder and /proc. While a rank exits, every poll scans them.
BLOCKED_SECONDS = 40.0  # A wait for other ranks that may be a hang. The hub needs to be up before it calls one at 60.
# For this long after a rank's death, the agent polls fast for the job's end or restart. torchrun takes up to 30 seconds
# to stop the other ranks.
DEAD_SECONDS = 60.0


def _is_beside_rank_0(info: SlotInfo) -> bool:
    rank, launch = info.rank, info.launch
    return rank.rank == 0 or rank.one_node or (launch.local_world_size is not None and rank.rank == launch.local_rank)


class Ranks:
    def __init__(self, folder: NodeFolder) -> None:
        self._folder = folder
        self.views: dict[ProcessId, RankView] = {}
        self._look_at = self._changed_at = 0.0
        self._woken = threading.Event()
        self._oom = OomWatch()
        self._launcher_alive = True
        self._launcher_exit: ExitWatch | None = None
        self._states: list[tuple[RankState, bool]] = []

    @property
    def launch(self) -> Launch:
        """How the lowest live rank was launched, or the lowest rank if none is alive."""
        return min(self.views.values(), key=lambda view: (not view.alive, view.info.rank.rank)).info.launch

    def has_first(self, *, alive: bool = False) -> bool:
        """Whether this is rank 0's node, even if rank 0 isn't watched. With `alive`, only live ranks count."""
        return any(_is_beside_rank_0(view.info) and (view.alive or not alive) for view in self.views.values())

    def awaits_init(self, waited_seconds: float) -> bool:
        """Whether the script may yet call `init()` with settings for the hub, after RANKWATCH_AUTO began to watch.

        The wait ends with the first step, and at any sign of a crash or a hang, which the hub has to explain.
        """
        launch, views = self.launch, self.views.values()
        if waited_seconds >= min(launch.init_wait_seconds, launch.settings.hang_after or launch.init_wait_seconds):
            return False
        lives = [view.slot.live for view in views]
        if any(live[Live.OPERATION] and time.monotonic() - live[Live.MARK_AT] > BLOCKED_SECONDS for live in lives):
            return False
        return all(view.state is RankState.STARTING for view in views)

    def local_rank(self, view: RankView) -> int:
        """The local rank that the launcher gave, or else the rank's position among this node's ranks."""
        stated = view.info.launch.local_rank
        below = {other.info.rank.rank for other in self.views.values() if other.info.rank.rank < view.info.rank.rank}
        return len(below) if stated is None else stated

    def poll(self) -> bool:
        """Read the slots. Returns whether a rank's state has changed."""
        now = time.monotonic()
        exiting = any(view.slot.live[Live.ENDING] or not view.alive for view in self._without_long_dead(now))
        if self._woken.is_set():
            self._woken.clear()
            exiting = True
        if exiting or now >= self._look_at:
            self._look_at = now + LOOK_SECONDS
            self._look()
        for view in self.views.values():
            view.slot.collect()
        before, self._states = self._states, [(view.state, view.alive) for view in self.views.values()]
        if before != self._states:
            self._changed_at = now
        return before != self._states

    def collect(self) -> bool:
        """Read only the slots' new steps. Returns False if `poll` is needed: after `wake`, or if a rank has stopped."""
        for view in self.views.values():
            view.slot.collect()
        return not self._woken.is_set() and all(view.is_training for view in self.views.values())

    def rest(self, seconds: float) -> None:
        """Sleep until the next poll.

        While every rank trains, this sleeps for up to `seconds`, or until a rank exits. Otherwise it sleeps for
        `POLL_SECONDS`. Ranks that died over `DEAD_SECONDS` ago don't count.
        """
        views = self._without_long_dead(time.monotonic())
        if not views:  # The launcher may start new ranks, and only a scan finds those.
            seconds = min(seconds, LOOK_SECONDS) if self._launcher_exit and self._launcher_exit.will_notify else 0.0
        # With no launcher, the prompt returns when the rank exits, so the summary must be printed during its teardown.
        if not all(view.is_training and view.exit.will_notify and view.info.launch.launcher for view in views):
            seconds = 0.0
        # Wake before a slot's ring is overwritten. Soon after a start the step time is unknown, so wake early then.
        seconds = min(seconds, time.monotonic() - self._changed_at, *(view.slot.ring_seconds / 2 for view in views))
        self._woken.wait(max(seconds, POLL_SECONDS))

    def wake(self) -> None:
        """End the present or next `rest` at once. Any thread may call it."""
        self._woken.set()

    def job_ended(self) -> bool:
        """Whether the job is over on this node.

        Both the ranks and their launcher must be gone, since ranks outlive a killed launcher, and a launcher may
        restart its ranks.
        """
        if self.views and self.launch.launcher is None:
            return all(view.state in (RankState.FINISHED, RankState.FAILED) for view in self.views.values())
        return not any(view.alive for view in self.views.values()) and not (self.views and self._launcher_alive)

    def launcher_ending(self) -> Ending | None:
        return (
            self._launcher_exit.ending(time.monotonic()) if self._launcher_exit and not self._launcher_alive else None
        )

    def gone_seconds(self) -> float:
        """How long ago the last rank died, or 0 while one is alive."""
        if not self.views or any(view.alive for view in self.views.values()):
            return 0.0
        return time.monotonic() - self._changed_at

    def reports(self) -> list[tuple[RankView, RankReport]]:
        """Each rank's report, oldest process first, so that the hub sees a restarted rank's processes in order."""
        views = sorted(self.views.values(), key=lambda view: view.info.launch.process.started_ticks)
        oom_killed = self._oom.has_just_killed()
        return [(view, view.report(oom_killed=oom_killed)) for view in views]

    def delivered(self, reply: Reply) -> None:
        """Note that the hub has the last reports. If it asks for the ranks' descriptions, prepare to send again."""
        for view in self.views.values():
            view.info_delivered = not reply.needs_info
            if reply.needs_info:
                view.slot.resend_after(reply.resend_after_step)
            else:
                view.slot.mark_delivered()
                view.checks.delivered()
                view.figures.delivered()
                view.end_delivered = not view.alive

    def _without_long_dead(self, now: float) -> list[RankView]:
        return [view for view in self.views.values() if view.alive or now - (view.exit.ended_at or now) < DEAD_SECONDS]

    def _look(self) -> None:
        """Scan the node folder for new slots, and /proc for the state of each rank and of the launcher."""
        known = {view.slot.inode for view in self.views.values()}  # Not by name, since a pid can be used again.
        for path in self._folder.slots():
            if path.stat().st_ino not in known:
                slot = SlotReader(path)
                if info := slot.changed_info():
                    self.views[info.launch.process] = RankView(slot, info, self.wake, self._pids)
                    self._ask_to_read(info.launch.process.pid)
        for view in self.views.values():
            view.process_state = view.info.launch.process.state()
            view.stopped_at = (view.stopped_at or time.monotonic()) if view.process_state in ("T", "t") else None
            view.refresh_info()
            if not view.alive:
                view.exit.settle()
        if self.views and (launcher := self.launch.launcher):
            self._launcher_exit = self._launcher_exit or ExitWatch(launcher, self.wake)
            self._launcher_alive = launcher.state() is not None
            if not self._launcher_alive:
                self._launcher_exit.settle()
        self._forget_replaced()

    def _pids(self) -> list[int]:
        return [process.pid for process in self.views]

    def _ask_to_read(self, pid: int) -> None:
        """If this agent may not read a rank's stacks, leave a file that asks the rank to allow it."""
        if stacks.is_denied(pid):
            with suppress(OSError):
                self._folder.write(f"{pid}.denied", b"%d" % os.getpid())

    def _forget_replaced(self) -> None:
        """After a restart, drop the last attempt's ranks."""
        local_ranks = {view.info.launch.local_rank for view in self.views.values() if view.alive} - {None}
        for process, view in list(self.views.items()):
            if view.end_delivered and view.info.launch.local_rank in local_ranks:
                del self.views[process]
                if ProcessId.of(process.pid) in (None, process):  # Otherwise the files may be a new rank's.
                    for path in self._folder.path.glob(f"{process.pid}.*"):
                        path.unlink(missing_ok=True)
