import numpy as np
import pytest
from support.simulator import Simulation

from rankwatch.schema.finding import Kind, State
from rankwatch.schema.phases import OWN_PHASES, Phase
from rankwatch.schema.slot import Column
from rankwatch.state.step_history import MAX_RANKS, POINTS
from rankwatch.state.window import Batch, Row, Window

EVERYONE = slice(None)


@pytest.mark.parametrize("seed", range(5))
def test_a_creep_is_one_slowdown_in_its_phase(seed):
    phase, simulation = OWN_PHASES[seed], Simulation(seed, (1, 2, 8, 64, 3)[seed], 360, seconds=0.05)
    finding = simulation.creep(EVERYONE, 1.0, phase, start=40 * (seed % 2), power=1 + seed // 3).judge().only()
    assert (finding.kind, finding.ranks, finding.phase, finding.state) == (Kind.SLOWDOWN, (), phase, State.OPEN)
    assert f"grown {finding.slowdown_ratio - 1:.0%} longer, little by little" in finding.summary
    assert finding.evidence["lead"]["far_past"]


def test_a_creep_too_slow_for_the_window_shows_against_the_far_past():
    finding = Simulation(1, 2, 3000, seconds=0.04).creep(EVERYONE, 0.5).judge().only()
    assert finding.kind is Kind.SLOWDOWN and finding.opened_at - finding.step > 1000


def test_a_cost_that_grows_in_every_tenth_step():
    simulation = Simulation(2, 2, 700, seconds=0.05)
    simulation.phases[Phase.OTHER][:, ::10] += np.linspace(0, 0.6, 70)
    assert simulation.judge().only().phase is Phase.OTHER


def test_it_resolves_when_the_cause_is_gone():
    simulation = Simulation(3, 2, 260, seconds=0.2)
    simulation.phases[Phase.OTHER][:, :160] += np.linspace(0, 0.2, 160)
    assert simulation.judge().only().state is State.RESOLVED


@pytest.mark.parametrize(("ranks", "stages", "slow"), [(4, 1, 2), (4, 4, 2), (128, 1, 1)])
def test_one_rank_that_creeps_is_a_straggler(ranks, stages, slow):
    verdicts = Simulation(4, ranks, 150, seconds=0.2, stages=stages).creep([slow], 0.8).judge()
    assert [(each.kind, each.ranks) for each in verdicts.warnings if each.kind is not Kind.IMBALANCE] == [
        (Kind.STRAGGLER, (slow,))
    ]


@pytest.mark.parametrize("start", [0, 70, 100])
def test_a_fast_creep_in_data_is_not_also_input_bound(start):
    simulation = Simulation(start, 2, start + 120, seconds=0.05).creep(EVERYONE, 6, Phase.DATA, start=start)
    assert simulation.judge().only().kind is Kind.SLOWDOWN


def test_a_network_that_creeps():
    simulation = Simulation(5, 4, 150, seconds=0.2)
    simulation.network += np.linspace(0, 0.15, 150)
    assert simulation.judge().only().cause == "network"


def test_both_passes_growing_alike_count_only_when_they_have_grown_much():
    finding = Simulation(6, 2, 200, seconds=0.2).scale_work(np.linspace(1, 2.5, 200), tokens=False).judge().only()
    assert finding.evidence["risen_seconds"] >= 1.5 * finding.evidence["usual_seconds"]


def test_rollouts_that_grow_are_no_fault():
    verdicts = Simulation(7, 2, 150, seconds=0.2).slow(EVERYONE, 1, Phase.GENERATE).creep(EVERYONE, 3, Phase.GENERATE)
    assert [(each.kind, each.cause) for each in verdicts.judge().findings] == [(Kind.WORK_CHANGED, "rollouts")]


@pytest.mark.parametrize("seed", range(4))
def test_a_load_that_wanders_is_no_creep(seed):
    simulation = Simulation(seed, 2, 500, seconds=0.05)
    load = np.repeat(simulation.random.uniform(0, 0.012, 20), 25) + simulation.random.exponential(0.003, 500)
    simulation.phases[Phase.OTHER] += load
    assert simulation.judge().warnings == []


def test_the_history_of_a_large_job_stays_small_and_reaches_back_to_the_start():
    window, values = Window(512), np.zeros((512, Column.SIZE), np.float32)
    values[:, Column.SECONDS] = 1
    values[0] = np.nan  # A rank that isn't watched.
    for step in range(1, 2002):
        window.extend(Batch([Row(step, 1, values)]))
    scales = window.history.scales
    assert len(scales) == 9 and all(len(scale.points) <= POINTS for scale in scales)
    oldest = scales[-1].points[0]
    assert (oldest.step - oldest.steps, oldest.seconds, oldest.values.shape[1]) == (1, 1.0, MAX_RANKS)
