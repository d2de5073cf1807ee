"""Works out when newly aligned steps ended, and adds them to the page's charts and to the step log."""

from collections.abc import Sequence

from rankwatch.base.guard import StageGuard
from rankwatch.runs.recorder import Recorder
from rankwatch.runs.step_log import Entry
from rankwatch.state.trend import Trend
from rankwatch.state.window import Row, parts_of

# Steps that come together are charted and saved in parts of this much training time, each dated by when it ended. It is
# the width of a point in the page's chart of the last minutes, and too short to be read as the pause of a restart.
DATED_PART_SECONDS, MAX_DATED_PARTS = 4.0, 16


def record_steps(
    rows: Sequence[Row], wall_time: float, trend: Trend, recorder: Recorder | None, stage: StageGuard
) -> None:
    """Chart and save the rows. The last is dated `wall_time`, and the others by the step times that follow."""
    parts = parts_of(rows, DATED_PART_SECONDS, MAX_DATED_PARTS)
    with stage("charting the steps"):
        for part, age_seconds in parts:
            trend.add(part, wall_time - age_seconds)
    with stage("saving the steps"):
        if recorder is not None and rows:
            recorder.extend([Entry.of(row, row.earlier_steps, wall_time - age) for part, age in parts for row in part])
