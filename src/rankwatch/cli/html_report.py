"""Writes a run as one HTML file, with the page's views."""

from itertools import groupby
from pathlib import Path

import numpy as np

from rankwatch.cli.saved import entries_of, gauges_of
from rankwatch.detectors.window import COLUMNS, Row
from rankwatch.hub.run_folder import Run
from rankwatch.hub.step_log import Entry
from rankwatch.schema.errors import InputError
from rankwatch.schema.slot import Column
from rankwatch.views.overview import overview_of, peers_of
from rankwatch.views.page import saved_page
from rankwatch.views.trend import Trend

CHARTED_RANKS = 64  # The worst ones. Each adds some kilobytes to a file that is meant for a ticket.


def write_html(path: Path, run: Run) -> None:
    trend = Trend()
    for wall_time, entries in groupby(entries_of(run), lambda entry: entry.time):
        trend.add([_row(entry) for entry in entries], wall_time)
    overview = overview_of(run.status, run.findings, trend, gauges_of(run), ended=True)
    peers = {rank: ranks for ranks in peers_of(run.status).values() for rank in ranks}
    charts = {row.rank: trend.of_rank(row.rank, peers[row.rank]) for row in overview.ranks[:CHARTED_RANKS]}
    try:
        path.write_bytes(saved_page(overview, charts))
    except OSError as error:
        raise InputError(f"can't write {path}: {error.strerror}") from None


def _row(entry: Entry) -> Row:
    values = np.zeros((entry.ranks, Column.SIZE), np.float32)
    values[:, list(COLUMNS.values())] = entry.table()
    return Row(entry.step, entry.steps, values)
