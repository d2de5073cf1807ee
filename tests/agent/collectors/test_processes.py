import mmap
import os
import socket
import subprocess
import sys
from types import SimpleNamespace

from rankwatch.agent.collectors import processes, stacks
from rankwatch.agent.collectors.processes import ProcessWatch
from rankwatch.agent.collectors.traffic import moved_bytes

MB = 10**6
FORKS = """\
import os, sys
shared = b"x" * 200_000_000
for _ in range(2):
    if not os.fork():
        own = b"y" * 30_000_000
        os.write(1, b"ready\\n")
        sys.stdin.read()
        os._exit(0)
def wait():
    os.write(1, b"ready\\n"); sys.stdin.read()
wait()
"""


def test_workers_are_apart_and_shared_pages_count_once(tmp_path):
    script = tmp_path / "forks.py"
    script.write_text(FORKS)
    with subprocess.Popen([sys.executable, script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        for _ in range(3):
            process.stdout.readline()
        trainer, workers = ProcessWatch(process.pid).usage()
        where = stacks.users_frame(stacks.main_frames(stacks.dump(process.pid)))
    assert 200 * MB < trainer.memory_bytes < 230 * MB
    assert 60 * MB < workers.memory_bytes < 70 * MB
    assert str(where) == "wait, forks.py:10"


def test_a_mapped_file_that_is_read_is_resident_but_not_held(tmp_path):
    (tmp_path / "data").write_bytes(bytes(50 * MB))
    before, after = ProcessWatch(os.getpid()), ProcessWatch(os.getpid())
    with (tmp_path / "data").open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        resident = before.usage()[0].memory_bytes
        assert not any(data[:: mmap.PAGESIZE])
        assert after.usage()[0].memory_bytes - resident > 40 * MB
    assert after.held.trainer_bytes - before.held.trainer_bytes < 10 * MB


def test_a_wait_for_a_cpu_is_not_diluted_by_readings_from_before_a_gap(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(processes, "time", clock)
    monkeypatch.setattr(processes, "read_kernel_file", lambda _path: b"0 %d" % (max(now - 60, 0) * 0.5e9))
    watch, ratios = ProcessWatch(os.getpid()), {}
    for now in (0, 30, 60, 61, 62):
        ratios[now] = watch.usage()[0].starved_ratio
    assert ratios == {0: None, 30: 0, 60: 0, 61: 0.5, 62: 0.5}


def test_bytes_sent_on_a_socket_are_seen():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as sender:
        receiver, _ = server.accept()
        with receiver:
            sender.sendall(bytes(30_000))
            receiver.recv(30_000, socket.MSG_WAITALL)
            assert moved_bytes([os.getpid()])[f"socket {os.fstat(receiver.fileno()).st_ino}"] == 30_000
