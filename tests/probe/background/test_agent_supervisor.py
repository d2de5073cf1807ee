import os
import signal
import subprocess
import sys
import threading

import pytest
from support.jobs import wait_for

from rankwatch.base.node_folder import NodeFolder
from rankwatch.probe.background import agent_supervisor
from rankwatch.probe.guard import Hook
from rankwatch.schema.ending import STOP_SIGNALS

# In the agent's place. It signals itself before it could have set any handler.
STAND_IN = f"""
import os, pathlib, sys
for number in {tuple(map(int, STOP_SIGNALS))}:
    os.kill(os.getpid(), number)
pathlib.Path(sys.argv[1], "started").touch()
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(
        agent_supervisor, "module_command", lambda _module, path: [sys.executable, "-c", STAND_IN, path]
    )
    return NodeFolder(tmp_path)


def keep_until_started(folder):
    faults = []
    own = agent_supervisor.AgentSupervisor(folder, Hook("keeper", lambda _name, error: faults.append(error)), ())
    try:
        wait_for(lambda: faults or folder.read("started") is not None, "the agent")
    finally:
        own.stop()
    assert not faults


def test_an_agent_survives_signals_in_its_first_moments_and_the_rank_keeps_its_own(folder):
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    keep_until_started(folder)
    assert signal.pthread_sigmask(signal.SIG_BLOCK, ()) == blocked


def test_a_failed_fork_frees_the_lock_and_is_tried_again(folder, monkeypatch, capfd):
    popen, lock = (
        subprocess.Popen,
        "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)",
    )

    def fail(*_arguments, **_options):
        raise BlockingIOError(11, "Resource temporarily unavailable")

    monkeypatch.setattr(subprocess, "Popen", fail)
    own = agent_supervisor.AgentSupervisor(folder, Hook("keeper", lambda *_: None), ())
    try:
        # Only another process can tell whether the lock is free.
        wait_for(lambda: popen([sys.executable, "-c", lock, folder.path / "start.lock"]).wait() == 0, "the lock")
        monkeypatch.setattr(subprocess, "Popen", popen)
        wait_for(lambda: folder.read("started") is not None, "the agent")
    finally:
        own.stop()
    assert capfd.readouterr().err.count("can't start the agent") == 1


def test_the_tracer_is_replaced_only_for_an_agent_that_was_denied(folder):
    own = agent_supervisor.AgentSupervisor(folder, Hook("keeper", lambda *_: None), ())
    own.stop()
    admitted = []
    own._prctl = lambda _option, pid, *_: admitted.append(pid.value)
    for agent, denied in ((11, None), (12, 12), (12, 12), (13, 12)):
        folder.write("agent-pid", b"%d" % agent)
        if denied:
            folder.write(f"{os.getpid()}.denied", b"%d" % denied)
        own._admit_if_denied()
    assert admitted == [12]


def test_stopping_waits_for_a_task_that_is_under_way(folder):
    began, ended = threading.Event(), threading.Event()

    def task():
        began.set()
        own._stopping.wait(10)
        ended.set()

    own = agent_supervisor.AgentSupervisor(folder, Hook("keeper", lambda *_: None), (task,))
    wait_for(began.is_set, "the task")
    own.stop()
    assert ended.is_set()
