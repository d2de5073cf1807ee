"""Reads a run folder: judges its saved steps with this release's detectors, and adds what only the live job could see.

Steps show who is slow. They don't show hangs, crashes, GPU faults or source lines, so those come from the findings
that the hub saved.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np

from rankwatch.advice.saved import RESTART_GAP_SECONDS
from rankwatch.base.text import plural
from rankwatch.detectors.speed.source_line import keep_line
from rankwatch.readers.analysis import Analysis
from rankwatch.readers.files import holds_runs
from rankwatch.readers.replay import TOO_SHORT, RecordedJob, replay, too_short
from rankwatch.readers.saved_advice import advice_of
from rankwatch.runs.run_folder import Run, open_run
from rankwatch.runs.saved import entries_of
from rankwatch.runs.step_log import Entry
from rankwatch.schema.finding import Finding, Kind, Place, State
from rankwatch.schema.phases import Phase
from rankwatch.schema.slot import Column
from rankwatch.state.window import COLUMNS, Floats, Row

READS = "a run folder, or the folder above it"
SHOWN_BY_STEPS = frozenset({Kind.STRAGGLER, Kind.SLOWDOWN, Kind.IMBALANCE, Kind.INPUT_BOUND})
# What the step log must hold of a saved finding's steps for their verdict to overrule it. A long run's early steps are
# merged into few entries, and a damaged log lacks some.
MIN_ENTRIES_TO_OVERRULE = 32  # Twice the steps that a straggler must last in a long, steady table.
MIN_SHARE_TO_OVERRULE = 0.9  # The last few steps of a killed job are often unsaved.


def accepts(path: Path) -> bool:
    return path.is_dir() and holds_runs(path)


def read(path: Path) -> Analysis:
    """Every finding's times are Unix times, as in the run folder."""
    run = open_run(path)
    entries = [entry for entry in entries_of(run) if not np.isnan(_values(entry)[:, Column.SECONDS]).all()]
    findings, overruled = _combine(_judge(run, entries), run, entries)
    notes = [f"Judged {plural(sum(entry.steps for entry in entries), 'saved step')} of {run.path}."]
    if overruled:
        names = ", ".join(finding.id for finding in overruled)
        notes.append(f"Left out, since the saved steps don't confirm it: {names}. `rankwatch report` shows it.")
    return Analysis(findings, tuple(notes), advice=advice_of(run))


def _values(entry: Entry) -> Floats:
    """The entry as a table of rank by `Column`. As in a live step, an unknown measurement is 0."""
    values = np.zeros((entry.ranks, Column.SIZE), np.float32)
    values[:, list(COLUMNS.values())] = entry.table()
    measured = ~np.isnan(values[:, Column.SECONDS])
    values[measured] = np.nan_to_num(values[measured])  # One NaN would spoil the detectors' means.
    return values


def _judge(run: Run, entries: list[Entry]) -> list[Finding]:
    """Judge the steps of each world size apart, since a resize changes every step's time without being a fault."""
    usable = entries[:1] + [entry for before, entry in pairwise(entries) if not _is_warm_up(before, entry)]
    stretches = [list(stretch) for _, stretch in groupby(usable, lambda entry: entry.ranks)]
    findings: list[Finding] = []
    unjudged: list[Finding] = []
    for stretch in stretches:
        found = _judge_stretch(run, stretch)
        unjudged += [finding for finding in found if finding.cause == TOO_SHORT]
        findings = _after_resize(findings, [f for f in found if f.cause != TOO_SHORT], stretch[0].time)
    if len(unjudged) == len(stretches):
        findings.append(replace(unjudged[-1] if unjudged else too_short([], 0, "run"), opened_at=run.status.updated_at))
    return findings


def _is_warm_up(before: Entry, entry: Entry) -> bool:
    """Whether this is the first step after a restart. The detectors skip such a step live, since it is always slow."""
    idle_seconds = entry.time - before.time - float(np.nanmax(_values(entry)[:, Column.SECONDS]))
    return entry.steps == 1 and (entry.ranks != before.ranks or idle_seconds > RESTART_GAP_SECONDS)


def _judge_stretch(run: Run, entries: list[Entry]) -> list[Finding]:
    measured, step_seconds = np.zeros(entries[0].ranks, bool), []
    for entry in entries:
        seconds = _values(entry)[:, Column.SECONDS]
        measured |= ~np.isnan(seconds)
        step_seconds.append(float(np.nanmax(seconds)))
    roles = {rank.rank: rank.role for rank in run.status.ranks}
    job = RecordedJob.of_recording({rank: roles.get(rank, "") for rank in np.flatnonzero(measured).tolist()})
    assert isinstance(job, RecordedJob)

    def rows() -> Iterator[Row]:
        table = np.full((job.world_size, Column.SIZE), np.nan, np.float32)
        for entry in entries:
            values = _values(entry)[: job.world_size]
            known = ~np.isnan(values[:, Column.SECONDS])
            table[known] = values[known]  # A rank that a step lacks keeps its last figures, as in a step table.
            yield Row(entry.step, entry.steps, table.copy())

    steps = np.array([entry.steps for entry in entries], float)
    elapsed, times = np.cumsum(steps * step_seconds), [entry.time for entry in entries]

    def unix_time(training_seconds: float) -> float:
        return float(np.interp(training_seconds, elapsed, times))

    return [
        replace(f, opened_at=unix_time(f.opened_at), resolved_at=f.resolved_at and unix_time(f.resolved_at))
        for f in replay(job, rows(), np.array(step_seconds), steps, "run")
    ]


def _after_resize(earlier: list[Finding], later: list[Finding], resized_at: float) -> list[Finding]:
    """Join two stretches' findings. One that was open at the resize either goes on as a later one, or ends there."""
    ended, later = [], list(later)
    for finding in earlier:
        index = next((i for i, other in enumerate(later) if _blames_the_same(finding, other)), None)
        if finding.state is State.RESOLVED:
            ended.append(finding)
        elif index is None:
            ended.append(replace(finding, state=State.RESOLVED, resolved_at=resized_at))
        else:
            later[index] = replace(later[index], step=finding.step, opened_at=finding.opened_at)
    return ended + later


def _combine(judged: list[Finding], run: Run, entries: list[Entry]) -> tuple[list[Finding], list[Finding]]:
    """The findings to show, oldest first, and the saved ones that the steps overrule."""
    unmatched = {finding.id: finding for finding in run.findings}
    taken_ids, numbers = set(unmatched), Counter[Kind]()
    findings = []
    for finding in judged:
        same = [saved for saved in run.findings if _is_same_fault(saved, finding, entries)]
        if not same and _was_ruled_out(finding, run):
            continue
        for saved in sorted(same, key=lambda saved: (saved.phase is finding.phase, saved.where is not None))[-1:]:
            finding = _with_live_details(finding, saved)
        # A saved id is kept, since it names the finding's evidence file.
        ids = [saved.id for saved in same if unmatched.pop(saved.id, None)]
        while not ids:
            numbers[finding.kind] += 1
            ids = list({f"{finding.kind.value}-{numbers[finding.kind]}"} - taken_ids)
        findings.append(_with_places(replace(finding, id=ids[0]), run))
    overruled: list[Finding] = []
    for saved in unmatched.values():
        is_shown = saved.kind in SHOWN_BY_STEPS and not saved.evidence.get("equal_loaders")
        is_overruled = is_shown and _has_steps_of(saved, run, entries)
        (overruled if is_overruled else findings).append(saved)
    return sorted(findings, key=lambda finding: finding.opened_at), overruled


def _was_ruled_out(judged: Finding, run: Run) -> bool:
    """Whether the hub knew better from what the step log lacks: the work of a step, or how busy the loaders were."""
    if "usual_seconds" in judged.evidence and any(saved.kind is Kind.WORK_CHANGED for saved in run.findings):
        return True
    is_uneven_data = judged.kind in (Kind.STRAGGLER, Kind.IMBALANCE) and judged.phase is Phase.DATA
    return is_uneven_data and any(saved.evidence.get("equal_loaders") for saved in run.findings)


def _blames_the_same(one: Finding, other: Finding) -> bool:
    same_ranks = not one.ranks or not other.ranks or not set(one.ranks).isdisjoint(other.ranks)
    return one.kind is other.kind and same_ranks


def _is_same_fault(saved: Finding, judged: Finding, entries: Sequence[Entry]) -> bool:
    if saved.kind not in SHOWN_BY_STEPS or not _blames_the_same(saved, judged):
        return False
    (first, last), (other_first, other_last) = _span(saved, entries), _span(judged, entries)
    return first <= other_last and other_first <= last


def _span(finding: Finding, entries: Sequence[Entry]) -> tuple[float, float]:
    """The first and the last step of a finding. The last is infinite if it outlasts the saved steps."""
    first = finding.step or _step_at(finding.opened_at, entries)
    if finding.resolved_at is None or finding.resolved_at > entries[-1].time:
        return first, np.inf
    return first, _step_at(finding.resolved_at, entries)


def _step_at(unix_time: float, entries: Sequence[Entry]) -> int:
    return entries[min(bisect_left(entries, unix_time, key=lambda entry: entry.time), len(entries) - 1)].step


def _has_steps_of(saved: Finding, run: Run, entries: Sequence[Entry]) -> bool:
    """Whether enough of a saved finding's steps are in the step log to judge it again."""
    if not entries:
        return False
    first, last = _span(saved, entries)
    steps = [entry.steps for entry in entries if first <= entry.step <= last]
    wanted = min(last, run.status.steps) - first
    return len(steps) >= MIN_ENTRIES_TO_OVERRULE and sum(steps) >= MIN_SHARE_TO_OVERRULE * wanted


def _with_live_details(judged: Finding, saved: Finding) -> Finding:
    """Add what the hub learned from the live processes: the source line, the cause and the culprit's pid."""
    finding = keep_line(saved, judged)
    if saved.where and not finding.where:  # The line belongs to another phase or rank, so it is not this finding's.
        return replace(finding, details=(*finding.details, ("live", f"{saved.summary}, at {saved.where}")))
    if (saved.ranks, saved.phase) != (judged.ranks, judged.phase):
        return finding
    live = dict(saved.details)
    details = [(label, live.get(label, text) if label == "culprit" else text) for label, text in finding.details]
    if saved.cause and not judged.cause:
        details += [row for row in saved.details if row[0] not in dict(details)]
        finding = replace(finding, cause=saved.cause, advice=saved.advice, evidence=saved.evidence | finding.evidence)
    return replace(finding, details=tuple(details), places=saved.places, nodes=saved.nodes)


def _with_places(finding: Finding, run: Run) -> Finding:
    """Name the culprits' nodes and GPUs from the run's status, unless a saved finding has named them."""
    if finding.nodes:
        return finding
    known = {rank.rank: Place(rank.rank, rank.node, rank.gpu) for rank in run.status.ranks}
    places = tuple(known.get(place.rank, place) for place in finding.places)
    return replace(finding, places=places, nodes=tuple(sorted({place.node for place in places if place.node})))
