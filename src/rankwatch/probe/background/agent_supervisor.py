"""Starts the node's agent, and restarts it if it dies. Every rank does this, and a file lock lets only one succeed.

It owns the probe's background thread, which also runs the hooks' background tasks.
"""

import ctypes
import os
import signal
import subprocess
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress

from rankwatch.base.helpers import helper_environment, module_command
from rankwatch.base.node_folder import NodeFolder
from rankwatch.base.text import say
from rankwatch.probe.guard import Hook, is_in_handler
from rankwatch.schema.signals import stop_signals_blocked

CHECK_EVERY_SECONDS = 0.5  # Soon enough to answer the agent, and too seldom to compete with training for the GIL.
START_WITHIN_SECONDS = 30.0  # Python can start this slowly from a cold network file system.
STOP_WITHIN_SECONDS = 1.0  # The thread's round takes a millisecond or so, unless the node is stuck.
RETRY_SECONDS = 2.0  # The pause after a failed start, as when the node is short of memory or of processes.
MAX_CRASHES = 3  # An agent that has raised this often will raise again. One that was killed is always restarted.

_PR_SET_PTRACER = 0x59616D61


class AgentSupervisor:
    def __init__(self, folder: NodeFolder, hook: Hook, tasks: Sequence[Callable[[], object]]) -> None:
        self._folder = folder
        self._tasks = tasks
        self._stopping = threading.Event()
        self._started_at = self._retry_at = 0.0
        self._start_lock: int | None = None
        self._agent_pid = self._admitted_pid = 0
        self._prctl = ctypes.PyDLL(None).prctl
        self._check()  # Here and not on the thread, so that even a job that ends at once has an agent.
        self._thread = threading.Thread(target=hook.guarded(self._run), name="rankwatch-keeper", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """End the thread, and wait for it. If Python exits while a daemon thread is in torch's C++, it aborts."""
        self._stopping.set()
        self._thread.join(STOP_WITHIN_SECONDS)

    def admit_agent(self) -> None:
        """Where Yama lets only ancestors read a process, let the agent's py-spy read this one too."""
        if self._agent_pid:
            self._prctl(_PR_SET_PTRACER, ctypes.c_ulong(self._agent_pid), 0, 0, 0)

    def _run(self) -> None:
        try:
            while not self._stopping.wait(CHECK_EVERY_SECONDS):
                for task in self._tasks:
                    task()
                self._check()
                self._admit_if_denied()
        finally:
            self._release()  # Otherwise no other rank could start an agent.

    def _admit_if_denied(self) -> None:
        """Admit the agent only if it has found that it can't read this process.

        Yama keeps one tracer for a process. Open MPI and UCX admit every process, so that ranks can read each other's
        memory, and naming the agent would take that away.
        """
        self._agent_pid = int(self._folder.read("agent-pid") or 0)
        denied_pid = int(self._folder.read(f"{os.getpid()}.denied") or 0)
        if denied_pid == self._agent_pid != self._admitted_pid:
            self._admitted_pid = denied_pid
            self.admit_agent()

    def _check(self) -> None:
        folder = self._folder
        running = folder.is_locked("agent")
        if self._start_lock is not None:
            # The agent removes the file `starting` once it holds its lock.
            if folder.read("starting") is not None and time.monotonic() - self._started_at < START_WITHIN_SECONDS:
                return
            self._release()
        if running or time.monotonic() < self._retry_at or len(folder.read("crashes") or b"") >= MAX_CRASHES:
            return
        self._start_lock = folder.lock("start")
        if self._start_lock is not None:
            self._started_at = time.monotonic()
            try:
                if not folder.is_locked("agent"):
                    self._start()
            except Exception as error:
                self._give_up_start(error)

    def _give_up_start(self, error: Exception) -> None:
        with suppress(OSError):
            (self._folder.path / "starting").unlink()
        self._release()
        if is_in_handler(traceback.walk_tb(error.__traceback__), signal.valid_signals()):
            raise error  # The script's own signal handler raised it.
        if not self._retry_at and self._folder.is_first("start-failed"):
            say(f"can't start the agent ({type(error).__name__}: {error}). Training goes on, and it is tried again.")
        self._retry_at = time.monotonic() + RETRY_SECONDS

    def _release(self) -> None:
        if self._start_lock is not None:
            os.close(self._start_lock)
            self._start_lock = None

    def _start(self) -> None:
        self._folder.write("starting", b"")
        # The shell exits at once, so the agent is no child of the rank. Its own session keeps it out of the
        # process group that torchrun ends. Some shells unblock signals, so this one ignores them as well.
        script = 'trap "" TERM INT HUP USR1 USR2; "$@" &'
        with stop_signals_blocked():
            shell = subprocess.Popen(
                ["/bin/sh", "-c", script, "sh", *module_command("rankwatch.agent", str(self._folder.path))],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                cwd="/",
                env=helper_environment(),
                start_new_session=True,
            )
        if shell.wait():
            raise OSError(f"the shell ended with status {shell.returncode}")
