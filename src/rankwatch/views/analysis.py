"""The result of `rankwatch analyze`, for the terminal and as JSON."""

from collections.abc import Sequence
from dataclasses import replace

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rankwatch.base.text import plural, printable
from rankwatch.readers.analysis import Analysis
from rankwatch.schema.advice import Verdict
from rankwatch.schema.finding import State
from rankwatch.schema.traces import RankTimes
from rankwatch.views.advice import json_fields
from rankwatch.views.advice_text import render_advice
from rankwatch.views.report import LISTED_RANKS, render_findings
from rankwatch.views.terminal import milliseconds


def as_fields(analysis: Analysis) -> dict[str, object]:
    notes = {"notes": analysis.notes} if analysis.notes else {}
    advice = json_fields(analysis.advice) if analysis.advice else {"advice": []}
    ranks = {"ranks": analysis.ranks} if analysis.ranks else {}
    return {"findings": analysis.findings, **notes, **advice, **ranks}


def render(analysis: Analysis) -> RenderableType:
    # A log doesn't say how long a fault lasted. One that a restart ended is shown whole, with a row that says so.
    findings = [replace(each, state=State.OPEN) if each.resolved_at is None else each for each in analysis.findings]
    parts = [render_findings(findings)] if findings or not analysis.ranks else []
    if analysis.ranks and (advice := analysis.advice) is not None:
        if advice.verdict is Verdict.TOO_SHORT:
            parts += map(Text, advice.missing)
        else:
            parts += [*[""] * bool(parts), _table(analysis.ranks), "", render_advice(advice)]
    return Group(*parts, *(Text(printable(note), no_wrap=True, overflow="ignore") for note in analysis.notes))


def _table(ranks: Sequence[RankTimes]) -> RenderableType:
    """Each rank's GPU time. Of many ranks, it lists those with least time in NCCL, since the others wait for them."""
    table = Table(title="Milliseconds on each GPU", title_justify="left", box=None, padding=(0, 1, 0, 0))
    for heading in ("rank", "trace", "compute", "idle", "communication", "overlapped", "waiting", "transfer"):
        table.add_column(heading, justify="right", no_wrap=True)
    shown = sorted(ranks, key=lambda each: each.communication_seconds or 0)[:LISTED_RANKS]
    for each in sorted(shown, key=lambda each: each.rank):
        table.add_row(
            str(each.rank),
            *map(milliseconds, (each.seconds, each.compute_seconds, each.idle_seconds, each.communication_seconds)),
            "-" if each.overlap_ratio is None else f"{each.overlap_ratio:.0%}",
            *map(milliseconds, (each.waiting_seconds, each.transfer_seconds)),
        )
    if len(ranks) == len(shown):
        return table
    return Group(table, f"Left out: {plural(len(ranks) - len(shown), 'rank')} with more communication. --json has all.")
