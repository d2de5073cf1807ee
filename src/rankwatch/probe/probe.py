"""The probe's life in a process: it installs the hooks, joins the job once the process is a rank, and closes."""

import atexit
import multiprocessing.util
import os
from dataclasses import replace
from pathlib import Path

import torch

from rankwatch.base.node_folder import SHARED_MEMORY
from rankwatch.base.plugins import modules_with
from rankwatch.base.text import say
from rankwatch.probe import cuda
from rankwatch.probe.background.agent_supervisor import AgentSupervisor
from rankwatch.probe.background.stack_responder import StackResponder
from rankwatch.probe.context import HookContext
from rankwatch.probe.dynamo import hide_from_dynamo
from rankwatch.probe.identity import launch
from rankwatch.probe.identity.loop import LoopFinder
from rankwatch.probe.routine import routine_of
from rankwatch.probe.timing.device_clock import DeviceClock
from rankwatch.schema.hub_files import HUB_PLAN
from rankwatch.schema.rank import MAX_RANKS, BlindSpot
from rankwatch.schema.settings import Settings, expand_home
from rankwatch.schema.slot import FAILED, FINISHED, Live


class Probe:
    """There is one in a process. In the forked child of a rank it is off, until `init()` is called there."""

    def __init__(self) -> None:
        self.armed = False
        self.init_wait_seconds = 0.0  # Above 0 while the settings are RANKWATCH_AUTO's, which `init()` may replace.
        self._supervisor: AgentSupervisor | None = None
        self._loop_finder = LoopFinder()
        context = self.context = HookContext(self._join, self._join_world, self._do_chores)
        self.hooks = context.hooks
        context.close = context.housekeeping.guarded(self._close)
        for module in modules_with("install", "rankwatch.probe.hooks"):
            hook = context.new_hook(module.__name__.rpartition(".")[2])
            hook.guarded(module.install)(context, hook)
        routine_of(context).install()
        compile_hook = context.new_hook("compile")
        compile_hook.guarded(hide_from_dynamo)()
        # The first profile imports this module, and with it the rest of the code that runs during a profile.
        context.when_imported("rankwatch.profiling.window", compile_hook, lambda _module: hide_from_dynamo())
        os.register_at_fork(after_in_child=self._after_fork)

    def arm(self, settings: Settings, init_wait_seconds: float = 0.0) -> None:
        """Turn the hooks on, and join the job at once if the process is already known to be a rank."""
        context = self.context
        self._configure(settings)
        self.armed, self.init_wait_seconds = True, init_wait_seconds
        for hook in self.hooks:
            hook.on = not hook.broken
        context.imports.start()
        if init_wait_seconds:  # The script may have built its model already.
            context.housekeeping.guarded(context.checks.built.search)()
        if launch.is_torchrun_worker() or (torch.distributed.is_available() and torch.distributed.is_initialized()):
            self._join()

    def replace_settings(self, settings: Settings) -> None:
        """Take the settings of the script's own `init()`, after RANKWATCH_AUTO has armed the probe."""
        context, before = self.context, self.context.settings
        self.init_wait_seconds = 0.0
        self._configure(settings)
        if context.launch is not None and context.folder is not None:
            if context.settings != before and context.folder.read(HUB_PLAN) is not None:
                problem = "init() came after RANKWATCH_AUTO had started the hub, which keeps its settings"
                context.say_once("late-init", f"{problem}. Call init() earlier, or use RANKWATCH_* variables.")
            context.launch = replace(context.launch, settings=context.settings, init_wait_seconds=0.0)
            context.update_info()
            for on_join in context.on_join:
                on_join(context.folder)
        if settings.disable:
            self._close()
            self._turn_off()

    def _configure(self, settings: Settings) -> None:
        context = self.context
        folder = (context.launch_folder or Path()) / expand_home(settings.dir)
        context.settings = replace(settings, dir=str(folder.absolute()))
        context.checks.configure(settings)

    def _join(self) -> None:
        """Share the slot and start the agent.

        Without torchrun this is called only at the first process group or step. The parent of `mp.spawn` and a
        spawned loader worker run `init()` too, and they are not ranks.
        """
        context = self.context
        if context.joined:
            return
        context.joined = True
        if torch.utils.data.get_worker_info() is not None:
            self._turn_off()
            return
        try:
            membership = launch.find_membership(context.settings)
            if membership.world_size > MAX_RANKS:
                if not membership.rank:
                    problem = f"{membership.world_size:,} ranks are over the limit of {MAX_RANKS:,}"
                    say(f"{problem}. Training goes on unwatched.")
                self._turn_off()
                return
            script = (None if membership.rank else context.script_name()) or membership.launch.script
            context.launch = replace(
                membership.launch,
                script=script,
                ends_by_kill=context.ends_by_kill,
                init_wait_seconds=self.init_wait_seconds,
            )
            context.update_info(rank=membership.rank, world_size=membership.world_size, one_node=membership.one_node)
            folder = context.folder = launch.open_folder(membership.key)
            context.slot.share(folder.slot(os.getpid()))
            stack_requests = context.new_hook("inquiries")
            listen = stack_requests.guarded(StackResponder(context, folder, stack_requests).listen)
            for on_join in context.on_join:
                on_join(folder)
            tasks = *context.background_tasks, listen
            self._supervisor = AgentSupervisor(folder, context.new_hook("keeper"), tasks)
        except OSError as error:
            where = f" in {context.folder.path.parent}" if context.folder else ""
            context.say_once("unwatched", f"can't set up{where} ({error}). Training goes on unwatched.")
            self._turn_off()
            if context.folder is not None and not context.folder.slots():
                context.folder.remove()
            return
        if (base := folder.path.parent) != SHARED_MEMORY:
            context.say_once("elsewhere", f"{SHARED_MEMORY} is full or unwritable, so the slots are in {base}.")
        atexit.register(context.close)
        multiprocessing.util.Finalize(None, context.close, exitpriority=0)  # A child of multiprocessing skips atexit.

    def _join_world(self) -> None:
        """Join as a rank of the new process group. A process that took trial steps alone first ends that job."""
        context = self.context
        alone = context.launch is not None and context.launch.launcher is None and context.info.world_size == 1
        if alone and self._supervisor is not None and torch.distributed.get_world_size() > 1:
            self._supervisor.stop()
            old_slot = context.slot.live
            context.slot.withdraw()  # So that the old job's agent never sees the new rank.
            context.joined = False
            self._join()
            old_slot[Live.ENDING] = FINISHED
        self._join()

    def _do_chores(self) -> None:
        """After a step: bring the rank's role, device and setup up to date, and start the GPU's clock if need be."""
        context = self.context
        clock, topology = context.timeline.clock, context.topology
        context.imports.poll()
        if context.info.device is None:  # The first step has just ended.
            spots = tuple(spot for spot in context.info.blind_spots if spot is not BlindSpot.NO_STEPS)
            context.update_info(role=topology.role(context.info.world_size), shards=topology.shards, blind_spots=spots)
        if (loop := self._loop_finder.look(context.info.loop, context.timeline.steps)) != context.info.loop:
            context.update_info(loop=loop)
        if clock.device is None:
            context.seeks_device = True
            if context.gpu is None and not context.saw_tensor:
                context.gpu = cuda.index_in_use()
            if context.gpu is not None:
                context.update_info(device=f"cuda:{context.gpu}", gpu_uuid=cuda.uuid(context.gpu))
                clock.device = DeviceClock(
                    context.gpu, context.slot, clock.seconds, context.timeline.steps, context.report_blind_spot
                )
                for on_device_clock in context.on_device_clock:
                    on_device_clock(clock.device)
            elif context.info.device is None:
                context.update_info(device="cpu")
        for chore in (*context.chores, *context.light_chores):
            chore()
        if context.survey.has_changed(context.gpu):
            context.update_info(setup=context.survey.setup)

    def _close(self) -> None:
        context = self.context
        if self._supervisor is None or context.slot.live[Live.ENDING]:
            return
        self._supervisor.stop()
        failed = context.has_failed()
        try:
            try:
                context.timeline.close()  # It raises on a GPU that has faulted, and a profile must still be stopped.
            finally:
                context.checks.close()
                for on_close in context.on_close:
                    on_close(failed)
        finally:
            context.slot.live[Live.ENDING] = FAILED if failed else FINISHED
            self._turn_off()

    def _turn_off(self) -> None:
        for hook in self.hooks:
            hook.on = False
        self.context.timeline.is_routine = False
        self.context.imports.stop()

    def _after_fork(self) -> None:
        """In the child of a rank: turn the hooks off, and stop writing to the parent's slot."""
        context = self.context
        if not context.joined:
            return
        if self._supervisor is not None:
            # A child doesn't inherit the agent's permission to read its stack, and a loader worker needs it.
            context.housekeeping.guarded(self._supervisor.admit_agent)()
        self._turn_off()
        self.armed, self._supervisor = False, None
        self._parents_timeline = context.timeline  # Freeing its CUDA events in a forked child would be an error.
        context.slot.unshare()
        context.reset()
        self._loop_finder = LoopFinder()
        for on_fork in context.on_fork:
            on_fork()
