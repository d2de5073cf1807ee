import numpy as np
import pytest
from support.simulator import Simulation

from rankwatch.schema.finding import Kind, State
from rankwatch.schema.phases import Phase


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("sizes_show_it", [True, False])
@pytest.mark.parametrize("ranks", [2, 3, 64])
def test_uneven_batches_blame_no_rank(ranks, sizes_show_it, seed):
    simulation = Simulation(seed, ranks, 200, seconds=0.5)
    verdicts = simulation.scale_work(simulation.random.lognormal(0, 0.4, (ranks, 200)), sizes_show_it).judge()
    assert (verdicts.only().kind, verdicts.only().cause, verdicts.ever_named) == (
        Kind.IMBALANCE,
        "uneven_batches",
        set(),
    )


def test_collections_on_a_different_rank_each_step():
    simulation = Simulation(1, 32, 100, seconds=0.5)
    simulation.gc += 0.15 * (simulation.random.random((32, 100)) < 0.1)
    simulation.phases[Phase.FORWARD] += simulation.gc
    finding = simulation.judge().only()
    assert (finding.kind, finding.cause, finding.ranks) == (Kind.IMBALANCE, "gc", ())


def test_a_stage_that_was_always_heavy():
    finding = Simulation(2, 8, 100, seconds=0.5, stages=4).slow([6, 7], 0.6).judge().only()
    assert (finding.kind, finding.cause, finding.ranks) == (Kind.IMBALANCE, "pipeline_stage", (6, 7))


def test_it_resolves():
    simulation = Simulation(3, 8, 300, seconds=0.5)
    factor = np.where(np.arange(300) < 100, simulation.random.lognormal(0, 0.3, (8, 300)), 1)
    assert simulation.scale_work(factor).judge().only().state is State.RESOLVED


def with_rollouts(seed, ranks):
    simulation = Simulation(seed, ranks, 300, seconds=0.3)
    lengths = simulation.random.lognormal(0, 0.4, (ranks, 300))
    simulation.phases[Phase.GENERATE] += lengths
    return simulation.scale_work(lengths)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("ranks", [2, 8])
def test_rollouts_that_vary_are_no_warning(ranks, seed):
    verdicts = with_rollouts(seed, ranks).judge()
    assert (verdicts.warnings, verdicts.ever_named) == ([], set())
    assert ranks == 2 or {finding.cause for finding in verdicts.findings} == {"uneven_rollouts"}


def test_a_rank_that_generates_slowly_is_named_among_rollouts_that_vary():
    simulation = with_rollouts(0, 8)
    simulation.phases[Phase.GENERATE][3] *= 2.5
    named = {(finding.kind, finding.ranks, finding.phase) for finding in simulation.judge().warnings}
    assert named == {(Kind.STRAGGLER, (3,), Phase.GENERATE)}
