"""A job on three hosts behind a switch, one of whose links is slow."""

import math
import time

import pytest
from support.bridge import switched_hosts
from support.jobs import script_path

from rankwatch.state.bandwidth import RECENT_SECONDS

WITHIN_SECONDS = 30
GRADIENT_BYTES = 4_000_000
RATE = 100e6 / 8  # That of `throttle`.


def start(jobs, hosts):
    first, *_ = [host.torchrun(jobs, len(hosts), script_path("networked")) for host in hosts]
    return first


def warnings(job):
    return [(f["kind"], f["nodes"], f["ranks"]) for f in job.findings() if f["severity"] != "info"]


def until_named(job, host, since):
    finding = job.until_finding(kind="slow_link", state="open", nodes=[host.node])
    print(f"{host.node} after {finding['opened_at'] - since:.1f} s: {finding['details']}")
    assert finding["opened_at"] - since < WITHIN_SECONDS
    return finding


def test_a_link_that_becomes_slow_on_the_way_out_and_then_the_hubs_on_the_way_in(jobs):
    with switched_hosts(3) as hosts:
        job = start(jobs, hosts)
        job.until_steps(70)
        assert warnings(job) == []

        hosts[1].throttle("egress")
        finding = until_named(job, hosts[1], time.time())
        # The finding can open while the bandwidth's window still has steps from before the throttle.
        job.until_steps(job.status()["steps"] + math.ceil(RECENT_SECONDS * RATE / GRADIENT_BYTES))
        metrics = job.metrics()
        assert metrics.get("bus_bandwidth_bytes_per_second", basis="measured") == pytest.approx(RATE, rel=0.25)
        in_steps = GRADIENT_BYTES * metrics.get("steps_total", rank=1)
        reduced = metrics.get("collective_bytes_total", rank=1, collective="all_reduce")
        assert reduced == pytest.approx(in_steps, abs=2 * GRADIENT_BYTES)
        hosts[1].mend()
        job.until_finding(id=finding["id"], state="resolved")

        hosts[0].throttle("ingress")
        until_named(job, hosts[0], time.time())
        assert warnings(job) == [("slow_link", ["node-1"], [1]), ("slow_link", ["node-0"], [0])]
        job.tell("end")
        assert job.finish().said("SLOW_LINK: the network of node-0 holds the others back")


def test_equally_slow_links_are_no_finding_until_one_is_slower(jobs):
    with switched_hosts(3) as hosts:
        for host in hosts:
            host.throttle("egress", "rate 200mbit burst 64kb latency 50ms")
        job = start(jobs, hosts)
        job.until_steps(35)
        assert warnings(job) == []
        hosts[2].throttle("ingress", "rate 30mbit burst 64kb latency 50ms")
        until_named(job, hosts[2], time.time())
        assert warnings(job) == [("slow_link", ["node-2"], [2])]


@pytest.mark.parametrize("harm", [{"delay_seconds": 0.03}, {"loss_ratio": 0.05}], ids=["delay", "loss"])
def test_a_link_that_is_bad_from_the_start(jobs, harm):
    with switched_hosts(3, bridge=False) as hosts:
        hosts[2].disturb("egress", **harm)
        job = start(jobs, hosts)
        job.until_steps(1)
        until_named(job, hosts[2], time.time())
        assert warnings(job) == [("slow_link", ["node-2"], [2])]
