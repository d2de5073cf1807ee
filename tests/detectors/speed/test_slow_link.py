"""Nodes in a ring, whose flows have the shape that gloo's have on a Linux bridge under `tc`."""

import random

import pytest
from support.reports import node, rank

from rankwatch.detectors.runner import DetectorRunner
from rankwatch.schema.finding import Severity
from rankwatch.schema.network import PARTS, Flow, NetworkReading
from rankwatch.schema.phases import Phase
from rankwatch.schema.report import Link, StepRecord
from rankwatch.schema.settings import Settings
from rankwatch.schema.slot import Column
from rankwatch.state.job import Job
from rankwatch.state.window import column

WORK_SECONDS, HEALTHY_SECONDS, BYTES = 0.2, 0.02, 10e6  # In a step.
READ_EVERY_SECONDS = 3


class Ring:
    """Each node has one rank, which sends the bulk to the next node and small messages to the one before."""

    def __init__(self, nodes, seed=0, **settings):
        self.nodes, self.random = nodes, random.Random(seed)
        self.job, self.runner = Job(Settings(**settings)), DetectorRunner()
        self.slow = {}  # By flow's sender: how many times as long it takes.
        self.far = set()  # Pairs of nodes with long round trips.
        self.lossy = set()  # Flows, as (sender, receiver).
        self.qdiscs, self.links, self.has_sockets, self.is_hidden = set(), {}, True, False
        self.delays_acks = False
        self.totals, self.now, self.history, self.readings = [0.0] * Column.SIZE, 0, [], {}

    def throttle(self, bad, way, factor=20):
        """`egress` and `ingress` queue packets, on the node and on the switch. The other ways leave no queue."""
        before, after = (bad - 1) % self.nodes, (bad + 1) % self.nodes
        for sender in {"egress": [bad], "loss out": [bad], "delay": [before, bad]}.get(way, [before]):
            self.slow[sender] = factor
        if way in ("egress", "ingress", "delay"):
            self.far |= {frozenset((bad, before)), frozenset((bad, after))}
        self.qdiscs |= {bad} if way == "egress" else set()
        lossy = {"loss out": [(bad, before), (bad, after)], "loss in": [(before, bad), (after, bad)]}
        self.lossy |= set((lossy | {"short queue": [(before, bad)]}).get(way, []))
        return self

    def mend(self):
        self.slow, self.far, self.lossy, self.qdiscs = {}, set(), set(), set()
        return self

    def run(self, seconds):
        for _ in range(seconds):
            self.now += 1
            transfer = HEALTHY_SECONDS * max(self.slow.values(), default=1)
            records = self._steps(transfer)
            self.history.append((dict(self.slow), WORK_SECONDS + transfer))
            if self.now % READ_EVERY_SECONDS == 0 and self.has_sockets:
                self.readings = {number: self._reading(number) for number in range(self.nodes)}
            for number in range(self.nodes):
                fields = {"network": self.readings.get(number), "links": self.links.get(number, ())}
                self.job.apply(node(rank(number, self.nodes, records), name=f"n{number}", **fields), self.now)
            self.job.advance(self.now)
            self.runner.judge(self.job, self.now)
        return self

    def warnings(self):
        found = [finding for finding in self.runner.findings.all if finding.severity is not Severity.INFO]
        return [(finding.kind.value, finding.nodes, finding.ranks, finding.state.value) for finding in found]

    def _steps(self, transfer):
        records, totals = [], self.totals
        while totals[Column.SECONDS] + WORK_SECONDS + transfer <= self.now or not records:
            wait = 0.0 if self.is_hidden else transfer
            for index, amount in (
                (Column.STEP, 1),
                (Column.TIMED_STEPS, 1),
                (Column.SECONDS, WORK_SECONDS + transfer),
                (column(Phase.BACKWARD), WORK_SECONDS + transfer - wait),
                (column(Phase.WAIT), wait),
            ):
                totals[index] += amount
            records.append(StepRecord(tuple(totals), (0.1,)))
        return records

    def _reading(self, number):
        parts = self.history[READ_EVERY_SECONDS - 1 :: READ_EVERY_SECONDS][-PARTS:]
        flows = []
        for peer, share in {(number - 1) % self.nodes: 1e-3, (number + 1) % self.nodes: 1.0}.items():
            noise = self.random.uniform(0.8, 1.2)
            flows.append(
                Flow(
                    address=f"10.0.0.{peer}",
                    bytes_per_second=tuple(share * BYTES / step for _, step in parts),
                    sending_ratios=tuple(noise * HEALTHY_SECONDS * slow.get(number, 1) / step for slow, step in parts),
                    round_trip_seconds=(0.02 if {number, peer} in self.far else 5e-4) * self.random.uniform(0.5, 1.5),
                    steady_round_trip_seconds=0.01 if {number, peer} in self.far and not self.delays_acks else 0.0,
                    segments=1000,
                    retransmits=50 if (number, peer) in self.lossy else self.random.randint(0, 2),
                    queued_bytes=10**6 if number in self.slow else 0,
                )
            )
        storage = Flow(
            address="10.9.9.9", bytes_per_second=(BYTES,) * 3, sending_ratios=(1.0,) * 3, round_trip_seconds=1
        )
        qdisc = "tbf" if number in self.qdiscs else None
        return NetworkReading(addresses=(f"10.0.0.{number}",), flows=(*flows, storage), qdisc=qdisc)


def named(number, state="open"):
    return "slow_link", (f"n{number}",), (number,), state


@pytest.mark.parametrize("way", ["egress", "ingress", "delay", "loss out", "loss in", "short queue"])
def test_the_node_is_named_alone_and_there_is_no_slowdown(way):
    for seed in range(2):
        chance = random.Random(f"{way} {seed}")
        ring = Ring(chance.randint(3, 5), seed).run(chance.randint(12, 17) if seed % 2 else 0)
        bad = chance.randrange(ring.nodes)
        assert ring.throttle(bad, way, chance.uniform(8, 30)).run(14).warnings() == [named(bad)], seed


def test_its_cost_and_its_end():
    ring = Ring(3).run(12).throttle(1, "egress").run(14)
    [finding] = ring.runner.findings.open
    assert finding.slowdown_ratio == pytest.approx(0.6 / 0.22, rel=0.3)
    assert "it sends to n2 at " in dict(finding.details)["link"]
    assert ring.mend().run(15).warnings() == [named(1, "resolved")]
    assert ring.runner.findings.all[0].summary == finding.summary


def test_the_receiver_is_not_named_while_its_reading_is_older_than_the_senders_fault():
    ring = Ring(3).run(9)
    healthy = ring.readings
    ring.throttle(1, "egress").qdiscs.clear()  # The limit is outside the node, as for a container.
    ring.has_sockets = False
    ring.run(9).readings = healthy | {1: ring._reading(1)}
    assert "slow_link" not in str(ring.run(3).warnings())
    ring.has_sockets = True
    assert ring.run(3).warnings()[-1] == named(1)


def test_two_bad_nodes_are_two_findings():
    ring = Ring(6).throttle(1, "egress").throttle(4, "ingress").run(12)
    assert sorted(ring.warnings()) == [named(1), named(4)]


def test_equally_slow_links_name_nobody():
    from_the_start, later = Ring(3), Ring(3).run(15)
    for ring in (from_the_start, later):
        for number in range(3):
            ring.throttle(number, "egress")
    assert from_the_start.run(20).warnings() == []
    assert later.run(20).warnings() == [("slowdown", (), (), "open")]


def test_a_slow_link_between_two_racks_is_a_slowdown_with_no_node():
    ring = Ring(6).run(15)
    ring.slow, ring.far = {2: 20, 5: 20}, {frozenset((2, 3)), frozenset((5, 0))}
    assert ring.run(20).warnings() == [("slowdown", (), (), "open")]


def test_a_burst_and_a_link_that_compute_hides_are_no_finding():
    assert Ring(3).run(12).throttle(1, "egress").run(3).mend().run(12).warnings() == []
    hidden = Ring(3).throttle(1, "egress")
    hidden.is_hidden = True
    assert hidden.run(15).warnings() == []


def test_a_receiver_that_delays_its_acknowledgements_is_no_slow_link():
    """The last message of a burst then stays in flight for up to 40 ms, as between the stages of a pipeline."""
    ring = Ring(4).throttle(1, "ingress", 5)
    ring.delays_acks = True
    assert ring.run(15).warnings() == []


def test_if_it_is_ignored_the_slowdown_is_reported():
    ring = Ring(3, ignore=("slow_link",)).run(15).throttle(1, "egress").run(10)
    assert ring.warnings() == [("slowdown", (), (), "open")]


def rails(count=4, rate=10e9, **last):
    healthy = {"speed_bytes_per_second": 50e9, "bytes_per_second": rate, "recent_errors": 1}
    idle = Link(name="eth0", speed_bytes_per_second=1e8, bytes_per_second=1e4, recent_errors=last.pop("idle_errors", 0))
    return *(Link(name=f"mlx5_{n}/1", **healthy | (last if n == count - 1 else {})) for n in range(count)), idle


@pytest.mark.parametrize(
    ("odd", "before", "words"),
    [
        (rails(speed_bytes_per_second=25e9), 0, "mlx5_3/1 runs at 200 Gb/s"),
        (rails(2, 20e9), 0, "its 2 links in use carry 800 Gb/s"),
        (rails(recent_errors=40), 15, "mlx5_3/1 had 40 errors"),
        (rails(recent_errors=5000), 0, "mlx5_3/1 had 5,000 errors"),
        (rails(recent_errors=40), 0, None),
        (rails(idle_errors=5000), 0, None),
        (rails(rate=1e8, speed_bytes_per_second=25e9), 0, None),
    ],
)
def test_infiniband_is_judged_by_its_counters(odd, before, words):
    ring = Ring(3)
    ring.has_sockets, ring.links = False, dict.fromkeys(range(3), rails())
    ring.run(before).throttle(2, "egress").links[2] = odd
    assert ring.run(12).warnings() == ([named(2)] if words else [])
    assert not words or words in dict(ring.runner.findings.open[0].details)["link"]
