"""Reads and writes step tables: CSV files with a row for each step and rank."""

import csv
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from rankwatch.base.errors import InputError
from rankwatch.readers.analysis import Analysis
from rankwatch.readers.replay import RecordedJob, replay
from rankwatch.readers.sheet import Sheet, check_header, read_sheet
from rankwatch.schema.finding import Finding
from rankwatch.schema.measurements import FORMAT_1_COLUMNS, MEASUREMENTS, SAVED_COLUMNS
from rankwatch.schema.phases import STEP_PHASES, Phase
from rankwatch.schema.rank import MAX_RANKS, BlindSpot
from rankwatch.schema.slot import Column
from rankwatch.state.window import COLUMNS, Floats, Row, column

READS = "a CSV with the columns step, rank and seconds"
REQUIRED = ("step", "rank", "seconds")
OVERRUN = 1.5  # Phases may overlap or be rounded, but a sum this far past the step's time means a wrong unit.
_BLANK_IF_ZERO = {each.name for each in MEASUREMENTS if each.zero_is_unknown}


def accepts(path: Path) -> bool:
    """Any file with a table's header, whatever its name."""
    try:
        check(path)
    except InputError:
        return False
    return path.is_file()


def check(path: Path) -> None:
    if path.is_file():
        check_header(path, REQUIRED)


def read(path: Path) -> Analysis:
    return Analysis(analyze_table(path))


def analyze_table(path: Path) -> list[Finding]:
    """Run the detectors on a step table. A finding's times are seconds of training since the table's start."""
    sheet = read_sheet(path, REQUIRED, ("stage", "steps", *COLUMNS))
    ranks, values = sheet.whole_numbers("rank"), _values(sheet)
    if max(ranks) >= MAX_RANKS:
        raise sheet.error(ranks.index(max(ranks)), f"rank must be below {MAX_RANKS:,}")
    stages = sheet.columns.get("stage") or [""] * len(ranks)
    blind_spots = () if any(phase.value in sheet.columns for phase in STEP_PHASES) else (BlindSpot.NO_PHASES,)
    roles = {rank: f"stage {stage.lower()}" for rank, stage in zip(ranks, stages, strict=True)}
    job = RecordedJob.of_recording(roles, blind_spots)
    assert isinstance(job, RecordedJob)
    groups = list(_groups(sheet, ranks))
    spans = sheet.whole_numbers("steps") if "steps" in sheet.columns else [1] * len(ranks)
    steps = [max(spans[own[0]], 1) for _, own in groups]
    step_seconds = [np.nan_to_num(values[own, Column.SECONDS]).max() for _, own in groups]

    def rows() -> Iterator[Row]:
        table = np.full((job.world_size, Column.SIZE), np.nan, np.float32)
        for (step, own), span in zip(groups, steps, strict=True):
            known = [row for row in own if not math.isnan(values[row, Column.SECONDS])]
            table[[ranks[row] for row in known]] = values[known]  # A rank that a step lacks keeps its last figures.
            yield Row(step, span, table.copy())

    return replay(job, rows(), np.array(step_seconds), np.array(steps, float))


def table_columns(run_columns: Collection[str]) -> tuple[str, ...]:
    """The columns of a run's step table: those of format 1, then the others that the run has and this release knows."""
    return tuple(name for name in SAVED_COLUMNS if name in FORMAT_1_COLUMNS or name in run_columns)


def write_table(
    path: Path, names: Sequence[str], entries: Iterable[tuple[int, int, Floats]], roles: Mapping[int, str]
) -> None:
    """Write a step table. Each entry is its last step, its number of steps, and an array of rank by `names`."""
    stages = {role: number for number, role in enumerate(dict.fromkeys(roles.values()))}
    try:
        with path.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(["step", "rank", "stage", "steps", *names])
            for step, steps, table in entries:
                for rank, numbers in enumerate(table.tolist()):
                    cells = [
                        "" if math.isnan(number) or (not number and name in _BLANK_IF_ZERO) else f"{number:.7g}"
                        for name, number in zip(names, numbers, strict=True)
                    ]
                    if cells[0]:
                        writer.writerow([step, rank, stages.get(roles.get(rank, ""), 0), steps, *cells])
    except OSError as error:
        raise InputError(f"can't write {path}: {error.strerror}") from None


def _values(sheet: Sheet) -> Floats:
    """Return the sheet as an array of row by `Column`.

    Time that no phase accounts for is counted as `wait` if the row has no wait, and otherwise as `other`.
    """
    values = np.zeros((len(sheet.lines), Column.SIZE))
    for name, numbers in sheet.numbers([name for name in COLUMNS if name in sheet.columns]).items():
        values[:, COLUMNS[name]] = numbers
    for index, measurement in enumerate(MEASUREMENTS, Column.MEASURED):
        if not measurement.zero_is_unknown:  # To the detectors, 0 explains nothing, while one NaN would spoil a mean.
            values[:, index] = np.nan_to_num(values[:, index])
    phases = values[:, Column.PHASES : Column.HOST_BOUND]
    given = [index for index, phase in enumerate(STEP_PHASES) if phase.value in sheet.columns]
    unknown = np.isnan(phases[:, given]).all(axis=1) & bool(given)
    lacks_wait = np.isnan(values[:, column(Phase.WAIT)]) | (bool(given) and Phase.WAIT.value not in sheet.columns)
    np.nan_to_num(phases, copy=False)
    for row in np.flatnonzero(phases.sum(axis=1) > OVERRUN * values[:, Column.SECONDS] + 1e-3)[:1]:
        raise sheet.error(int(row), "the phases add up to far more than seconds. Are they all in seconds?")
    rest = np.where(lacks_wait, column(Phase.WAIT), column(Phase.OTHER))
    values[np.arange(len(values)), rest] += np.maximum(values[:, Column.SECONDS] - phases.sum(axis=1), 0)
    values[unknown, Column.SECONDS] = np.nan
    return values


def _groups(sheet: Sheet, ranks: list[int]) -> Iterator[tuple[int, list[int]]]:
    """Yield each step in order, with the indices of its rows."""
    steps: dict[int, dict[int, int]] = {}
    for row, (step, rank) in enumerate(zip(sheet.whole_numbers("step"), ranks, strict=True)):
        if (first := steps.setdefault(step, {}).setdefault(rank, row)) != row:
            raise sheet.error(row, f"step {step} of rank {rank} is on line {sheet.lines[first]} too")
    return ((step, list(steps[step].values())) for step in sorted(steps))
