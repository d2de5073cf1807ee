import struct
import tracemalloc
from dataclasses import astuple, dataclass, replace
from itertools import accumulate, pairwise
from random import Random

import msgspec
import numpy as np
import pytest

from rankwatch.runs import step_log
from rankwatch.schema.measurements import FORMAT_1_COLUMNS, SAVED_COLUMNS
from rankwatch.schema.phases import STEP_PHASES
from rankwatch.schema.slot import Column
from rankwatch.state.window import Row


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


def realistic(step, ranks=2, steps=1):
    """An entry whose phases add up to its step's time, as a job's do."""
    phases = np.random.default_rng(step).uniform(0.01, 0.1, (ranks, 8))
    table = np.column_stack([phases.sum(axis=1), np.full(ranks, 8), np.zeros(ranks), phases])
    return step_log.Entry(step, steps, 1.7e9 + step, ranks, table.astype("<f4").tobytes(), FORMAT_1_COLUMNS)


@pytest.fixture
def format_1(tmp_path):
    """Makes `tmp_path` a run folder of the first release."""
    (tmp_path / "run.json").write_text('{"format": 1}')


@dataclass(frozen=True)
class ReleasedEntry:
    step: int
    steps: int
    time: float
    ranks: int
    values: bytes


def released_frame(entry):
    """As the first release wrote it, with no checksum."""
    content = msgspec.msgpack.encode(ReleasedEntry(*astuple(entry)[:5]))
    return struct.pack("<I", len(content)) + content


def frames_of(entries, tmp_path, released):
    if released:
        return [released_frame(each) for each in entries]
    path = tmp_path / "frames"
    log, ends = step_log.StepLog(path), [0]
    for each in entries:
        log.append([each])
        ends.append(path.stat().st_size)
    content = path.read_bytes()
    return [content[start:end] for start, end in pairwise(ends)]


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("harm", ["zeroed", "flipped", "cut", "inserted"])
def test_damage_anywhere_costs_only_the_damaged_entries(tmp_path, format_1, harm, released):
    entries = [realistic(step) for step in range(110, 140)]
    frames = frames_of(entries, tmp_path, released)
    whole, bounds = b"".join(frames), list(pairwise([0, *accumulate(map(len, frames))]))
    path, random = tmp_path / "steps", Random(0)
    for _ in range(200):
        at, size = random.randrange(len(whole) - 800), random.choice([1, 2, 7, 40, 200, 500])
        stop = at if harm == "inserted" else at + size
        new = {
            "zeroed": bytes(size),
            "flipped": bytes(byte ^ random.randrange(1, 256) for byte in whole[at:stop]),
            "cut": b"",
            "inserted": random.randbytes(size),
        }[harm]
        content = whole[:at] + new + whole[stop:]
        path.write_bytes(content)
        untouched = [each for each, (start, end) in zip(entries, bounds, strict=True) if end <= at or start >= stop]
        step_log.StepLog(path).append([realistic(140)])
        assert path.read_bytes().startswith(content)

        damage = []
        found = list(step_log.read(path, damage))
        assert {*untouched, realistic(140)} <= set(found), (at, size)
        assert all(a.step <= b.step - b.steps for a, b in pairwise(found))
        reported = {step for each in damage for step in range(each.after_step + 1, each.before_step)}
        assert set(range(110, 140)) - {each.step for each in found} <= reported, (at, size)
        if not released:  # Without a checksum, a changed value can pass for a true one.
            assert set(found) <= {*entries, realistic(140)}
            kept_bytes = sum(len(frames[each.step - 110]) for each in found[:-1])
            assert sum(each.size_bytes for each in damage) == len(content) - kept_bytes


@pytest.mark.parametrize("wrong_step", [2, 7, 100])
def test_a_wrong_step_number_in_a_released_log_costs_one_entry(tmp_path, format_1, wrong_step):
    path, damage = tmp_path / "steps", []
    path.write_bytes(b"".join(released_frame(realistic(wrong_step if s == 5 else s)) for s in range(1, 10)))
    assert [each.step for each in step_log.read(path, damage)] == [1, 2, 3, 4, 6, 7, 8, 9]
    assert [(each.after_step, each.before_step) for each in damage] == [(4, 6)]


def test_zeros_that_start_in_a_released_entrys_table_are_not_read_as_its_values(tmp_path, format_1):
    frames = [released_frame(realistic(step)) for step in range(1, 5)]
    (tmp_path / "steps").write_bytes(frames[0] + frames[1][:-8] + bytes(30) + frames[2][22:] + frames[3])
    assert [each.step for each in step_log.read(tmp_path / "steps")] == [1, 4]


def test_a_step_is_saved_once_also_after_a_restart(tmp_path):
    path, once = tmp_path / "steps", tmp_path / "once"
    step_log.StepLog(path).append([entry(1), entry(2), entry(2), entry(3)])
    step_log.StepLog(path).append([entry(2), entry(3), replace(entry(6), steps=4)])
    step_log.StepLog(once).append([entry(1), entry(2), entry(3), replace(entry(6), steps=3)])
    assert path.read_bytes() == once.read_bytes()


def test_steps_that_the_first_release_saved_twice_are_read_once(tmp_path, format_1):
    path, damage = tmp_path / "steps", []
    saved = [*map(realistic, (1, 2, 3, 4, 3, 4, 4)), realistic(7, steps=4), realistic(8)]
    path.write_bytes(b"".join(map(released_frame, saved)))
    found = [(each.step, each.steps) for each in step_log.read(path, damage)]
    assert (found, damage) == ([(1, 1), (2, 1), (3, 1), (4, 1), (7, 3), (8, 1)], [])


def test_the_first_release_can_read_an_entry(tmp_path, format_1):
    step_log.StepLog(tmp_path / "steps").append([entry(1)])
    content = (tmp_path / "steps").read_bytes()
    assert struct.unpack("<I", content[:4]) == (len(content) - 4,)
    values = np.ones((4, 11), "<f4")
    values[:, -1] += sum(phase.value not in FORMAT_1_COLUMNS for phase in STEP_PHASES)  # Newer phases go to `other`.
    assert msgspec.msgpack.decode(content[4:], type=ReleasedEntry) == ReleasedEntry(1, 1, 1.0, 4, values.tobytes())


def test_merging_holds_only_a_small_part_of_the_log_in_memory(tmp_path, format_1):
    path, size = tmp_path / "steps", 16 << 20
    wide, log = realistic(1, ranks=256), step_log.StepLog(path, max_bytes=size)
    last = size // len(wide.values)
    log.append([replace(wide, step=step) for step in range(1, last - 20)])
    tracemalloc.start()
    log.append([replace(wide, step=step) for step in range(last - 20, last + 1)])
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < size / 4
    assert path.stat().st_size == pytest.approx(0.75 * size, rel=0.02)
    assert sum(each.steps for each in step_log.read(path)) == last


def test_merging_keeps_apart_world_sizes_and_leaves_out_unknown_values(tmp_path):
    def saved(step):
        table = np.full((2 if step <= 31 else 3, len(SAVED_COLUMNS)), 2.0, "<f4")
        table[0], table[1] = np.nan, np.nan if step % 2 else 5.0
        return step_log.Entry(step, 1, 0.0, len(table), table.tobytes())

    step_log.StepLog(tmp_path / "steps", max_bytes=30_000).append([saved(step) for step in range(1, 201)])
    found = list(step_log.read(tmp_path / "steps"))
    assert [sum(each.steps for each in found if each.ranks == ranks) for ranks in (2, 3)] == [31, 169]
    merged = [each.table() for each in found if each.steps > 1]
    assert merged and all(np.isnan(table[0]).all() and (table[1] == 5).all() for table in merged)
