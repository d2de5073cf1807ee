"""Real processes: a client that waits in one way or another, and a server that the test plays."""

import os
import socket
import subprocess
import sys
from contextlib import contextmanager

import pytest
from support.jobs import wait_for

from rankwatch.agent.collectors.blocking import Call, blocking_of
from rankwatch.agent.collectors.peers import PeerFinder, ProcessScan
from rankwatch.agent.collectors.work import Look, sign_of_work

WAITS = {
    "recv": ("s.recv(1)", Call.TRANSFER),
    "timeout": ("s.settimeout(600); s.recv(1)", Call.POLL),
    "select": ("select.select([s], [], [])", Call.POLL),
    "epoll": ("e = select.epoll(); e.register(s, select.EPOLLIN); e.poll()", Call.POLL),
    "thread": ("t = threading.Thread(target=s.recv, args=(1,)); t.start(); t.join()", Call.LOCK),
}


@contextmanager
def process(code, *ends):
    code = f"import os, select, socket, threading, time\nfds = {list(ends)}\nprint(flush=True)\n{code}"
    with subprocess.Popen([sys.executable, "-S", "-c", code], pass_fds=ends, stdout=subprocess.PIPE) as started:
        try:
            started.stdout.readline()
            yield started.pid
        finally:
            started.kill()


def connected(kind):
    if kind == "unix":
        return socket.socketpair()
    with socket.create_server(("127.0.0.1", 0)) as server:
        return socket.create_connection(server.getsockname()), server.accept()[0]


def peers(pid, call, ranks=()):
    wait_for(lambda: blocking_of(pid, pid).call is call, call)
    return PeerFinder(pid, ProcessScan()).find(blocking_of(pid, pid), ranks, polls=False, used=())


@pytest.mark.parametrize(("kind", "how"), [*(("tcp", how) for how in WAITS), ("unix", "recv")])
def test_the_far_end_of_the_awaited_socket_is_found_unless_it_is_a_rank(kind, how):
    code, call = WAITS[how]
    ours, theirs = connected(kind)
    with (
        ours,
        theirs,
        process("time.sleep(600)", theirs.fileno()) as server,
        process(f"s = socket.socket(fileno=fds[0]); {code}", ours.fileno()) as client,
    ):
        assert wait_for(lambda: peers(client, call), "the server") == {server}
        assert peers(client, call, ranks=[server]) == set()


def test_a_pipe_leads_to_its_writer_and_a_socket_that_is_only_open_leads_nowhere():
    (ours, theirs), (out, into) = connected("tcp"), os.pipe()
    with (
        ours,
        theirs,
        process("time.sleep(600)", theirs.fileno()),
        process("time.sleep(600)", into) as writer,
        process("os.read(fds[0], 1)", out, ours.fileno()) as client,
    ):
        assert peers(client, Call.TRANSFER) == {writer}
    os.close(out), os.close(into)


@pytest.mark.parametrize(
    ("code", "call"), [("os.read(fds[0], 1)", Call.TRANSFER), ("select.select(fds, [], [])", Call.POLL)]
)
def test_a_named_pipe_leads_to_its_writer(tmp_path, code, call):
    os.mkfifo(tmp_path / "answers")
    end = os.open(tmp_path / "answers", os.O_RDWR)
    with process("time.sleep(600)", end) as writer, process(code, end) as client:
        assert peers(client, call) == {writer}
    os.close(end)


def test_a_server_that_is_too_busy_to_accept_is_found():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        process("time.sleep(600)", listener.fileno()) as server,
        process(f"socket.create_connection({listener.getsockname()}).recv(1)") as client,
    ):
        assert wait_for(lambda: peers(client, Call.TRANSFER), "the server") == {server}


def test_a_server_that_is_polled_over_short_connections_is_found():
    serve = "s = socket.socket(fileno=fds[0])\nwhile True: s.accept()[0].close()"
    with socket.create_server(("127.0.0.1", 0)) as listener, process(serve, listener.fileno()) as server:
        poll = f"while True: socket.create_connection({listener.getsockname()}).recv(1); time.sleep(0.05)"
        with process(poll) as client:
            finder = PeerFinder(client, ProcessScan())
            wait_for(lambda: server in finder.find(blocking_of(client, client), (), polls=True, used=()), "the server")


def test_the_rest_of_a_sleep_is_read():
    with process("time.sleep(600)") as pid:
        assert 500 < wait_for(lambda: blocking_of(pid, pid).sleep_seconds, "the sleep") <= 600


@pytest.mark.parametrize(
    ("cpu_seconds", "works"), [((0, 2, 4), True), ((0, 0.4, 0.8), True), ((0, 0.04, 0.08), False), ((0, 2, 2), False)]
)
def test_a_server_counts_only_while_it_works(cpu_seconds, works):
    looks = [Look(at=2.0 * n, peer_cpu_seconds={7: 50 + seconds}) for n, seconds in enumerate(cpu_seconds)]
    assert sign_of_work(looks) == ("it waits for process 7, which is busy" if works else None)


@pytest.mark.parametrize(("rate", "sign"), [(2000, "an answer is streaming in"), (8, None)])
def test_tokens_are_work_and_a_keep_alive_is_not(rate, sign):
    assert sign_of_work([Look(at=at, reading="socket 5", moved={"socket 5": rate * at}) for at in (0, 2)]) == sign
