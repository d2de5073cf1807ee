import numpy as np
import pytest

from rankwatch.detectors.window import Row
from rankwatch.hub import step_log
from rankwatch.schema.slot import Column


def entry(step):
    return step_log.Entry.of(Row(step, 1, np.full((4, Column.SIZE), float(step))), 0, float(step))


def test_a_long_run_stays_bounded_and_keeps_its_totals(tmp_path):
    path, steps = tmp_path / "steps", 20_000
    log = step_log.StepLog(path, max_bytes=50_000)
    for first in range(1, steps, 20):
        log.append([entry(step) for step in range(first, first + 20)])
        assert path.stat().st_size <= 50_000
    entries = list(step_log.read(path))
    assert sum(e.steps for e in entries) == entries[-1].step == steps
    assert sum(float(e.table()[0, 0]) * e.steps for e in entries) == pytest.approx(steps * (steps + 1) / 2, rel=1e-5)
    assert entries[-1].steps == 1
    assert max(e.steps for e in entries) < steps / 10


def test_a_cut_at_any_byte_costs_only_the_last_entry(tmp_path):
    path = tmp_path / "steps"
    step_log.StepLog(path).append([entry(1), entry(2)])
    whole = path.read_bytes()
    for length in range(len(whole) // 2, len(whole)):
        path.write_bytes(whole[:length])
        step_log.StepLog(path).append([entry(3)])
        assert [e.step for e in step_log.read(path)] == [1, 3]
