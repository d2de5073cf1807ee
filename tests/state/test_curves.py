import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwatch.schema.curves import NodePoint, SavedFigures
from rankwatch.schema.figures import MAX_FIGURES
from rankwatch.state.curves import MAX_POINTS, WHOLE_POINTS, Curves


def add(curves, step, value, ranks=1, name="loss", earlier_steps=0, age_seconds=0.0):
    curves.add([NodePoint(name, step, age_seconds, value, value, value, ranks)], earlier_steps, 1000.0 + step, 60.0)


def test_nodes_count_by_their_ranks_in_whatever_order_they_report():
    curves = Curves()
    for step, value, ranks in ((2, 1.0, 3), (1, 9.0, 3), (2, 5.0, 1)):
        add(curves, step, value, ranks)
    assert [(p.step, p.mean, p.lowest, p.highest) for p in curves.by_name["loss"]] == [(1, 9, 9, 9), (2, 2, 1, 5)]


def test_a_restart_goes_on_from_the_earlier_steps_and_ignores_the_old_ranks():
    curves = Curves()
    add(curves, 1, 1.0, earlier_steps=100)
    add(curves, 100, 2.0, earlier_steps=100, age_seconds=61.0)
    assert [point.step for point in curves.by_name["loss"]] == [101]


@settings(derandomize=True, deadline=None, max_examples=10)
@given(st.integers(1, 6000), st.sampled_from([1, 3, 64]))
def test_a_long_curve_is_bounded_and_keeps_its_shape_and_its_newest_steps(count, stride):
    curves, steps = Curves(), range(stride, stride * count + 1, stride)
    for step in steps:
        add(curves, step, float(step))
    points = curves.by_name["loss"]
    assert min(count, 1.4 * WHOLE_POINTS) <= len(points) <= MAX_POINTS and sum(p.count for p in points) == count
    assert [point.mean for point in points] == pytest.approx([(p.first_step + p.step) / 2 for p in points])
    assert [point.first_step for point in points[-WHOLE_POINTS:]] == list(steps[-WHOLE_POINTS:])
    assert max(point.count for point in points) <= max(count / 64, 1)


def test_names_that_differ_by_rank_are_bounded_and_never_crowd_out_the_loss():
    curves = Curves()
    for number in range(1000):
        add(curves, 1, 1.0, name=f"value/rank_{number}")
    add(curves, 1, 1.0)
    assert len(curves.by_name) == MAX_FIGURES + 1 and "loss" in curves.by_name


def test_a_restarted_hub_goes_on():
    before, after = Curves(), Curves()
    add(before, 1, 1e308)
    add(before, 1, 1e308)
    after.resume(msgspec.json.decode(msgspec.json.encode(before.saved([])), type=SavedFigures))
    add(after, 2, 2.0)
    assert [point.mean for point in after.by_name["loss"]] == [1e308, 2.0]
