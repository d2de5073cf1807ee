"""Checkpoints that the strongest evidence can't tell apart."""

import random

import pytest
from support.history import attempt

from rankwatch.schema.checkpoints import Checkpoint, FileMark, Start
from rankwatch.schema.history import AttemptCheckpoints
from rankwatch.state.lineage import find_origin

STEPS = (10, 20, 30, 40)


def resumed_step(files, loaded, weights=()):
    """The step that an attempt which loaded this file went on from. `files` has the one saved at each step."""
    checkpoints = tuple(
        Checkpoint(step=step, age_seconds=step, files=(file,), weights=weights) for step, file in files.items()
    )
    saves = AttemptCheckpoints(process_started_at=0, start=Start(step=0), checkpoints=checkpoints)
    origin, _ = find_origin(Start(step=0, files=(loaded,), weights=weights), [(attempt("a", 0, 50), saves)])
    return origin.step


def file(name, modified_ns):
    return FileMark(name=name, size_bytes=1000, modified_ns=modified_ns)


@pytest.mark.parametrize("seed", range(20))
def test_the_loaded_file_is_found_however_coarse_the_file_systems_clock_is(seed):
    chance = random.Random(seed)
    tick, start = chance.choice([1, 15, 25, 1000]), chance.randrange(1000)
    files = {step: file(f"{step}.pt", (start + step) // tick) for step in STEPS}
    assert [resumed_step(files, files[step]) for step in STEPS] == list(STEPS)


@pytest.mark.parametrize("step", STEPS)
def test_a_copy_is_known_by_its_name_if_the_sampled_weights_never_change(step):
    files = {each: file(f"{each}.pt", each) for each in STEPS}
    assert resumed_step(files, file(f"{step}.pt", 99), weights=(7,)) == step


def test_a_renamed_file_is_known_by_its_time_and_not_by_its_new_name():
    files = {10: file("first.pt", 10), 20: file("best.pt", 20)}
    assert resumed_step(files, file("best.pt", 10)) == 10


def test_a_file_that_was_overwritten_within_one_tick_is_the_last_save():
    assert resumed_step({step: file("last.pt", 0) for step in STEPS}, file("last.pt", 0)) == 40
