"""Reads the evidence for advice from a run folder. For a folder of an earlier release, it is built from the steps."""

from collections.abc import Iterator

import numpy as np

from rankwatch.advice.evidence import Evidence
from rankwatch.base.errors import InputError
from rankwatch.runs.run_folder import LOSSES, Run, read_json
from rankwatch.runs.saved import entries_of
from rankwatch.runs.step_columns import convert
from rankwatch.runs.step_log import Entry
from rankwatch.schema.finding import Kind
from rankwatch.schema.measurements import SAVED_COLUMNS
from rankwatch.schema.slot import Column
from rankwatch.state.critical_path import CONTENDERS, CriticalPath
from rankwatch.state.window import BATCH_CELLS, COLUMNS

# A step log doesn't mark restarts. Steps reach the hub within 2 seconds, and new ranks take longer to start.
RESTART_GAP_SECONDS = 5.0


def evidence_of(run: Run) -> Evidence:
    saved = read_json(run.path / LOSSES, Evidence)
    if saved is None:
        return _from_steps(run)
    path = saved.path
    if any(len(part.contenders) != CONTENDERS for part in path.parts.values()) or path.rows > path.steps:
        raise InputError(f"{run.path / LOSSES} is damaged. Delete it, and advice is worked out from the saved steps")
    return saved


def _from_steps(run: Run) -> Evidence:
    path, before, ranks = CriticalPath(), None, run.status.ranks
    for batch in _batches(run):
        saved = np.frombuffer(b"".join([entry.values for entry in batch]), "<f4").reshape(-1, len(batch[0].columns))
        values = np.zeros((len(saved), Column.SIZE), np.float32)
        values[:, list(COLUMNS.values())] = convert(saved, batch[0].columns, SAVED_COLUMNS)
        values[:, Column.MEASURED : Column.PHASES] = np.nan_to_num(values[:, Column.MEASURED : Column.PHASES])
        table = values.reshape(len(batch), -1, Column.SIZE)
        last_steps, steps = np.array([(entry.step, entry.steps) for entry in batch]).T
        times = np.array([(before or batch[0]).time, *(entry.time for entry in batch)])
        idle_seconds = np.diff(times) - steps * np.fmax.reduce(table[:, :, Column.SECONDS], axis=1, initial=0)
        is_first = (last_steps == steps) | ((steps == 1) & (idle_seconds > RESTART_GAP_SECONDS))
        if not is_first.all():
            path.add(table[~is_first], last_steps[~is_first], steps[~is_first])
        before = batch[-1]
    return Evidence(
        path=path,
        world_size=run.status.world_size,
        on_gpus=any(rank.gpu is not None for rank in ranks),
        has_stages=len({rank.role for rank in ranks}) > 1,
        sees_all_ranks=len(ranks) == run.status.world_size,
        sees_waiting=not any(finding.kind is Kind.NOT_MEASURING for finding in run.findings),
        is_from_steps=True,
    )


def _batches(run: Run) -> Iterator[list[Entry]]:
    """The saved steps, in batches that have one number of ranks."""
    batch: list[Entry] = []
    for entry in entries_of(run):
        if batch and (entry.ranks != batch[0].ranks or len(batch) * entry.ranks >= BATCH_CELLS):
            yield batch
            batch = []
        batch.append(entry)
    if batch:
        yield batch
