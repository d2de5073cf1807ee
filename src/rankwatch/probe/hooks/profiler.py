"""Starts and stops the profiles that `profile_schedule.py` asks for, and gives way to forks and the script's profiler.

A window is one run of `torch.profiler`, and it starts and stops at the end of a step.
Between windows nothing here runs on the training thread: the timeline only compares its step with `wake_at`.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from threading import Thread, get_ident
from time import monotonic
from typing import TYPE_CHECKING

import torch
from torch.autograd import profiler as torch_profiler

from rankwatch.base.node_folder import NodeFolder
from rankwatch.probe import cuda
from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook
from rankwatch.probe.profile_schedule import ProfileSchedule
from rankwatch.probe.timing.timeline import NEVER, Resume
from rankwatch.profiling.capture_files import CaptureFiles
from rankwatch.schema.phases import OPERATIONS
from rankwatch.schema.profile import ORDER_FILE, SETTLING_STEPS, WARM_UP_STEPS, Capture, ProfileOrder, RowKind
from rankwatch.schema.slot import Live

if TYPE_CHECKING:
    from rankwatch.profiling.recording import Recording
    from rankwatch.profiling.window import Window

MAX_RANGES = 25_000  # With their operators, about a million events, which take ten seconds to save.
MAX_BUSY_SECONDS = 120.0  # Starting the profiler or reading its events may take this long before it counts as a hang.
MAX_FORKS = 2  # How often a window is begun again when a fork stops it before its first whole step.
REMEMBERED_WINDOWS = 64  # More than fit between two of the agent's reports.


def install(context: HookContext, hook: Hook) -> None:
    profiler = _Profiler(context, hook)
    context.on_join.append(profiler.start)
    context.on_close.append(profiler.close)
    context.background_tasks.append(hook.guarded(profiler.poll))
    profiler.hook_torch()


class _Profiler:
    def __init__(self, context: HookContext, hook: Hook) -> None:
        self._context = context
        self._hook, self._layers = hook, context.new_hook("layers")
        self.window: Window | None = None
        self._schedule = ProfileSchedule(context)
        self._folder: NodeFolder | None = None
        self._forks = self._thread = self._first_step = 0
        self._files = CaptureFiles()
        self._stopper: Thread | None = None  # Stops torch's profiler and saves its events, while training goes on.
        self._busy_since: float | None = None  # Set while this class is calling torch's profiler.
        self._script_profiles = False  # Whether the script's own profiler is warming up or running.

    def start(self, folder: NodeFolder) -> None:
        """Begin to take orders and periodic profiles. It is called once the process is a rank."""
        self._folder, self._schedule.every_steps = folder, self._context.settings.profile_every
        self._context.timeline.on_wake = self._protected(self._at_step)
        self._schedule_wake()

    def poll(self) -> None:
        """On the background thread: look for the hub's order, and report progress while the profiler is busy.

        It sets `wake_at` on every call until the order is served, since the training thread may overwrite it.
        """
        self._files.reap()
        if (since := self._busy_since) is not None and (now := monotonic()) - since < MAX_BUSY_SECONDS:
            self._context.slot.live[Live.STEP_AT] = self._context.slot.live[Live.MARK_AT] = now
        if self._folder is not None and (text := self._folder.read(ORDER_FILE)) and self._schedule.receive(text):
            self._context.timeline.wake_at = 0

    def hook_torch(self) -> None:
        """Stop a window when the script starts its own profiler, or forks."""
        step_aside = self._protected(self._step_aside)
        for name in ("_prepare_profiler", "_enable_profiler"):
            self._hook.bracket(torch_profiler, name, lambda *_: None if self._busy_since else step_aside())
        self._hook.bracket(torch_profiler, "_disable_profiler", self._note_script_profiler_end)
        before_fork = self._protected(self._before_fork)

        def at_fork() -> None:
            if self._can_stop() or (self._is_stopping() and get_ident() == self._thread):
                before_fork()
            else:
                self._wait_for_stopper()

        os.register_at_fork(before=self._hook.guarded(at_fork))

    def _protected(self, function: Callable[[], object]) -> Callable[[], None]:
        """Wrap a function that drives the profiler, so that the profiler is stopped if it raises.

        Dynamo is off during the call, since a step can end inside compiled code.
        """

        def call() -> None:
            set_eval_frame = torch._C._dynamo.eval_frame.set_eval_frame
            callback = set_eval_frame(None)
            self._busy_since = monotonic()
            try:
                function()
            except BaseException:
                self._context.timeline.wake_at = NEVER
                self._stop(wait=False)
                self._wait_for_stopper()
                raise
            finally:
                self._busy_since = None
                set_eval_frame(callback)

        return self._hook.guarded(call)

    def close(self, failed: bool) -> None:
        """Stop the window at exit, since torch can crash if its profiler is still running.

        A failed rank saves no profile and doesn't wait for its GPU, which may hang.
        """
        if self._can_stop():
            self._protected(lambda: self._stop(wait=False) if failed else self._finish("the job ended"))()
        self._protected(self._wait_for_stopper)()
        if not failed:
            self._protected(self._files.wait)()

    def _at_step(self) -> None:
        timeline, window = self._context.timeline, self.window
        if window is None:
            if (order := self._schedule.take_due(timeline.steps)) is not None:
                self._open(order)
        elif get_ident() != self._thread:
            return
        elif self._script_profiles:
            self._finish("the script's own profiler started")
        elif not window.recording:
            window.start(timeline.steps, self._context.open_sections())
            self._watch_waits(window)
        else:
            window.end_step(timeline.steps)
            if window.steps == window.order.steps:
                self._finish_in_background(window, None)
        self._schedule_wake()

    def _schedule_wake(self) -> None:
        """Set the step at whose end the timeline next calls `_at_step`."""
        timeline = self._context.timeline
        timeline.wake_at = self._schedule.next_step(timeline.steps) if self.window is None else 0

    def _open(self, order: ProfileOrder) -> None:
        from rankwatch.profiling.window import Window  # Most jobs take no profile, and start sooner without it.

        self._wait_for_stopper()
        if self._script_profiles or torch.autograd._profiler_enabled():
            self._save(Capture(order=order, rank=self._context.info.rank, notes=("the script's own profiler is on",)))
            return
        timeline = self._context.timeline
        self._thread, self._first_step = get_ident(), timeline.steps + 1
        self._mark_profiled_steps(timeline.steps + WARM_UP_STEPS + order.steps)
        device = timeline.clock.device
        gpu = device.index if device is not None and torch.cuda.is_available() else None
        self.window = Window(order, gpu, self._layers.guarded, self._check_size)
        self._context.profile_ranges = self.window.ranges

    def _mark_profiled_steps(self, last_step: int) -> None:
        """Tell the hub which steps the profiler slows down, so that it doesn't judge the job's speed by them."""
        earlier = [steps for steps in self._context.info.profiled_steps if steps[0] != self._first_step]
        latest = self._first_step, last_step + SETTLING_STEPS
        self._context.update_info(profiled_steps=(*earlier, latest)[-REMEMBERED_WINDOWS:])

    def _watch_waits(self, window: Window) -> None:
        """Give waiting its own rows. Otherwise the ranks that wait for a straggler would seem to have slow layers."""
        timeline = self._context.timeline
        begin, end = timeline.begin_wait, timeline.end_wait
        enter, leave = self._layers.guarded(window.ranges.enter), self._layers.guarded(window.ranges.leave)

        def begin_wait(operation: int) -> Resume | None:
            resume = begin(operation)
            # A range must end on the thread that began it. On a GPU the wait for gradients begins on autograd's
            # thread, and it is the device that waits, so it gets no range.
            if resume is not None and (get_ident() == self._thread or OPERATIONS[operation] != "gradient reduction"):
                enter(RowKind.WAIT, f"(waiting in {OPERATIONS[operation]})")
            return resume

        def end_wait(resume: Resume) -> None:
            leave(RowKind.WAIT)
            end(resume)

        vars(timeline).update(begin_wait=begin_wait, end_wait=end_wait, begin_call=begin_wait, end_call=end_wait)

    def _check_size(self) -> None:
        """End a window that has grown too large, unless a backward pass is running."""
        window = self.window
        if window is None or len(window.ranges.all) <= MAX_RANGES:
            return
        if self._can_stop() and torch._C._current_graph_task_id() == -1:
            self._protected(lambda: self._cut_short(window))()

    def _cut_short(self, window: Window) -> None:
        limit = f"a window holds only {MAX_RANGES:,} calls of modules"
        if not window.steps:
            window.end_step(self._context.timeline.steps + 1)
            limit += ". This is only the start of that step"
        self._finish_in_background(window, limit)

    def _can_stop(self) -> bool:
        return self.window is not None and get_ident() == self._thread and not cuda.is_capturing()

    def _step_aside(self) -> None:
        """End the window because the script is starting its own profiler. Torch can run only one."""
        self._script_profiles = True
        self._wait_for_stopper()
        if self._can_stop():
            flag = torch_profiler._is_profiler_enabled
            self._finish("the script's own profiler started")
            vars(torch_profiler)["_is_profiler_enabled"] = flag  # `emit_nvtx` has set it already.

    def _note_script_profiler_end(self, _args: object, _kwargs: object) -> None:
        if self._busy_since is None:  # Otherwise it is this class that is stopping torch's profiler.
            self._script_profiles = False

    def _before_fork(self) -> None:
        """Stop recording. A loader's worker would inherit the running profiler, and fill its memory with events."""
        self._wait_for_stopper()  # The child would inherit the locks that it holds.
        if self.window is None or not self.window.recording:
            return
        if self.window.steps or self._forks == MAX_FORKS:
            self._finish("the process forked, as a loader does to start its workers")
        else:
            self._forks += 1
            self._schedule.repeat(self.window.order)
            self._stop()

    def _take_window(self) -> Window | None:
        """Undo what `_open` and `_watch_waits` set up, and return the window if there is one."""
        window, self.window = self.window, None
        self._context.profile_ranges = None
        if window is not None:
            for name in ("begin_wait", "end_wait", "begin_call", "end_call"):
                vars(self._context.timeline).pop(name, None)
        return window

    def _stop(self, *, wait: bool = True) -> Window | None:
        if (window := self._take_window()) is not None:
            window.stop(wait=wait)
            self._mark_profiled_steps(self._context.timeline.steps)
        return window

    def _finish(self, cut_by: str | None) -> None:
        """Stop the window and save its capture. `cut_by` is the reason, if it ends early."""
        if (window := self._stop()) is None:
            return
        self._forks = 0
        rank, notes = self._context.info.rank, _notes(window, cut_by)
        if window.steps:
            self._save(window.take_recording(rank, notes))
        else:
            self._save(Capture(order=window.order, rank=rank, notes=notes))

    def _finish_in_background(self, window: Window, cut_by: str | None) -> None:
        """Like `_finish`, but another thread does the slow part where that is possible."""
        if self._script_profiles or not window.can_detach:
            self._finish(cut_by)
            return
        finish = window.detach(self._context.info.rank, _notes(window, cut_by))
        self._take_window()
        self._forks = 0
        work = self._hook.guarded(lambda: self._save(finish()))
        stopper = Thread(target=work, name="rankwatch-profile", daemon=False)  # Torch must not be unloaded under it.
        try:
            stopper.start()
        except RuntimeError:  # The process can start no more threads.
            work()
        else:
            self._stopper = stopper
        self._mark_profiled_steps(self._context.timeline.steps)

    def _is_stopping(self) -> bool:
        return self._stopper is not None and self._stopper.is_alive()

    def _wait_for_stopper(self) -> None:
        if self._stopper is not None:
            self._stopper.join()

    def _save(self, profile: Capture | Recording) -> None:
        assert self._folder is not None
        try:
            self._files.save(self._folder, profile, self._context.timeline.steps)
        except OSError as error:
            self._context.say_once("no-capture", f"can't keep a profile in {self._folder.path} ({error.strerror}).")


def _notes(window: Window, cut_by: str | None) -> tuple[str, ...]:
    return (f"stopped after {window.steps} of {window.order.steps} steps, as {cut_by}",) if cut_by else ()
