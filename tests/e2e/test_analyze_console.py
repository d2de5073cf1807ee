"""`analyze` names the culprit of a real job from its console alone, with rankwatch turned off."""

import pytest
from support.jobs import TESTS, torchrun
from support.logs import verdicts


@pytest.mark.parametrize(
    ("case", "ranks", "expected"),
    [
        ("crash_behind_a_finally", 3, ("rank_lost", (2,), None)),  # It is ended before it prints its error.
        ("crash_segfault", 2, ("rank_lost", (1,), "signal")),
    ],
)
def test_the_console_of_a_crash(jobs, case, ranks, expected):
    job = jobs.start([*torchrun(ranks), TESTS / "cases" / f"{case}.py"], RANKWATCH_DISABLE=1).finish(status=1)
    assert [verdict[:3] for verdict in verdicts(job.folder / "console.txt")] == [expected]
