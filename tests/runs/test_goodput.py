"""A run's time is divided truly, whatever its attempts did."""

import math
import random
from pathlib import Path

import pytest
from support.history import EPOCH, attempt

from rankwatch.runs.goodput import daly_interval, summarize
from rankwatch.runs.launches import Launch
from rankwatch.schema.history import Origin


def run_of(*attempts, is_running=False):
    return summarize([Launch(path=Path("r"), run="r", attempts=attempts, is_running=is_running)])


def lost(run):
    return {use: seconds for use, seconds in run.lost_seconds.items() if seconds}


def test_a_kill_80_steps_after_a_checkpoint():
    # Step 121 ends at 130 s, the save takes 4 s, the last step ends at 214 s, and the next launch is at 500 s.
    origin = Origin(attempt="a", step=121, at=EPOCH + 130, later_checkpoint_seconds=4)
    first = attempt("a", 0, steps=201, checkpoint_seconds=4, waiting_seconds=20, save_seconds=4)
    run = run_of(first, attempt("b", 500, outcome="finished", idle=3, origin=origin))
    assert lost(run) == {"startup": 20, "redone": 80, "stopped": 286, "checkpoint": 4, "waiting": 12}
    assert (run.attempts, run.outcome, run.useful_seconds) == (2, "finished", 208)
    assert run.goodput_ratio == pytest.approx(208 / 610, abs=1e-4)
    assert [(each.redone_steps, each.resumed_attempt, each.resumed_step) for each in run.attempt_details] == [
        (80, 0, None),
        (0, 1, 121),
    ]
    advice = run.checkpoint_advice
    assert (advice.failures, advice.seconds_between_failures) == (1, 304)
    assert advice.interval_steps == round(advice.interval_seconds) == 47


@pytest.mark.parametrize(
    ("outcome", "origin", "redone"),
    [("failed", Origin(), 100), ("finished", Origin(), 0), ("failed", None, 0), ("failed", Origin(attempt="gone"), 0)],
    ids=["from the beginning", "after a finished run", "unknown", "from a folder that was removed"],
)
def test_what_is_redone_without_a_checkpoint(outcome, origin, redone):
    assert run_of(attempt("a", 0, outcome=outcome), attempt("b", 200, origin=origin)).lost_seconds["redone"] == redone


def test_a_rollback_loses_the_attempts_that_it_leaps_over():
    run = run_of(
        attempt("a", 0),
        attempt("b", 200, origin=Origin(attempt="a", step=91)),
        attempt("c", 400, steps=0),
        attempt("d", 600, origin=Origin(attempt="a", step=51)),
    )
    assert [each.lost_seconds["redone"] for each in run.attempt_details] == [50, 100, 0, 0]


def test_time_with_no_steps():
    assert lost(run_of(attempt("a", 0, outcome="hung", idle=600, hung_seconds=50))) == {"startup": 10, "stopped": 650}
    assert lost(run_of(attempt("a", 0, steps=0, outcome="hung", idle=600))) == {"stopped": 610}
    assert lost(run_of(attempt("a", 0, steps=0))) == {"startup": 10}
    running = run_of(attempt("a", 0, idle=0.9, has_ended=False), is_running=True)
    assert (running.outcome, lost(running)) == ("running", {"startup": 10})


def test_a_stop_that_the_script_answered_with_a_checkpoint_is_no_failure():
    def advice(step):
        first = attempt("a", 0, outcome="cancelled", save_seconds=1)
        return run_of(
            first, attempt("b", 200, outcome="finished", origin=Origin(attempt="a", step=step))
        ).checkpoint_advice

    assert advice(101) is None and advice(90).failures == 1


@pytest.mark.parametrize(("steps", "is_advised"), [(22, False), (600, True)])
def test_a_short_run_gets_no_advice_on_checkpoints(steps, is_advised):
    assert (run_of(attempt("a", 0, steps=steps, save_seconds=0.005)).checkpoint_advice is not None) == is_advised


@pytest.mark.parametrize(("save", "between"), [(1, 86400), (60, 10800), (600, 3600)])
def test_the_interval_is_the_one_that_loses_least(save, between):
    def wall_time(interval):  # Expected, for a second of training, when failures come at random.
        return between * math.expm1((interval + save) / between) / interval

    best = min((1.002**power for power in range(6000)), key=wall_time)
    assert daly_interval(save, between) == pytest.approx(best, rel=0.01)


@pytest.mark.parametrize("seed", range(40))
def test_the_parts_add_up_to_the_time_from_start_to_end(seed):
    draw, attempts, at = random.Random(seed), [], 0.0
    for number in range(draw.randint(1, 8)):
        source = draw.choice([None, *attempts])
        step, when = draw.randint(0, 300), draw.choice([None, EPOCH + draw.uniform(0, at)])
        origin = draw.choice(
            [None, Origin(attempt=source and source.id, step=step, at=when, later_checkpoint_seconds=3)]
        )
        parts = {
            name: draw.uniform(0, 90) for name in ("checkpoint_seconds", "waiting_seconds", "hung_seconds", "idle")
        }
        outcome, steps = draw.choice(["failed", "hung", "cancelled"]), draw.choice([0, 1, 200])
        attempts.append(attempt(str(number), at, steps, outcome, origin=origin, **parts))
        at = attempts[-1].ended_at - EPOCH + draw.uniform(0, 100)
    run = run_of(*attempts)
    assert min(run.useful_seconds, *run.lost_seconds.values()) >= 0
    assert run.useful_seconds + sum(run.lost_seconds.values()) == pytest.approx(run.ended_at - run.started_at, abs=0.05)
