import subprocess
import sys
import threading

from support.jobs import DEADLINE_SECONDS, wait_for

from rankwatch.base.node_folder import NodeFolder
from rankwatch.base.wake_pipe import WakeListener, open_waker


def test_the_hub_never_blocks_and_a_later_agent_is_woken(tmp_path):
    wake, woken = open_waker(NodeFolder(tmp_path)), threading.Event()
    for _ in range(100_000):  # More than a pipe holds.
        wake()
    WakeListener(NodeFolder(tmp_path), woken.set)
    assert woken.wait(DEADLINE_SECONDS)


def test_the_agent_is_woken_when_the_hub_dies_and_listens_to_the_next(tmp_path):
    woken = threading.Event()
    listener = WakeListener(NodeFolder(tmp_path), woken.set)
    pipe = wait_for(lambda: next(tmp_path.iterdir(), None), "the pipe")
    holds = "import os, sys; os.open(sys.argv[1], os.O_RDWR); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-Sc", holds, pipe], stdin=subprocess.PIPE) as hub:
        wait_for(lambda: listener.is_connected, "the hub")
        assert not woken.is_set()
        hub.kill()
    assert woken.wait(DEADLINE_SECONDS) and not listener.is_connected
    open_waker(NodeFolder(tmp_path))
    wait_for(lambda: listener.is_connected, "the next hub")


def test_there_is_no_waker_without_a_folder(tmp_path):
    assert open_waker(NodeFolder(tmp_path / "gone")) is None
