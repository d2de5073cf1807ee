"""Hosts as network namespaces on one switch, whose links a test can slow down.

The switch is a bridge, on which `tc` limits a rate. Not every kernel has `netem`, so for delay and loss it is a process
that forwards packets between TUN devices.
"""

import fcntl
import heapq
import itertools
import multiprocessing
import os
import random
import select
import struct
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest

from support.hosts import Host, ip
from support.jobs import need

_TUNSETIFF, _IFF_TUN_NO_PI = 0x400454CA, 0x1001
_numbers = itertools.count()


class SwitchedHost(Host):
    def __init__(self, switch, number):
        super().__init__(f"{switch}-{number}", number)
        self.node = f"node-{number}"
        self._ends = {"egress": (self.name, "fabric"), "ingress": (switch, f"port{number}")}
        # For the forwarding process: the delay in seconds and the share of packets lost, out of the host and into it.
        self.harm = multiprocessing.RawArray("d", 4)

    def throttle(self, way, limit="rate 100mbit burst 64kb latency 50ms"):
        """Limits what the host sends (`egress`), on its own interface, or what it receives (`ingress`), on its port."""
        self._tc("replace", way, "tbf", *limit.split()).check_returncode()

    def disturb(self, way, delay_seconds=0.0, loss_ratio=0.0):
        at = 0 if way == "egress" else 2
        self.harm[at : at + 2] = [delay_seconds, loss_ratio]

    def mend(self):
        self.harm[:] = [0.0] * 4
        for way in self._ends:
            self._tc("delete", way)

    def torchrun(self, jobs, nodes, *arguments, ranks=1, port=29500, **env):
        place = f"--nnodes={nodes}", f"--node-rank={self.number}", "--master-addr=10.77.0.1", f"--master-port={port}"
        command = [*self.prefix, sys.executable, "-m", "torch.distributed.run", *place, f"--nproc-per-node={ranks}"]
        job = jobs.start([*command, *arguments], GLOO_SOCKET_IFNAME="fabric", RANKWATCH_NODE=self.node, **env)
        return self.reach(job)

    def _tc(self, verb, way, *arguments):
        namespace, device = self._ends[way]
        command = ["tc", "-n", namespace, "qdisc", verb, "dev", device, "root", *arguments]
        return subprocess.run(command, capture_output=True)


@contextmanager
def switched_hosts(count, *, bridge=True):
    need("tc", "iproute2")
    switch = f"rankwatch-{os.getpid()}-switch{next(_numbers)}"
    hosts = [SwitchedHost(switch, number) for number in range(count)]
    with ExitStack() as stack:
        for name in (switch, *(host.name for host in hosts)):
            if subprocess.run(["ip", "netns", "add", name], capture_output=True).returncode:
                pytest.skip("needs root, to make network namespaces")
            stack.callback(ip, f"netns delete {name}")
        if bridge:
            _join_by_bridge(switch, hosts)
        else:
            stack.enter_context(_joined_by_process(hosts))
        for host in hosts:
            ip(f"-n {host.name} address add {host.address}/24 dev fabric")
            ip(f"-n {host.name} link set fabric up")
            ip(f"-n {host.name} link set lo up")
        yield hosts


def _join_by_bridge(switch, hosts):
    ip(f"-n {switch} link add bridge0 up type bridge")
    for host in hosts:
        ip(f"-n {switch} link add port{host.number} up master bridge0 type veth peer name fabric netns {host.name}")


@contextmanager
def _joined_by_process(hosts):
    with ExitStack() as stack:
        ports = [stack.enter_context(_tun(host)) for host in hosts]
        process = multiprocessing.get_context("fork").Process(target=_forward, args=(ports, hosts), daemon=True)
        process.start()
        stack.callback(process.join)
        stack.callback(process.kill)
        yield


@contextmanager
def _tun(host):
    """A TUN device that is made here, and then moved to the host as `fabric`."""
    with open("/dev/net/tun", "r+b", buffering=0) as port:  # noqa: PTH123
        made = fcntl.ioctl(port, _TUNSETIFF, struct.pack("16sH22x", b"rankwatch%d", _IFF_TUN_NO_PI))
        name = made[:16].rstrip(b"\0").decode()
        ip(f"link set {name} netns {host.name}")
        ip(f"-n {host.name} link set {name} name fabric mtu 32000 txqueuelen 4000")
        yield port


def _forward(ports, hosts):
    chance, due, order = random.Random(0), [], itertools.count()
    while True:
        for port in select.select(ports, [], [], max(due[0][0] - time.monotonic(), 0) if due else None)[0]:
            packet = port.read(1 << 16)
            target = packet[19] - 1  # The last byte of an IPv4 destination.
            if packet[0] >> 4 == 4 and 0 <= target < len(hosts):
                out, into = hosts[ports.index(port)].harm, hosts[target].harm
                if chance.random() >= out[1] + into[3]:
                    heapq.heappush(due, (time.monotonic() + out[0] + into[2], next(order), target, packet))
        while due and due[0][0] <= time.monotonic():
            *_, target, packet = heapq.heappop(due)
            with suppress(OSError):  # The device is down.
                ports[target].write(packet)
