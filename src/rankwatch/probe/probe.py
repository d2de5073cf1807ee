"""The probe: installs the hooks, and joins the job once the process proves to be a rank."""

import atexit
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from rankwatch.base.node_folder import SHARED_MEMORY, NodeFolder
from rankwatch.base.text import say
from rankwatch.probe import cuda
from rankwatch.probe.background.agent_supervisor import AgentSupervisor
from rankwatch.probe.background.stack_responder import StackResponder
from rankwatch.probe.checks.checks import Checks
from rankwatch.probe.guard import Hook, hide_from_dynamo
from rankwatch.probe.hooks import (
    backward,
    checkpoint,
    collectives,
    compiler,
    exits,
    garbage,
    loader,
    manual,
    optimizer,
    profiler,
    wrappers,
)
from rankwatch.probe.identity import launch
from rankwatch.probe.identity.groups import Groups
from rankwatch.probe.identity.setup import Survey
from rankwatch.probe.identity.topology import Topology
from rankwatch.probe.slot import SlotWriter
from rankwatch.probe.timing.device_clock import DeviceClock
from rankwatch.probe.timing.timeline import Timeline
from rankwatch.schema.rank import MAX_RANKS, BlindSpot, RankInfo
from rankwatch.schema.settings import Settings
from rankwatch.schema.slot import FAILED, FINISHED, Launch, Live, SlotInfo


class Probe:
    """One for the process. In a forked child it is off, until `init()` is called there."""

    def __init__(self) -> None:
        self.armed = False
        self.hooks: list[Hook] = []
        self.slot = SlotWriter()
        self._settings = Settings()
        self._awaited: list[tuple[str, Callable[[ModuleType], object]]] = []
        self._modules_seen = 0
        self._reset()
        self._housekeeping = self.hook("housekeeping")
        self._exits = exits.Exits(self, self.hook("exits"))
        self.manual = manual.Manual(self)
        self.profiler = profiler.Profiler(self)
        for module in (loader, backward, optimizer, collectives, wrappers, checkpoint, garbage, compiler):
            hook = self.hook(module.__name__.rpartition(".")[2])
            hook.guarded(module.install)(self, hook)
        self.hook("compile").guarded(hide_from_dynamo)()
        os.register_at_fork(after_in_child=self._after_fork)

    def _reset(self) -> None:
        self.joined = False
        self.seeks_device = True
        self._saw_tensor = False
        self.info = RankInfo(rank=0, world_size=1, interactive=hasattr(sys, "ps1") or "ipykernel" in sys.modules)
        self.timeline = Timeline(self.slot, self._do_chores)
        self.checks = Checks(self, self.hook("checks"))
        self.topology = Topology()
        self._survey = Survey()
        self.info = replace(self.info, setup=self._survey.setup)
        self.groups = Groups(self.slot, lambda groups: self.describe(groups=groups))
        self._launch: Launch | None = None
        self._folder: NodeFolder | None = None
        self._supervisor: AgentSupervisor | None = None
        self._gpu: int | None = None
        self._said: set[str] = set()

    def arm(self, settings: Settings) -> None:
        self._settings = replace(settings, dir=str(Path(settings.dir).expanduser().absolute()))
        self.checks.configure(settings)
        self.armed = True
        for hook in self.hooks:
            hook.on = not hook.broken
        self.hook_new_modules()
        if launch.is_torchrun_worker() or (torch.distributed.is_available() and torch.distributed.is_initialized()):
            self.join()

    def hook(self, name: str) -> Hook:
        self.hooks.append(Hook(name, self._report_fault))
        return self.hooks[-1]

    def when_imported(self, module: str, hook: Hook, install: Callable[[Any], None]) -> None:
        """Hook a module once the script has imported it. Importing it here would cost every job seconds."""
        self._awaited.append((module, hook.guarded(install)))

    def hook_new_modules(self) -> None:
        if len(sys.modules) == self._modules_seen:
            return
        self._modules_seen = len(sys.modules)
        for awaited in tuple(self._awaited):
            module = sys.modules.get(awaited[0])
            if module is not None and not getattr(module.__spec__, "_initializing", False):
                self._awaited.remove(awaited)
                awaited[1](module)

    def join(self) -> None:
        """Share the slot and start the agent.

        Without torchrun this waits for a process group or a first step, since the parent of
        `mp.spawn` and a spawned loader worker run `init()` too, and are no ranks.
        """
        if self.joined:
            return
        self.joined = True
        if torch.utils.data.get_worker_info() is not None:
            self._turn_off()
            return
        try:
            membership = launch.find_membership(self._settings)
            if membership.world_size > MAX_RANKS:
                if not membership.rank:
                    problem = f"{membership.world_size:,} ranks are over the limit of {MAX_RANKS:,}"
                    say(f"{problem}. Training goes on unwatched.")
                self._turn_off()
                return
            self._launch = membership.launch
            self.describe(rank=membership.rank, world_size=membership.world_size)
            self._folder = launch.open_folder(membership.key)
            self.slot.share(self._folder.slot(os.getpid()))
            stack_requests = self.hook("inquiries")
            listen = stack_requests.guarded(StackResponder(self, self._folder, stack_requests).listen)
            chores = self._exits.notice_script_end, self.profiler.keep, listen
            self.profiler.start(self._folder, self._settings.profile_every)
            self._supervisor = AgentSupervisor(self._folder, self.hook("keeper"), chores)
        except OSError as error:
            where = f" in {self._folder.path.parent}" if self._folder else ""
            self.say_once("unwatched", f"can't set up{where} ({error}). Training goes on unwatched.")
            self._turn_off()
            if self._folder is not None and not self._folder.slots():
                self._folder.remove()
            return
        if (base := self._folder.path.parent) != SHARED_MEMORY:
            self.say_once("elsewhere", f"{SHARED_MEMORY} is full or unwritable, so the slots are in {base}.")
        close = self._housekeeping.guarded(self._close)
        atexit.register(close)
        multiprocessing.util.Finalize(None, close, exitpriority=0)  # A child of multiprocessing skips atexit.

    def join_world(self) -> None:
        """A process that took some trial steps alone, and has now made a process group, becomes a rank of that."""
        alone = self._launch is not None and self._launch.launcher is None and self.info.world_size == 1
        if alone and self._supervisor is not None and torch.distributed.get_world_size() > 1:
            self._supervisor.stop()
            left = self.slot.live
            self.slot.withdraw()  # So that its old agent never sees the new rank.
            self.joined = False
            self.join()
            left[Live.ENDING] = FINISHED
        self.join()

    def describe(self, **changes: Any) -> None:
        self.info = replace(self.info, **changes)
        if self._launch is not None:
            self.slot.write_info(SlotInfo(self._launch, self.info, self._exits.exit_notice))

    def admit(self, blind_spot: BlindSpot) -> None:
        if blind_spot not in self.info.blind_spots:
            self.describe(blind_spots=(*self.info.blind_spots, blind_spot))

    def say_once(self, event: str, message: str) -> None:
        """Say a line once on this node, however many ranks have the same to say."""
        if event not in self._said and (self._folder is None or self._folder.is_first(event)):
            say(message)
        self._said.add(event)

    def note_device(self, tensor: torch.Tensor) -> None:
        """This tensor is part of the training."""
        if self._gpu is None:
            self._gpu = cuda.index_of(tensor)
            self._saw_tensor = True
        self.seeks_device = False

    def _do_chores(self) -> None:
        self.hook_new_modules()
        if self.info.device is None:  # The first step has just ended.
            self.describe(role=self.topology.role(self.info.world_size), shards=self.topology.shards, blind_spots=())
        if self.timeline.clock.device is None:
            self.seeks_device = True
            if self._gpu is None and not self._saw_tensor:
                self._gpu = cuda.index_in_use()
            if self._gpu is not None:
                clock = self.timeline.clock
                self.describe(device=f"cuda:{self._gpu}", gpu_uuid=cuda.uuid(self._gpu))
                clock.device = DeviceClock(self._gpu, self.slot, clock.seconds, self.timeline.steps)
            elif self.info.device is None:
                self.describe(device="cpu")
        if self._survey.has_changed(self._gpu):
            self.describe(setup=self._survey.setup)

    def _report_fault(self, name: str, error: Exception) -> None:
        self.say_once(
            f"fault-{name}",
            f"turned off the {name} hook on rank {self.info.rank} ({type(error).__name__}: {error}). Training goes on.",
        )
        # The hook may have left a phase half begun.
        self.slot.live[Live.OPERATION] = 0
        self.timeline.abandon_phase()
        if name != "housekeeping":
            self._housekeeping.guarded(lambda: self.describe(broken_hooks=(*self.info.broken_hooks, name)))()

    def _close(self) -> None:
        if self._supervisor is None or self.slot.live[Live.ENDING]:
            return
        self._supervisor.stop()
        failed = self._exits.has_failed()
        try:
            self.timeline.close()
            self.checks.close()
            self.profiler.close(failed=failed)
        finally:
            self.slot.live[Live.ENDING] = FAILED if failed else FINISHED
            self._turn_off()

    def _turn_off(self) -> None:
        for hook in self.hooks:
            hook.on = False

    def _after_fork(self) -> None:
        if self.joined:
            if self._supervisor is not None:
                self._housekeeping.guarded(self._supervisor.admit_agent)()  # A loader worker doesn't inherit that.
            self._turn_off()
            self.armed = False
            self._parents_timeline = self.timeline  # Freeing its CUDA events in a forked child would be an error.
            self.slot.unshare()
            self._exits.reset()
            self._reset()
