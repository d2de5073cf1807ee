"""Hosts as network namespaces, on two networks: `wire` for the launchers and the monitor, and `fabric` for gloo."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from support.jobs import need, script_path

_FETCH = """
import http.client, sys
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=5)
connection.request("GET", sys.argv[2])
sys.stdout.buffer.write(connection.getresponse().read())
"""


class Host:
    def __init__(self, name, number):
        self.name, self.number, self.address = name, number, f"10.77.0.{number + 1}"
        self.prefix = ["ip", "netns", "exec", name]

    def set_wire(self, state):
        ip(f"-n {self.name} link set wire {state}")

    def launch(self, jobs, *options, under=(), **env):
        command = [
            *self.prefix,
            *under,
            sys.executable,
            "-m",
            "torch.distributed.run",
            *options,
            script_path("steered"),
        ]
        return self.reach(jobs.start(command, GLOO_SOCKET_IFNAME="fabric", RANKWATCH_NODE=f"node-{self.number}", **env))

    def reach(self, job):
        """Makes the job's `get` ask from inside this host."""

        def get(route):
            command = [*self.prefix, sys.executable, "-S", "-c", _FETCH, str(job.port), route]
            return subprocess.run(command, capture_output=True, text=True).stdout

        job.get = get
        return job


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@contextmanager
def two_hosts():
    need("ip", "iproute2")
    hosts = [Host(f"rankwatch-{os.getpid()}-{number}", number) for number in (0, 1)]
    if subprocess.run(["ip", "netns", "add", hosts[0].name], capture_output=True).returncode:
        pytest.skip("needs root, to make network namespaces")
    try:
        ip(f"netns add {hosts[1].name}")
        for network, link in enumerate(("wire", "fabric")):
            ip(f"-n {hosts[0].name} link add {link} type veth peer name {link} netns {hosts[1].name}")
            for host in hosts:
                ip(f"-n {host.name} address add 10.77.{network}.{host.number + 1}/24 dev {link}")
                ip(f"-n {host.name} link set {link} up")
                ip(f"-n {host.name} link set lo up")
        yield hosts
    finally:
        for host in hosts:
            subprocess.run(["ip", "netns", "delete", host.name], check=False)
