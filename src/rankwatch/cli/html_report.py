"""Writes a run as one HTML file, with the page's views."""

import dataclasses
import re
from collections import Counter
from itertools import accumulate, groupby
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from rankwatch.base.errors import InputError
from rankwatch.base.text import encodable, name_ranks
from rankwatch.runs.goodput import summarize
from rankwatch.runs.launches import list_runs
from rankwatch.runs.profile_files import NEWEST, open_saved
from rankwatch.runs.run_folder import Run
from rankwatch.runs.saved import entries_of, figures_of, gauges_of
from rankwatch.runs.step_log import Entry
from rankwatch.schema.advice import AdviceReport
from rankwatch.schema.history import RunSummary
from rankwatch.schema.slot import Column
from rankwatch.state.trend import Trend
from rankwatch.state.window import COLUMNS, Row
from rankwatch.views.curves import charts_of
from rankwatch.views.history import for_launch_page
from rankwatch.views.overview import overview_of, peers_of
from rankwatch.views.page import saved_page
from rankwatch.views.pause import with_saved_pause
from rankwatch.views.profile import Table, table_of

CHARTED_RANKS = 64  # Only the worst ranks get charts. Each adds kilobytes to a file that should fit in a ticket.
PROFILE_ROWS = 4000  # About 2 MB. Past them, whole ranks are left out of the profile.


def write_html(path: Path, run: Run, advice: AdviceReport | None) -> None:
    page = page_of(run, advice)
    try:
        path.write_bytes(page)
    except OSError as error:
        raise InputError(f"can't write {path}: {error.strerror}") from None


def page_of(run: Run, advice: AdviceReport | None) -> bytes:
    run = dataclasses.replace(run, status=with_saved_pause(run.status, run.findings))
    trend = Trend()
    for wall_time, entries in groupby(entries_of(run), lambda entry: entry.time):
        trend.add([_row(entry) for entry in entries], wall_time)
    overview = overview_of(run.status, run.findings, trend, gauges_of(run), ended=True, advice=advice)
    overview = dataclasses.replace(overview, figures=charts_of(figures_of(run)))
    overview = dataclasses.replace(overview, history=for_launch_page(_history(run)))
    peers = {rank: ranks for ranks in peers_of(run.status).values() for rank in ranks}
    charts = {row.rank: trend.of_rank(row.rank, peers[row.rank]) for row in overview.ranks[:CHARTED_RANKS]}
    return saved_page(overview, charts, _profile(run))


def _history(run: Run) -> RunSummary | None:
    """The whole run that this launch is part of, from the folders beside it."""
    path = run.path.resolve()
    name = re.sub(r"(-\d+)+$", "", path.name)
    try:
        runs = list_runs(path.parent, all_users=True, wanted=lambda other: other.startswith(name)).runs
    except InputError:
        return None
    return next((summarize(launches) for launches in runs if any(each.path == path for each in launches)), None)


def _profile(run: Run) -> Table:
    """The table of the run's newest profile. If that is damaged, a note says so and the report goes on."""
    if not (run.path / NEWEST).is_file():
        return Table(state="none")
    try:
        profile, folder = open_saved(run.path / NEWEST)
    except InputError as error:
        return Table(state="none", notes=(encodable(str(error)),))
    table = table_of(profile, str(folder.resolve()))
    if profile.trace and not (folder / profile.trace).is_file():  # It is large, so a copy of the folder may lack it.
        table = replace(table, trace=None, notes=(*table.notes, f"The run folder no longer has {profile.trace}."))
    sizes = Counter(row.rank for row in table.rows)
    ranks = list(dict.fromkeys([difference.rank for difference in table.differences] + list(sizes)))
    totals = accumulate(sizes[rank] for rank in ranks)
    left_out = {rank for rank, total in zip(ranks, totals, strict=True) if total > PROFILE_ROWS} - set(ranks[:1])
    if not left_out:
        return table
    return replace(
        table,
        windows=tuple(window for window in table.windows if window.rank not in left_out),
        rows=tuple(row for row in table.rows if row.rank not in left_out),
        notes=(*table.notes, f"{name_ranks(left_out)}: left out of this file. `rankwatch profile --show` has all"),
    )


def _row(entry: Entry) -> Row:
    values = np.zeros((entry.ranks, Column.SIZE), np.float32)
    values[:, list(COLUMNS.values())] = entry.table()
    return Row(entry.step, entry.steps, values)
