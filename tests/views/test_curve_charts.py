from rankwatch.schema.curves import Point, SavedFigures
from rankwatch.schema.overview import Span
from rankwatch.views.curves import CHART_POINTS, CHARTED_VALUES, charts_of


def curve(count, seconds):
    return [Point(step, step, step * seconds, step, step, step, 1) for step in range(1, count + 1)]


def test_a_long_run_is_thinned_and_its_last_minutes_are_not():
    spans = charts_of(SavedFigures({"loss": curve(500, 10.0)})).curves["loss"]
    assert CHART_POINTS <= len(spans[Span.RUN]) <= CHART_POINTS + 1
    assert all(abs(time / 10 - mean) < 1e-2 for time, _, mean, _, _ in spans[Span.RUN])
    assert [step for _, step, *_ in spans[Span.RECENT]] == list(range(452, 501))


def test_values_past_the_limit_are_counted_and_the_loss_comes_first():
    curves = {f"value/{number}": curve(1, 1.0) for number in range(20)} | {"loss": curve(1, 1.0)}
    charts = charts_of(SavedFigures(curves))
    assert (next(iter(charts.curves)), len(charts.curves), charts.left_out) == ("loss", CHARTED_VALUES + 1, 5)
    assert charts_of(SavedFigures()) is None
