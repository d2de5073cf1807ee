import os

import pytest

from rankwatch.agent.collectors import descriptors


def test_growth_is_found_after_the_steps_of_an_evaluation_are_withdrawn(monkeypatch):
    monkeypatch.setattr(descriptors, "count_open", lambda _: 30 + 5 * now)
    monkeypatch.setattr(descriptors, "MAX_SHARE", float("inf"))
    watch = descriptors.DescriptorWatch(os.getpid(), list)
    for now, steps in enumerate((1000, *range(1, 20))):
        files = watch.observe(steps, now)
    assert files.per_second == pytest.approx(5)
