"""What the probe offers its hooks.

To add a hook, put a module in `probe/hooks/` that defines `install(context, hook)`. The probe finds it by listing
the folder, and names the hook after the file:

    def install(context: HookContext, hook: Hook) -> None:
        def wrap_engine(deepspeed: ModuleType) -> None:
            hook.bracket(deepspeed.DeepSpeedEngine, "save_checkpoint", before, after)

        context.when_imported("deepspeed", hook, wrap_engine)
"""

import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from rankwatch.base.frames import Lines
from rankwatch.base.node_folder import NodeFolder
from rankwatch.base.text import say
from rankwatch.probe import cuda, native
from rankwatch.probe.background.dead_threads import DeadThreads
from rankwatch.probe.checks.checks import Checks
from rankwatch.probe.guard import Hook
from rankwatch.probe.identity.groups import Groups
from rankwatch.probe.identity.setup import Survey
from rankwatch.probe.identity.topology import Topology
from rankwatch.probe.imports import ImportWatcher
from rankwatch.probe.slot import SlotWriter
from rankwatch.probe.timing.device_clock import DeviceClock
from rankwatch.probe.timing.inputs import Inputs
from rankwatch.probe.timing.timeline import Timeline
from rankwatch.probe.traffic import Traffic
from rankwatch.schema.rank import BlindSpot, RankInfo
from rankwatch.schema.settings import Settings
from rankwatch.schema.slot import ExitNotice, Launch, Live, SlotInfo

if TYPE_CHECKING:
    from rankwatch.profiling.ranges import Ranges

MAX_DATA_LINES = 24  # Each holds a path, and the rank's description must fit in its slot.


def _ignore(*_arguments: object) -> None:
    return None


@dataclass
class ScriptCalls:
    """What `rankwatch.step`, `count`, `log` and `section` call. Each does nothing until its hook is installed."""

    step: Callable[[object, object], object] = _ignore
    count: Callable[[object, object], object] = _ignore
    log: Callable[[dict[str, object]], object] = _ignore
    enter_section: Callable[[object], object] = _ignore
    leave_section: Callable[[object], object] = _ignore


class HookContext(native.ContextFields):
    """The rank's state, shared by all hooks.

    A hook keeps the context, and reads `context.timeline`, `context.checks` or `context.info` anew in every call.
    A fork replaces everything that `reset` sets, and `info` is replaced whenever it changes.
    """

    def __init__(self, join: Callable[[], None], join_world: Callable[[], None], chores: Callable[[], None]) -> None:
        self.join = join  # Call once the process is known to be a rank. A second call does nothing.
        self.join_world = join_world  # Call once the script has made its default process group.
        self.close: Callable[[], object] = _ignore  # Call if training has ended and the process won't exit by itself.
        self._chores = chores
        self.settings = Settings()
        self.slot = SlotWriter()
        self.hooks: list[Hook] = []
        self.imports = ImportWatcher()
        self.dead_threads = DeadThreads()
        self.housekeeping = self.new_hook("housekeeping")  # Guards the probe's own work at a fault, a fork or exit.
        # A hook's `install` sets these, or adds to them.
        self.script_calls = ScriptCalls()
        self.has_failed: Callable[[], bool] = lambda: False  # Asked at exit.
        self.script_name: Callable[[], str | None] = _ignore  # The user's script, if this process doesn't run it.
        self.launch_folder: Path | None = None  # Where the job was launched, if not in the working directory.
        self.ends_by_kill = False  # Whether its framework kills this process once it is no longer needed.
        self.on_join: list[Callable[[NodeFolder], object]] = []
        self.on_optimizer: list[Callable[[Any], object]] = []  # Called with each optimizer as it first steps.
        self.chores: list[Callable[[], object]] = []  # Called on the training thread after a step, if it is time to.
        self.light_chores: list[Callable[[], object]] = []  # The same, and also after some routine steps.
        self.on_fork: list[Callable[[], object]] = []  # Called in the forked child of a rank, after `reset`.
        self.on_close: list[Callable[[bool], object]] = []  # Called at exit, with whether the rank has failed.
        self.background_tasks: list[Callable[[], object]] = []  # Called about twice a second, on the probe's thread.
        self.on_section: list[Callable[[object], object]] = []  # Called with its name, before a section begins.
        self.on_device_clock: list[Callable[[DeviceClock], object]] = []  # Called as the GPU's clock takes over.
        # Each gives the number of the next step that a hook must see. Those before it may skip it: see `routine.py`.
        self.full_steps: list[Callable[[], float]] = []
        # The section hook and the profiler hook tell each other these.
        self.open_sections: Callable[[], list[str]] = list  # Their names, outermost first.
        self.profile_ranges: Ranges | None = None  # Set while a profile is being taken.
        self.reset()

    def reset(self) -> None:
        """Start as a process that isn't yet known to be a rank."""
        self.joined = False
        self.launch: Launch | None = None
        self.folder: NodeFolder | None = None
        self.exit_notice: ExitNotice | None = None
        self.gpu: int | None = None
        self.seeks_device = True  # Whether the backward hook should pass the next loss to `note_device`.
        self.saw_tensor = False  # Whether `note_device` has been called.
        self.survey = Survey()
        interactive = hasattr(sys, "ps1") or "ipykernel" in sys.modules
        self.info = RankInfo(rank=0, world_size=1, interactive=interactive, setup=self.survey.setup)
        self.timeline = Timeline(self.slot, self._chores)
        self.inputs = Inputs(self.timeline)
        self.checks = Checks(self.timeline, lambda: self.info, self.new_hook("checks"))
        self.traffic = Traffic(self.timeline)
        self.topology = Topology()
        self.groups = Groups(self.slot, lambda groups: self.update_info(groups=groups))
        self._said: set[str] = set()

    def new_hook(self, name: str) -> Hook:
        """A guard for a part that should fail on its own. If it does, `not_measuring` shows this name."""
        self.hooks.append(Hook(name, self._report_fault))
        return self.hooks[-1]

    def when_imported(self, name: str, hook: Hook, wrap: Callable[[Any], object]) -> None:
        """Call `wrap(module)` under the hook's guard: at once if the module is imported, or else as soon as it is.

        The module is never imported from here. That could take seconds, and most jobs don't use it.
        """
        self.imports.watch(name, hook.guarded(wrap))

    def update_info(self, **changes: Any) -> None:
        """Change fields of `info`, and write it to the slot with the exit notice, for the agent to read."""
        self.info = replace(self.info, **changes)
        if self.launch is not None:
            self.slot.write_info(SlotInfo(self.launch, self.info, self.exit_notice))

    def see_training_thread(self, name: str) -> None:
        """Name the thread whose stack the agent should read, before its first step shows it."""
        self.update_info(loop=replace(self.info.loop, thread=name))

    def report_blind_spot(self, blind_spot: BlindSpot) -> None:
        """Tell the hub that the script does something that the probe can't measure."""
        if blind_spot not in self.info.blind_spots:
            self.update_info(blind_spots=(*self.info.blind_spots, blind_spot))

    def report_data_lines(self, added: Iterable[Lines], removed: Iterable[Lines] = ()) -> None:
        """Tell the agent which statements make the batches, so that it can tell the phase of a sampled stack."""
        loop = self.info.loop
        lines = tuple(sorted(set(loop.data_lines).difference(removed).union(added)))[:MAX_DATA_LINES]
        if lines != loop.data_lines:
            self.update_info(loop=replace(loop, data_lines=lines))

    def update_reducing_groups(self) -> None:
        """Write the sequence numbers of the groups on which DDP has just launched its reductions, from C++."""
        for gradients in self.traffic.expected:
            if (group := gradients.group()) is not None:
                self.groups.update(group)
        if self.groups.has_news:
            self.groups.discover()

    def say_once(self, event: str, message: str) -> None:
        """Print a line once on this node, however many ranks report the same `event`."""
        if event not in self._said and (self.folder is None or self.folder.is_first(event)):
            say(message)
        self._said.add(event)

    def note_device(self, tensor: torch.Tensor) -> None:
        """Learn which GPU the rank trains on, if any, from a loss or a parameter."""
        if self.gpu is None:
            self.gpu = cuda.index_of(tensor)
            self.saw_tensor = True
        self.seeks_device = False

    def _report_fault(self, name: str, error: Exception) -> None:
        self.say_once(
            f"fault-{name}",
            f"turned off the {name} hook on rank {self.info.rank} ({type(error).__name__}: {error}). Training goes on.",
        )
        if self.timeline.is_training_flow():  # The hook may have begun a phase or a wait that it will never end.
            self.slot.live[Live.OPERATION] = 0
            self.timeline.abandon_phase()
        self.timeline.is_routine = False
        if name != self.housekeeping.name:
            self.housekeeping.guarded(lambda: self.update_info(broken_hooks=(*self.info.broken_hooks, name)))()
