import numpy as np
import pytest
from support.reports import node
from support.simulator import Simulation

from rankwatch.schema.finding import Kind, State
from rankwatch.schema.phases import Phase
from rankwatch.schema.report import Link

EVERYONE = slice(None)


@pytest.mark.parametrize("ranks", [1, 2, 64])
@pytest.mark.parametrize(("share", "phase"), [(0.5, Phase.DATA), (0.18, Phase.BACKWARD)])
def test_everyone_slower_than_before(ranks, share, phase):
    finding = Simulation(1, ranks, 300, seconds=0.5).slow(EVERYONE, share, phase, start=90, stop=250).judge().only()
    assert (finding.kind, finding.ranks, finding.phase, finding.step) == (Kind.SLOWDOWN, (), phase, 91)
    assert finding.state is State.RESOLVED
    assert finding.slowdown_ratio == pytest.approx(1 + share / 1.1, rel=0.05)


def test_it_stays_open_after_its_past_has_left_the_window():
    assert Simulation(2, 2, 800, seconds=0.2).slow(EVERYONE, 0.5, start=60).judge().only().state is State.OPEN


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        ({"speed_bytes_per_second": 12.5e9}, "100 Gb/s, and others at 400"),
        ({"recent_errors": 900}, "900 errors"),
        ({}, None),
    ],
)
def test_where_only_waiting_grew_it_is_the_network(odd, words):
    simulation = Simulation(3, 4, 150, seconds=0.5)
    simulation.network[80:] += 0.3
    healthy = {"name": "mlx5_0/1", "speed_bytes_per_second": 50e9, "recent_errors": 1}
    nodes = [node(name=f"node-{n}", links=(Link(**healthy | (odd if n == 2 else {})),)) for n in range(3)]
    finding = simulation.judge(nodes).only()
    assert (finding.kind, finding.cause, finding.phase) == (Kind.SLOWDOWN, "network", Phase.WAIT)
    assert finding.nodes == (("node-2",) if odd else ())
    assert not odd or words in dict(finding.details)["link"]


@pytest.mark.parametrize(
    ("factor", "tokens"),
    [
        (np.linspace(1, 1.6, 400), False),
        (np.repeat([1.0, 3, 1], [200, 5, 195]), False),
    ],
    ids=["a drift", "a spike"],
)
def test_innocent_rises(factor, tokens):
    assert Simulation(4, 4, 400, seconds=0.3).scale_work(factor, tokens).judge().findings == []
