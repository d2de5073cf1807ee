"""Answers the agent's stack requests from a thread of the rank, while the training thread is stuck."""

import faulthandler
import json
import os
import pickle
import signal
import sys
import threading
import traceback
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import torch

from rankwatch.base.node_folder import NodeFolder
from rankwatch.base.text import encodable
from rankwatch.probe import cuda
from rankwatch.probe.background import failures
from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook
from rankwatch.schema.flight import HOOKED_BACKENDS, Flight, read_flight
from rankwatch.schema.rank import BlindSpot
from rankwatch.schema.stack_request import (
    MAX_FRAMES,
    MAX_THREADS,
    STACK_REQUEST_FILE,
    STACK_SIGNAL,
    SelfReport,
    Stack,
    StackRequest,
)

THREAD = "rankwatch-witness"
# The functions that dump each Flight Recorder, with their arguments: NCCL's, gloo's, and those of the newer backends.
_RECORDERS: tuple[tuple[str, dict[str, str]], ...] = (
    ("_dump_nccl_trace", {}),
    ("_dump_fr_trace", {}),
    *(("_dump_fr_trace", {"backend": backend}) for backend in HOOKED_BACKENDS),
)


class StackResponder:
    def __init__(self, context: HookContext, folder: NodeFolder, hook: Hook) -> None:
        self._context, self._folder, self._hook = context, folder, hook
        self._asked = folder.read(STACK_REQUEST_FILE)
        self._thread: threading.Thread | None = None
        self._find_dead_thread = context.new_hook("dead_threads").guarded(context.dead_threads.explain)
        hook.guarded(self._register_signal)()

    def listen(self) -> None:
        """Answer the agent's stack request, if there is a new one."""
        if (asked := self._folder.read(STACK_REQUEST_FILE)) is None or asked == self._asked:
            return
        self._asked, stack_request = asked, StackRequest(**json.loads(asked))
        timeline = self._context.timeline
        error = _exception_of(timeline.thread)
        self_report = SelfReport(
            id=stack_request.id,
            is_whole=not stack_request.hung,
            stacks=_stacks(),
            out_of_data=timeline.exhausted_after == timeline.steps,
            handling=failures.describe(error) if isinstance(error, Exception) else None,
            dead_thread=self._find_dead_thread(timeline.thread, timeline.steps) if stack_request.hung else None,
        )
        self._write_answer(self_report)
        # A query to the device can block forever, so it runs on a separate thread.
        if stack_request.hung and not (self._thread and self._thread.is_alive()):
            add_device = self._hook.guarded(self._add_device)
            self._thread = threading.Thread(target=add_device, args=(self_report,), name=THREAD, daemon=True)
            self._thread.start()

    def _register_signal(self) -> None:
        """Let the agent get a stack by sending a signal, for when py-spy is denied and the GIL is held.

        The agent sends the signal only if the file exists.
        """
        if signal.getsignal(STACK_SIGNAL) == signal.SIG_DFL:
            file = os.open(self._folder.path / f"{os.getpid()}.stack", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            faulthandler.register(STACK_SIGNAL, file, all_threads=False)  # Reading other threads can segfault.

    def _add_device(self, self_report: SelfReport) -> None:
        """Answer again, adding the flight recorder's collectives and whether the GPU is waiting for other ranks."""
        device = self._context.timeline.clock.device
        flight = device_waits = None
        with suppress(RuntimeError):  # A device that has faulted refuses every call.
            cuda.select_on_this_thread(self._context.gpu)
            flight = self._flight()
            device_waits = device.is_waiting(self._context.timeline.clock.bucket) if device else None
        if device_waits is False and BlindSpot.KERNEL_WAITS in self._context.info.blind_spots:
            device_waits = True  # A kernel that seems stuck is most likely waiting for another rank.
        self._write_answer(replace(self_report, is_whole=True, flight=flight, device_waits=device_waits))

    def _flight(self) -> Flight | None:
        c10d = getattr(torch._C, "_distributed_c10d", None)
        entries: list[dict[str, Any]] = []
        for name, arguments in _RECORDERS:
            if dump := getattr(c10d, name, None):
                with suppress(TypeError):  # This release of torch has no `backend` argument.
                    entries += pickle.loads(dump(**arguments)).get("entries", ())
        entries.sort(key=lambda entry: entry["time_created_ns"])
        keys = {group.key.rpartition("@")[0]: group.key for group in self._context.info.groups}
        entries = [entry for entry in entries if entry["process_group"][0] in keys]
        return read_flight(entries, keys.__getitem__) if entries else None  # With none, the recorder is off.

    def _write_answer(self, self_report: SelfReport) -> None:
        with suppress(OSError):  # The folder is full, or the job has just ended.
            self._folder.write(f"{os.getpid()}.account", json.dumps(asdict(self_report)).encode())


def _stacks() -> tuple[Stack, ...]:
    frames = sys._current_frames()
    return tuple(
        Stack(
            encodable(thread.name),
            thread is threading.main_thread(),
            tuple(failures.frames_of(traceback.walk_stack(frames[thread.ident]))[:MAX_FRAMES]),
        )
        for thread in threading.enumerate()[:MAX_THREADS]
        if thread.ident in frames
    )


def _exception_of(thread: int) -> object:
    """The exception that a thread is handling, if any."""
    found: object = sys._current_exceptions().get(thread)
    return found[1] if isinstance(found, tuple) else found  # A triple before Python 3.12.
