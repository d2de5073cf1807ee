import numpy as np
import pytest

from rankwatch.detectors.consistency import throughput_mismatch
from rankwatch.detectors.detector import UNDECIDED
from rankwatch.schema.phases import Phase
from rankwatch.schema.slot import Column
from rankwatch.state.job import Job
from rankwatch.state.window import Row, column

STEPS = 160


def verdicts(samples, tokens=0, forward=0.1, stages=1):
    """What is open after every eighth step. The arguments are by rank and step."""
    samples, tokens, forward = np.broadcast_arrays(samples, tokens, forward)
    ranks = len(samples)
    job, found = Job.of_recording({rank: f"stage {rank * stages // ranks}" for rank in range(ranks)}), [[]]
    values = np.zeros((samples.shape[1], ranks, Column.SIZE), np.float32)
    values[..., Column.SAMPLES], values[..., Column.TOKENS] = samples.T, tokens.T
    values[..., Column.SECONDS], values[..., column(Phase.FORWARD)] = 0.25, forward.T
    for step, row in enumerate(values, 1):
        job.take(Row(step, 1, row))
        if step % 8 == 0:
            result = throughput_mismatch.detect(job, found[-1])
            found.append(found[-1] if result is UNDECIDED else result)
    return found


def steady(*sizes):
    return np.repeat(np.array(sizes, float)[:, None], STEPS, axis=1)


@pytest.mark.parametrize(("sizes", "ranks"), [((16, 8, 16), (1,)), ((32, 16, 16), (0,)), ((16, 8), (1,))])
def test_the_minority_is_named(sizes, ranks):
    assert verdicts(steady(*sizes))[-1][0].ranks == ranks


def test_it_gives_the_first_step_and_both_rates_and_resolves():
    samples = steady(16, 16, 16)
    samples[2, 50:110] = 8
    found = verdicts(samples)
    (finding,) = found[13]
    assert finding.summary == "rank 2 handles 8 samples a step and its peers 16, since step 51"
    assert finding.details[1] == ("rate", "32 samples/s, against 64")
    assert found[6] == found[-1] == []


def test_more_tokens_are_left_to_the_straggler_if_they_cost_time():
    assert verdicts(steady(8, 8, 8), steady(512, 256, 512))[-1][0].evidence["unit"] == "tokens"
    assert not any(verdicts(steady(8, 8), steady(512, 1024), forward=steady(0.1, 0.2)))
    assert not any(verdicts(steady(8, 8), steady(1024, 512), forward=steady(0.2, 0.1)))


def test_innocent_differences():
    assert not any(verdicts(steady(16, 64, 16), steady(4096, 4000, 4090)))  # Batches sized by tokens.
    assert not any(verdicts(steady(22, 21, 21)))
    assert not any(verdicts(steady(16, 0, 16, 0)))  # Only some ranks load.
    assert not any(verdicts(steady(16, 16, 4, 4), stages=2))


@pytest.mark.parametrize("seed", range(12))
def test_random_sizes_are_silent_and_hide_no_real_gap(seed):
    random = np.random.default_rng(seed)
    shape = (random.choice([2, 3, 8, 256]), STEPS)
    sorted_runs = np.repeat(random.integers(4, 60, (shape[0], STEPS // 8)), 8, axis=1)
    for samples in (random.lognormal(3, 1, shape), random.choice([10, 10, 10, 80], shape), sorted_runs):
        assert not any(verdicts(samples))
    samples = random.integers(24, 40, shape)
    samples[-1] //= 2
    assert verdicts(samples)[-1][0].ranks == (shape[0] - 1,)
