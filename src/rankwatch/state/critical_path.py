"""Adds up where the time on the job's critical path went, over the whole run and in constant memory.

A step takes as long as its busiest rank, plus the transfer. If some work were removed, another rank might be the
busiest. So for every step this keeps the times of a few ranks, called contenders: the busiest, and the one that would
be busiest without each part of the work. The sums of their times predict the step time after any change.
"""

from dataclasses import dataclass, field
from enum import Enum

import numpy as np
from numpy.typing import NDArray

from rankwatch.schema.phases import Phase
from rankwatch.schema.slot import RECORD_NAMES, Column
from rankwatch.state.window import COMPILING_STEPS, Batch, Floats, column

NOTABLE_SHARE = 0.05  # A part occurs in a step if it takes this share. Less could never be worth advice.
MAX_BLAMED_RANKS = 16  # A loss that moves among more ranks than this is the whole job's.


class Part(str, Enum):
    """A part of a rank's own work. The parts don't overlap, and with `wait` they add up to the step."""

    INPUT = "input"  # The phase `data`, less the next part.
    EPOCH_START = "epoch_start"
    SCRIPT = "script"  # The phase `other`.
    GC = "gc"  # This and the next are taken out of the phases that they interrupt.
    COMPILE = "compile"
    CHECKPOINT = "checkpoint"
    EVAL = "eval"
    PASSES = "passes"  # Forward and backward.
    REST = "rest"  # The optimizer, and any other phase.


PARTS = tuple(Part)
COMPUTE = [PARTS.index(Part.PASSES), PARTS.index(Part.REST)]
# The busiest rank, the busiest without each part before `PASSES`, without its compute, and with only its compute.
CONTENDERS = 1 + COMPUTE[0] + 2
_EPOCH_START, _RUNTIME_IN_DATA, _RUNTIME_IN_OTHER = (
    RECORD_NAMES.index(name) for name in ("epoch_start_seconds", "runtime_in_data_seconds", "runtime_in_other_seconds")
)
_HOST_BOUND = Column.HOST_BOUND - Column.PHASES  # From a phase's column to that of its host-bound time.


@dataclass
class PartTotals:
    """One part's time. Every number of seconds is a sum over steps."""

    contenders: list[float] = field(default_factory=lambda: [0.0] * CONTENDERS)  # Seconds of each contender.
    mean_seconds: float = 0.0  # Of the mean rank.
    most_seconds: float = 0.0  # Of whichever rank had most in each step.
    longest_seconds: float = 0.0  # The most in any one row.
    occurrences: int = 0  # The rows in which it was notable.
    late_occurrences: int = 0  # Those after the first `COMPILING_STEPS` steps of their attempt.
    first_step: int = 0  # Of the first and the last such row, counted in `CriticalPath.steps`.
    last_step: int = 0
    excess_by_rank: dict[int, float] = field(default_factory=dict)  # Seconds above the mean, when that rank had most.


@dataclass
class CriticalPath:
    """Totals over every timed step, except the first of each attempt and those that were profiled."""

    steps: int = 0
    rows: int = 0
    seconds: float = 0.0
    merged_seconds: float = 0.0  # In rows that are the mean of several steps.
    transfer_seconds: float = 0.0  # The least wait of any rank. The last to arrive waits only for the transfer.
    wait_seconds: float = 0.0  # The mean wait.
    # On a GPU, the time in `other`, and in forward, backward and the optimizer, after which it waited for the host.
    host_bound_script_seconds: float = 0.0
    host_bound_compute_seconds: float = 0.0
    mean_size: float = 0.0  # Of the ranks' batches, in elements or tokens.
    largest_size: float = 0.0
    parts: dict[str, PartTotals] = field(default_factory=dict)  # By the value of `Part`.

    def part(self, part: Part) -> PartTotals:
        return self.parts.setdefault(part.value, PartTotals())

    def add_batch(self, batch: Batch) -> None:
        kept = [index for index, row in enumerate(batch.rows) if row.step > row.steps and not row.profiled]
        if kept:
            last_steps, steps = np.array([(batch.rows[index].step, batch.rows[index].steps) for index in kept]).T
            self.add(batch.values if len(kept) == len(batch.rows) else batch.values[kept], last_steps, steps)

    def add(self, values: Floats, last_steps: NDArray[np.intp], steps: NDArray[np.intp]) -> None:
        """Add a table of row by rank by `Column`, with each row's last step and its number of steps."""
        known = np.isfinite(values[:, :, Column.SECONDS] + values[:, :, column(Phase.WAIT)])
        if not known.all():
            timed = known.any(axis=1)
            values = np.where(known[:, :, None], values, 0)[timed]
            known, last_steps, steps = known[timed], last_steps[timed], steps[timed]
            if not len(steps):
                return
        weights = steps / known.sum(axis=1)

        def total(table: Floats) -> float:
            return float(table.sum(axis=1) @ weights)

        def host_bound(*phases: Phase) -> float:
            return sum(total(values[:, :, column(phase) + _HOST_BOUND]) for phase in phases)

        seconds, wait = values[:, :, Column.SECONDS], values[:, :, column(Phase.WAIT)]
        self._add_parts(_parts_of(values), known, seconds.max(axis=1), last_steps, steps)
        self.steps += int(steps.sum())
        self.rows += len(steps)
        self.seconds += total(seconds)
        self.merged_seconds += total(seconds * (steps > 1)[:, None])
        self.transfer_seconds += float(np.where(known, wait, np.inf).min(axis=1) @ steps)
        self.wait_seconds += total(wait)
        self.host_bound_script_seconds += host_bound(Phase.OTHER)
        self.host_bound_compute_seconds += host_bound(Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER)
        sizes = np.maximum(values[:, :, Column.ELEMENTS], values[:, :, Column.TOKENS])
        self.mean_size += total(sizes)
        self.largest_size += float(sizes.max(axis=1) @ steps)

    def _add_parts(
        self,
        parts: Floats,
        known: NDArray[np.bool_],
        step_seconds: Floats,
        last_steps: NDArray[np.intp],
        steps: NDArray[np.intp],
    ) -> None:
        """`parts` is part by row by rank, and 0 for a rank that isn't `known`."""
        busy, compute = parts.sum(axis=0), parts[COMPUTE].sum(axis=0)
        rows = np.arange(len(steps))
        scores = (busy, *(busy - part for part in parts[: COMPUTE[0]]), busy - compute, compute)
        contenders = parts[:, rows, np.array([score.argmax(axis=1) for score in scores])] @ steps
        most, mean = parts.max(axis=2) * steps, parts.sum(axis=2) / known.sum(axis=1) * steps
        blamed, positions = parts.argmax(axis=2), self.steps + steps.cumsum()
        for index, totals in enumerate(map(self.part, PARTS)):
            totals.contenders = (contenders[index] + totals.contenders).tolist()
            totals.mean_seconds += float(mean[index].sum())
            totals.most_seconds += float(most[index].sum())
            notable = np.flatnonzero(most[index] > NOTABLE_SHARE * step_seconds * steps)
            if len(notable):
                totals.longest_seconds = max(totals.longest_seconds, float(most[index].max()))
                totals.occurrences += len(notable)
                totals.late_occurrences += int((last_steps[notable] > COMPILING_STEPS).sum())
                totals.first_step = totals.first_step or int(positions[notable[0]])
                totals.last_step = int(positions[notable[-1]])
                _blame(totals, np.bincount(blamed[index], most[index] - mean[index]).astype(float))


def _blame(totals: PartTotals, excess: Floats) -> None:
    """Add each rank's excess, and keep only the ranks that have most."""
    by_rank = totals.excess_by_rank
    ranks = np.flatnonzero(excess > 0)
    for rank in ranks[excess[ranks].argsort()[-MAX_BLAMED_RANKS:]].tolist():
        by_rank[rank] = by_rank.get(rank, 0.0) + float(excess[rank])
    for rank in sorted(by_rank, key=by_rank.__getitem__)[:-MAX_BLAMED_RANKS]:
        del by_rank[rank]


def _parts_of(values: Floats) -> Floats:
    """Split each rank's own work into `PARTS`. The result is part by row by rank."""

    def phase(phase: Phase) -> Floats:
        return values[:, :, column(phase)]

    gc, compiling = values[:, :, Column.GC_SECONDS], values[:, :, Column.COMPILE_SECONDS]
    passes, checkpoint = phase(Phase.FORWARD) + phase(Phase.BACKWARD), phase(Phase.CHECKPOINT)
    named = phase(Phase.DATA) + phase(Phase.OTHER) + passes + checkpoint + phase(Phase.EVAL)
    rest = np.maximum(values[:, :, Column.SECONDS] - phase(Phase.WAIT) - named, 0)
    # The collector's and the compiler's time is in the phases too. Where the probe doesn't say in which, it is taken
    # from the passes first.
    runtime = gc + compiling
    left = runtime.copy()
    net = []
    for gross, most in (
        (phase(Phase.DATA), values[:, :, _RUNTIME_IN_DATA]),
        (phase(Phase.OTHER), values[:, :, _RUNTIME_IN_OTHER]),
        (phase(Phase.EVAL), compiling),  # Evaluation compiles the model anew.
        (passes, runtime),
        (rest, runtime),
    ):
        taken = np.minimum(np.minimum(gross, most), left)
        left -= taken
        net.append(gross - taken)
    data, script, evaluation, net_passes, net_rest = net
    found = 1 - left / np.maximum(runtime, 1e-9)
    epoch_start = np.minimum(values[:, :, _EPOCH_START], data)
    avoidable = data - epoch_start, epoch_start, script, gc * found, compiling * found, checkpoint, evaluation
    return np.stack([*avoidable, net_passes, net_rest])
