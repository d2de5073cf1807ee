import numpy as np
import pytest
from support.reports import job_of, rank, record

from rankwatch.detectors.consistency import lr_mismatch


def detect(*rates_by_rank, roles=None):
    ranks = [
        rank(
            number,
            len(rates_by_rank),
            [record(step, (rate,)) for step, rate in enumerate(rates, 1)],
            info={"role": roles[number]} if roles else None,
        )
        for number, rates in enumerate(rates_by_rank)
    ]
    return lr_mismatch.detect(job_of(*ranks), [])


STEADY, DECAYED = [2e-4] * 10, [2e-4] * 5 + [1.83e-4] * 5


def test_names_the_minority_and_the_first_step():
    (finding,) = detect(DECAYED, STEADY, STEADY, STEADY)
    assert (finding.ranks, finding.step) == ((0,), 6)
    assert finding.summary == "rank 0 trains at 0.000183 and ranks 1-3 at 0.0002, since step 6"
    assert [figures["rate_per_sample"] for figures in finding.evidence["effective"]] == [1.83e-4 / 32, 2e-4 / 32]


@pytest.mark.parametrize(
    ("rates", "culprit"), [((DECAYED, STEADY), 0), ((STEADY, DECAYED), 1), ((STEADY, [1.0] * 10), 1)]
)
def test_of_two_ranks_it_names_the_one_that_moved(rates, culprit):
    assert detect(*rates)[0].ranks == (culprit,)


def test_a_schedule_is_compared_at_the_same_step():
    warm_up = [step * 1e-5 for step in range(1, 11)]
    assert detect(warm_up, warm_up[:6], warm_up[:8]) == []


def test_innocent_differences():
    assert detect(STEADY, [float(np.float32(2e-4))] * 10) == []
    assert detect(STEADY, [float("nan")] * 10) == []
    assert detect(STEADY, DECAYED, roles=["stage 0", "stage 1"]) == []
