"""The rank's one thread. It starts the node's agent, and again if it dies. Any rank may; a lock picks one."""

import ctypes
import os
import subprocess
import threading
import time
from collections.abc import Callable, Sequence

from rankwatch.probe.guard import Hook
from rankwatch.schema.helpers import helper_environment, module_command
from rankwatch.schema.node_folder import NodeFolder

CHECK_EVERY_SECONDS = 0.5
START_WITHIN_SECONDS = 30.0  # Python can start this slowly from a cold network file system.
MAX_CRASHES = 3  # An agent that keeps raising won't mend. One that was killed is always restarted.

_PR_SET_PTRACER = 0x59616D61


class Keeper:
    def __init__(self, folder: NodeFolder, hook: Hook, chores: Sequence[Callable[[], object]]) -> None:
        self._folder = folder
        self._chores = chores
        self._stopping = threading.Event()
        self._started_at: float | None = None
        self._start_lock: int | None = None
        self._agent_pid = 0
        self._prctl = ctypes.PyDLL(None).prctl
        self._check()  # Here and not on the thread, so that even a job that ends at once has an agent.
        threading.Thread(target=hook.guarded(self._keep), name="rankwatch-keeper", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def admit_agent(self) -> None:
        """Where Yama lets only ancestors read a process, let the agent's py-spy read this one too."""
        if self._agent_pid:
            self._prctl(_PR_SET_PTRACER, ctypes.c_ulong(self._agent_pid), 0, 0, 0)

    def _keep(self) -> None:
        while not self._stopping.wait(CHECK_EVERY_SECONDS):
            for chore in self._chores:
                chore()
            self._check()
            if (pid := int(self._folder.read("agent-pid") or 0)) != self._agent_pid:
                self._agent_pid = pid
                self.admit_agent()

    def _check(self) -> None:
        folder = self._folder
        running = folder.is_locked("agent")
        if self._start_lock is not None and self._started_at is not None:
            # The agent removes the mark once it holds its lock.
            if folder.read("starting") is not None and time.monotonic() - self._started_at < START_WITHIN_SECONDS:
                return
            os.close(self._start_lock)
            self._start_lock = None
        if running or len(folder.read("crashes") or b"") >= MAX_CRASHES:
            return
        self._start_lock = folder.lock("start")
        if self._start_lock is not None:
            self._started_at = time.monotonic()
            if not folder.is_locked("agent"):
                self._start()

    def _start(self) -> None:
        self._folder.write("starting", b"")
        # The shell exits at once, so the agent is no child of the rank. Its own session keeps it out of the
        # process group that torchrun ends.
        subprocess.run(
            ["/bin/sh", "-c", '"$@" &', "sh", *module_command("rankwatch.agent", str(self._folder.path))],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            cwd="/",
            env=helper_environment(),
            start_new_session=True,
            check=False,
        )
