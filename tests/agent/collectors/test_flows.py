import os
import socket

import pytest
from support.jobs import wait_for
from support.reports import rank, record

from rankwatch.agent.collectors import flows, netlink
from rankwatch.agent.collectors.netlink import Qdisc, TcpSocket

HERE, THERE = socket.inet_aton("10.0.0.1"), socket.inet_aton("10.0.0.2")


def test_the_kernels_counters_of_a_real_socket():
    def read(end):
        return next(each for each in netlink.tcp_sockets() if each.inode == os.fstat(end.fileno()).st_ino)

    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as sender:
        receiver, _ = server.accept()
        sender.sendall(bytes(1000))
        wait_for(lambda: read(sender).queued_bytes == 0, "the acknowledgement")
        sent, received = read(sender), read(receiver)
        receiver.close()
    assert netlink.address_text(sent.remote) == "127.0.0.1"
    assert (sent.acked_bytes, sent.segments - sent.retransmits, received.received_bytes) == (1001, 1, 1000)  # And SYN.
    assert 0 < sent.round_trip_seconds < 60
    assert "noqueue" in {each.kind for each in netlink.qdiscs()}  # The loopback interface's.


class Node:
    """The rank has sockets 1 and 2 to one peer, and 3 within its node. Socket 4 is another process's."""

    def __init__(self, monkeypatch, work_seconds=0.1):
        monkeypatch.setattr(flows, "open_files", lambda _: {fd: f"socket:[{fd}]" for fd in (1, 2, 3)})
        self.now = self.busy = self.reads = self.overlimits = 0
        self.watch = flows.FlowWatch(self.sockets, lambda: [Qdisc(2, "tbf", 0, 0, self.overlimits)])
        self.ranks = [rank(0, 2, [record(5, forward=work_seconds, wait=1.0)])]

    def sockets(self):
        self.reads += 1
        return [
            TcpSocket(
                inode,
                HERE,
                remote,
                7,
                self.busy * 10**6,
                0,
                self.busy * 100,
                self.busy,
                self.busy * share,
                0.01,
                0.002,
                0,
            )
            for inode, remote, share in ((1, THERE, 0.5), (2, THERE, 0.25), (3, HERE, 1), (4, THERE, 1))
        ]

    def run(self, seconds, sending=True, limited=False):
        for _ in range(seconds):
            self.now, self.busy, self.overlimits = self.now + 1, self.busy + sending, self.overlimits + limited
            reading = self.watch.latest(self.now, self.ranks)
        return reading


def test_a_flow_is_the_ranks_own_sockets_to_one_address(monkeypatch):
    node = Node(monkeypatch)
    reading = node.run(10)
    [flow] = reading.flows
    assert (reading.addresses, flow.address, reading.qdisc) == (("10.0.0.1",), "10.0.0.2", None)
    assert (flow.bytes_per_second, flow.sending_ratios) == ((2e6,) * 3, (0.5,) * 3)
    assert (flow.retransmits, flow.segments, flow.queued_bytes) == (18, 1800, 7)
    assert (flow.round_trip_seconds, flow.steady_round_trip_seconds) == (0.01, 0.008)
    assert node.run(3, limited=True).qdisc is None
    assert node.run(3, limited=True).qdisc == "tbf"


def test_with_long_steps_every_interval_has_a_burst(monkeypatch):
    node = Node(monkeypatch, work_seconds=10)
    for _ in range(8):
        node.run(4)
        reading = node.run(10, sending=False)
    assert reading.flows[0].sending_ratios == pytest.approx([0.5 * 4 / 14] * 3, rel=0.4)


def test_idle_sockets_are_read_less_often(monkeypatch):
    node = Node(monkeypatch)
    assert node.run(110, sending=False).flows == ()
    assert node.reads == 14
