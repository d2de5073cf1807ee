import numpy as np
import pytest
from support.simulator import Simulation

from rankwatch.schema.finding import Kind, Severity, State
from rankwatch.schema.phases import OWN_PHASES, Phase


@pytest.mark.parametrize("seed", range(12))
def test_a_healthy_job_gives_no_finding(seed):
    assert Simulation(seed, ranks=2 << seed % 6, steps=300).judge().findings == []


@pytest.mark.parametrize("phase", OWN_PHASES)
@pytest.mark.parametrize(("ranks", "slow"), [(2, [0]), (8, [2, 5]), (16, list(range(8, 16))), (256, [137])])
def test_names_the_ranks_and_the_phase(ranks, slow, phase):
    simulation = Simulation(ranks, ranks, 100, seconds=0.5).slow(slow, 0.2, phase, start=40)
    verdicts = simulation.judge()
    finding = verdicts.only()
    assert (finding.kind, list(finding.ranks), finding.phase) == (Kind.STRAGGLER, slow, phase)
    assert verdicts.ever_named == set(slow)
    healthy = Simulation(ranks, ranks, 100, seconds=0.5)
    truth = np.median(simulation.step_seconds()[40:] / healthy.step_seconds()[40:])
    assert finding.slowdown_ratio == pytest.approx(truth, rel=0.02)


@pytest.mark.parametrize("start", [0, 50])
@pytest.mark.parametrize("ranks", [2, 64])
def test_30_percent_is_named_within_5_steps(ranks, start):
    finding = Simulation(1, ranks, 70, seconds=2).slow([1], 0.3, start=start).judge().only()
    assert finding.opened_at - start <= 5


def test_late_every_few_steps():
    finding = Simulation(2, 4, 200, seconds=0.3).slow([3], 0.2, every=5).judge().only()
    assert (finding.ranks, finding.state) == ((3,), State.OPEN)


def test_resolves_once_and_a_later_fault_is_another_finding():
    simulation = Simulation(3, 4, 400, seconds=1).slow([1], 0.3, start=20, stop=200).slow([2], 0.3, start=300)
    first, second = simulation.judge().warnings
    assert (first.ranks, first.state, second.ranks, second.state) == ((1,), State.RESOLVED, (2,), State.OPEN)
    assert 200 < first.resolved_at <= 210


def test_a_burst_is_no_straggler():
    assert Simulation(4, 4, 400, seconds=0.05).slow([1], 1.0, start=200, stop=215).judge().findings == []


def test_8_percent_is_found():
    (finding,) = Simulation(5, 8, 200, seconds=0.5).slow([6], 0.08).judge().findings
    assert (finding.kind, finding.ranks) == (Kind.STRAGGLER, (6,))


def test_a_loss_under_5_percent_is_only_info():
    simulation = Simulation(5, 4, 200, seconds=0.5).slow([2], 0.09)
    simulation.network += 0.4
    (finding,) = simulation.judge().findings
    assert (finding.ranks, finding.severity) == ((2,), Severity.INFO)
    assert finding.slowdown_ratio < 1.05


def test_the_step_is_the_onset():
    assert Simulation(6, 4, 200, seconds=0.2).slow([1], 0.3, start=77).judge().only().step == 78


@pytest.mark.parametrize(("ranks", "stages", "slow"), [(4, 4, [2]), (8, 2, [4, 5, 6, 7]), (4, 1, [0, 1, 3])])
def test_a_stage_or_a_majority_is_compared_with_its_past(ranks, stages, slow):
    simulation = Simulation(7, ranks, 300, seconds=0.5, stages=stages).slow(slow, 0.4, start=60, stop=200)
    finding = simulation.judge().only()
    assert (finding.kind, list(finding.ranks), finding.state) == (Kind.STRAGGLER, slow, State.RESOLVED)
    assert "than before" in finding.summary


def test_garbage_collection_and_larger_batches_are_causes():
    collecting = Simulation(8, 4, 100, seconds=0.5).slow([1], 0.2, Phase.OTHER, every=4)
    collecting.gc[1, ::4] = 0.4
    larger = Simulation(8, 4, 100, seconds=0.5).scale_work(np.array([[1], [1], [1.3], [1]]))
    plain = Simulation(8, 4, 100, seconds=0.5).slow([1], 0.2)
    assert [job.judge().only().cause for job in (collecting, larger, plain)] == ["gc", "more_work", None]


def test_a_rare_pause_of_one_rank_is_no_straggler():
    assert Simulation(9, 4, 500, seconds=0.1).slow([0], 0.2, Phase.OTHER, every=50).judge().findings == []


def test_hiccups_do_not_hold_up_a_recovery():
    simulation = Simulation(3, 3, 600, seconds=0.05).slow([1], 0.4, start=60, stop=260)
    simulation.phases[Phase.OTHER][1, 280::30] += 0.012
    assert simulation.judge().only().resolved_at < 340


@pytest.mark.parametrize("seed", range(3))
def test_large_spikes_on_any_rank_do_not_make_it_flap(seed):
    simulation = Simulation(seed, 2, 400, seconds=0.05).slow([0], 0.3)
    simulation.phases[Phase.OTHER] += 0.1 * (simulation.random.random((2, 400)) < [[0.04], [0.015]])
    assert simulation.judge().only().state is State.OPEN


@pytest.mark.parametrize(
    ("ranks", "share", "every", "seconds"), [(2, 0.1, 4, 3.0), (2, 0.2, 1, 1.0), (4, 0.22, 1, 0.36)]
)
def test_a_peers_lone_spike_never_resolves_a_steady_straggler(ranks, share, every, seconds):
    for step in range(3, 40, 2):
        simulation = Simulation(step, ranks, 50, seconds=seconds).slow([1], share, every=every)
        simulation.phases[Phase.OTHER][-1 if ranks > 2 else 0, step] += 1.2 * seconds
        assert [finding.id for finding in simulation.judge().findings if finding.resolved_at] == [], step


@pytest.mark.parametrize("every", [1, 4])
@pytest.mark.parametrize("seed", range(4))
def test_recovery_takes_a_few_seconds_or_periods(seed, every):
    finding = Simulation(seed, 2 + seed, 120, seconds=0.5).slow([1], 0.3, stop=80, every=every).judge().only()
    assert 80 < finding.resolved_at <= 80 + max(8, 6 * every)
