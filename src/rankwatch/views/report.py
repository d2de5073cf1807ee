"""A run's summary for the terminal."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rankwatch.base.text import PREFIX, amount, plural, printable
from rankwatch.schema.advice import AdviceReport
from rankwatch.schema.finding import Finding, Severity, State
from rankwatch.schema.phases import Phase
from rankwatch.schema.status import RankStatus, Status
from rankwatch.views.advice import TOP_ENTRIES
from rankwatch.views.advice_text import render_advice
from rankwatch.views.console import finding_block, headline, shares
from rankwatch.views.phase_styles import phases_of, style_of
from rankwatch.views.terminal import milliseconds

LISTED_RANKS = 32  # About a screen. Culprits and the ranks that waited least are chosen first.
_STYLES = {Severity.INFO: "cyan", Severity.WARNING: "yellow", Severity.CRITICAL: "red"}


def render(status: Status, findings: Sequence[Finding], advice: AdviceReport | None = None) -> RenderableType:
    parts: list[RenderableType] = [Text(printable(headline(status)), style="bold")]
    parts += [Text(f"  {label:<8} {printable(text)}") for label, text in shares(status)] + [""]
    parts += [render_findings(findings), ""]
    if advice is not None:
        parts += [render_advice(advice, limit=TOP_ENTRIES), ""]
    blamed = {rank for finding in findings for rank in finding.ranks}
    ranks = sorted(
        status.ranks, key=lambda rank: (rank.rank not in blamed, rank.phase_seconds.get(Phase.WAIT.value) or 0)
    )
    parts.append(_table(sorted(ranks[:LISTED_RANKS], key=lambda rank: rank.rank)))
    if len(ranks) > LISTED_RANKS:
        parts.append(f"Left out: {plural(len(ranks) - LISTED_RANKS, 'rank')} that waited longer. --json has all.")
    return Group(*parts)


def render_findings(findings: Sequence[Finding]) -> RenderableType:
    parts: list[RenderableType] = []
    for finding in findings:
        heading, _, rest = finding_block(finding, None).removeprefix(PREFIX).partition("\n")
        parts.append(Text(heading, style=_STYLES[finding.severity] if finding.state is State.OPEN else "dim"))
        parts += [Text(rest)] * bool(rest)
    return Group(*parts) if parts else "No findings."


def _table(ranks: list[RankStatus]) -> Table:
    phases = [phase for phase in phases_of(ranks) if any(rank.phase_seconds.get(phase.value) for rank in ranks)]
    table = Table(title="Milliseconds per step", title_justify="left", box=None, padding=(0, 1, 0, 0))
    for heading in ("rank", "node", "steps", "step", *(style_of(phase).heading for phase in phases), "samples/s"):
        table.add_column(heading, justify="left" if heading == "node" else "right", no_wrap=heading != "node")
    for rank in ranks:
        times = (rank.step_seconds, *(rank.phase_seconds.get(phase.value) for phase in phases))
        table.add_row(
            str(rank.rank),
            Text(printable(rank.node), overflow="fold"),
            str(rank.steps),
            *map(milliseconds, times),
            amount(rank.samples_per_second) if rank.samples_per_second else "-",
        )
    return table
