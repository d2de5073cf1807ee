import numpy as np
import pytest
from support.simulator import PURPOSES, Simulation

from rankwatch.schema.finding import Kind, Severity, State
from rankwatch.schema.phases import Phase
from rankwatch.schema.slot import Column

EVERYONE = slice(None)


def job(seed=0, steps=200, seconds=0.25):
    return Simulation(seed, 2 << seed % 3, steps, seconds=seconds)


@pytest.mark.parametrize(("seed", "purpose"), list(enumerate(PURPOSES)))
def test_a_change_on_purpose_is_one_info_and_a_later_slowdown_is_still_found(seed, purpose):
    simulation = job(seed, 260).change_on_purpose(purpose, 50, 150)
    share = 0.6 * simulation.step_seconds()[150:].min() / simulation.seconds
    info, slowdown = simulation.slow(EVERYONE, share, Phase.OTHER, start=205).judge().findings
    assert (info.kind, info.severity, info.cause) == (Kind.WORK_CHANGED, Severity.INFO, PURPOSES[purpose])
    assert "gradual" in purpose or "ramp" in purpose or info.step == 51
    assert (slowdown.kind, slowdown.phase, slowdown.step) == (Kind.SLOWDOWN, Phase.OTHER, 206)
    assert slowdown.slowdown_ratio == pytest.approx(1.6, abs=0.1)


@pytest.mark.parametrize("seed", range(3))
def test_lengths_that_vary_hide_neither_their_growth_nor_a_fault(seed):
    def varied():
        simulation = job(seed)
        return simulation.scale_work(simulation.random.uniform(0.85, 1.15, simulation.steps))

    assert [each.kind for each in varied().scale_work(np.repeat([1, 1.8], 100)).judge().findings] == [Kind.WORK_CHANGED]
    assert [each.kind for each in varied().slow(EVERYONE, 0.7, start=100).judge().findings] == [Kind.SLOWDOWN]


@pytest.mark.parametrize("seed", range(3))
def test_inputs_that_vary_and_are_read_only_now_and_then_are_no_change(seed):
    simulation = job(seed, 450, seconds=0.02).slow(EVERYONE, 0.7, start=200)
    simulation.tokens *= simulation.random.uniform(0.5, 1.5, simulation.steps)
    simulation.levels[Column.INPUT_ELEMENTS] = np.repeat(simulation.tokens[0, ::10], 10)
    assert [each.kind for each in simulation.judge().findings] == [Kind.SLOWDOWN]


def test_longer_sequences_in_batches_of_as_many_tokens():
    simulation = job().scale_work(np.repeat([1, 1.5], 100), tokens=False)
    simulation.levels[Column.SAMPLES] = np.repeat([8.0, 2.0], 100)
    (finding,) = simulation.judge().findings
    assert (finding.cause, finding.step) == ("sequence_length", 101)
    assert finding.summary.startswith("sequences grew by 300% at step 101")


def test_work_that_alternates_gives_no_warning():
    assert (
        job(steps=300).scale_work(np.tile(np.repeat([1.0, 2.0, 1.0, 1.4], [60, 30, 25, 35]), 2)).judge().warnings == []
    )


def test_slightly_larger_batches_do_not_excuse_a_large_rise():
    simulation = job().scale_work(np.repeat([1, 1.05], 100)).slow(EVERYONE, 0.8, start=100)
    assert simulation.judge().only().kind is Kind.SLOWDOWN


def test_unfreezing_does_not_excuse_slow_storage():
    finding = job().change_on_purpose("unfreezing", 100).slow(EVERYONE, 3, Phase.DATA, start=100).judge().only()
    assert (finding.kind, finding.phase) == (Kind.SLOWDOWN, Phase.DATA)


@pytest.mark.parametrize(("growth", "phase"), [(1.5, Phase.OTHER), (300, Phase.BACKWARD)], ids=["logging", "eager"])
def test_operations_that_are_no_work_do_not_excuse_a_rise(growth, phase):
    simulation = job().slow(EVERYONE, 0.5, phase, start=100)
    simulation.levels[Column.GRAPH_OPERATIONS][100:] *= growth
    assert [finding.kind for finding in simulation.judge().findings] == [Kind.SLOWDOWN]


@pytest.mark.parametrize(("stop", "state"), [(170, State.RESOLVED), (None, State.OPEN)])
def test_a_slowdown_that_is_open_as_the_work_grows_keeps_its_cost_and_can_end(stop, state):
    simulation = job(steps=220).slow(EVERYONE, 0.5, Phase.OTHER, start=60, stop=stop)
    finding = simulation.change_on_purpose("unfreezing", 120).judge().only()
    assert (finding.state, finding.slowdown_ratio) == (state, pytest.approx(1.45, abs=0.1))


@pytest.mark.parametrize(("early_passes", "kinds"), [([2, 1, 2, 3, 2], []), ([2] * 5, [Kind.WORK_CHANGED])])
def test_a_loss_scalers_first_overflows_are_no_change_but_less_accumulation_is(early_passes, kinds):
    passes = np.concatenate([np.tile(early_passes, 10), np.ones(150)])
    simulation = job().scale_work(passes, tokens=False)
    simulation.levels[Column.BACKWARD_PASSES] = passes
    assert [each.kind for each in simulation.judge().findings] == kinds
