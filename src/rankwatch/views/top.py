"""Draws the overview in a terminal for `rankwatch top`, worst ranks first."""

import time
from collections.abc import Callable

from rich.console import Console, Group, RenderableType
from rich.text import Text

from rankwatch.base.text import amount, duration, plural, printable, size
from rankwatch.schema.finding import Finding, State
from rankwatch.schema.overview import GpuRow, Overview, RankRow, Span
from rankwatch.schema.phases import OWN_PHASES, Phase
from rankwatch.schema.rank import RankState
from rankwatch.schema.status import Use
from rankwatch.views.advice import brief_rows
from rankwatch.views.phase_styles import style_of
from rankwatch.views.terminal import milliseconds

FINDINGS_SHARE = 0.45  # Findings take at most this share of the screen's lines, so that the worst ranks always show.
NODE_WIDTH = 12  # The node column's width at 80 columns. It gets a quarter of any further width.
_TONES = {"good": "green", "info": "cyan", "warning": "yellow", "critical": "red", "plain": "default"}
_Marks = dict[Phase, tuple[str, str]]  # The character and the style of each phase's bar, in the order of drawing.
_SPARKS = "▁▂▃▄▅▆▇"
_PLAIN_PHASES = (Phase.DATA, Phase.FORWARD, Phase.BACKWARD)  # Those that always get a column where there are no bars.


def screen(overview: Overview, console: Console, *, first: int = 0, lost: bool = False) -> RenderableType:
    """Draw one full screen. The table starts at row `first`, and `lost` means that the hub no longer answers."""
    width, height = console.size
    lines = [_title(overview, lost), _figures(overview)]
    lines += _spark_line(overview, width) * (not console.options.ascii_only) + _gauge_lines(overview)
    findings = [line for finding in _open(overview) for text in _block(finding) for line in _wrap(text, console)]
    if len(findings) > (room := max(int(FINDINGS_SHARE * height), 1)):
        findings[room - 1 :] = [Text("  … `rankwatch report` has the rest", "dim")]
    lines += [Text(), *findings] * bool(findings)
    if len(advice := _advice_lines(overview)) + len(findings) < room:  # Findings and the worst ranks matter more.
        lines += [Text(), *advice] * bool(advice)
    lines.append(Text())
    for line in lines:
        line.no_wrap, line.overflow = True, "ellipsis"
    rows = overview.ranks[first : first + max(height - len(lines) - 2, 1)]
    marks = _marks(overview, console)
    keys = (
        f"{first + 1}-{first + len(rows)} of {len(overview.ranks):,}, j/k scroll, "
        if len(rows) < len(overview.ranks)
        else ""
    )
    footer = Text(no_wrap=True, overflow="ellipsis").append(f"{keys}q quits ", "dim")
    for phase, (mark, style) in marks.items():
        if any(_seconds(overview, row, phase) for row in rows):
            footer.append(f" {mark}", style).append(f" {style_of(phase).heading}")
    return Group(*lines, _table(overview, rows, width, marks), footer)


def plain(overview: Overview, console: Console) -> str:
    """Format every open finding and every rank as plain text, with figures in place of bars."""
    lines = [_title(overview, lost=False), _figures(overview), *_gauge_lines(overview), Text()]
    for finding in _open(overview):
        lines += [*(line for text in _block(finding) for line in _wrap(text, console)), Text()]
    if advice := _advice_lines(overview):
        for line in advice:
            line.truncate(console.width, overflow="crop")
        lines += [*advice, Text()]
    lines.append(_table(overview, overview.ranks, console.width, None))
    return "\n".join(line.plain.rstrip() for line in lines)


def _marks(overview: Overview, console: Console) -> _Marks:
    phases = sorted(map(Phase.named, overview.phase_names), key=lambda phase: phase is Phase.WAIT)
    if console.color_system is None or console.no_color or console.options.ascii_only:
        return {phase: (style_of(phase).letter, style_of(phase).terminal) for phase in phases}
    return {phase: ("·" if phase is Phase.WAIT else "▆", style_of(phase).terminal) for phase in phases}


def _plain_phases(overview: Overview) -> list[Phase]:
    """The phases that get a column of figures: the usual ones, and any own work that the script marks as a section."""
    marked = [phase for phase in OWN_PHASES if phase.spec.set_by_section and phase not in _PLAIN_PHASES]
    used = [phase for phase in marked if any(_seconds(overview, row, phase) for row in overview.ranks)]
    return [*_PLAIN_PHASES, *used, Phase.WAIT]


def _title(overview: Overview, lost: bool) -> Text:
    text, tone = ("Connection lost", "critical") if lost else (overview.verdict.text, overview.verdict.tone)
    title = Text().append(printable(text), f"bold {_TONES.get(tone, '')}")
    ending = {"finished": ", finished", "failed": ", cut short"}.get(overview.status.state.value, "")
    if (end := overview.end) is not None:
        ending = f" {printable(end.text)} at {time.strftime('%H:%M:%S', time.localtime(end.at))}"
    return title.append(f"  {printable(overview.status.run)}{ending}", "dim")


def _figures(overview: Overview) -> Text:
    status = overview.status
    if not status.steps:
        return Text(f"{len(overview.ranks):,} of {status.world_size or 'the'} ranks have reported. No step has ended.")
    parts = [plural(status.world_size, "rank"), f"step {status.steps:,}"]
    if overview.paused_seconds:
        parts.append(f"none for {duration(overview.paused_seconds)}")
        if status.paused_seconds and (total := sum(status.rank_seconds.values())):
            parts.append(f"{status.rank_seconds[Use.PAUSES.value] / total:.0%} of the run lost to pauses")
        return Text(", ".join(parts))
    parts += [f"{duration(overview.step_seconds)} a step"] if overview.step_seconds else []
    rates = (status.samples_per_second, "samples"), (status.tokens_per_second, "tokens")
    return Text(", ".join(parts + [f"{amount(rate)} {unit}/s" for rate, unit in rates if rate]))


def _spark_line(overview: Overview, width: int) -> list[Text]:
    series, label = overview.pace.get(Span.RECENT, overview.pace[Span.RUN]), "pace "
    rates = series.lines["steps_per_second"][-max(width - 20, 1) :]
    if not (best := max((rate or 0 for rate in rates), default=0)):
        return []
    sparks = "".join(_SPARKS[round((len(_SPARKS) - 1) * rate / best)] if rate else " " for rate in rates)
    span = f" last {duration(len(rates) * series.width_seconds)}"
    return [Text.assemble((label, "dim"), (sparks, "color(244)"), (span, "dim"))]


def _gauge_lines(overview: Overview) -> list[Text]:
    gauges, parts = overview.gauges, []
    if gauges.rates:
        first = gauges.rates[0]
        same = [row for row in gauges.rates if (row.optimizer, row.group) == (first.optimizer, first.group)]
        parts.append(f"lr {first.value:.3g}" + "".join(f" ({row.value:.3g} on {row.ranks})" for row in same[1:2]))
    history = gauges.history.get(Span.RECENT) or gauges.history.get(Span.RUN)
    for name, line, limit in (
        ("node", "node_bytes", gauges.node_limit_bytes),
        ("GPU", "gpu_bytes", gauges.gpu_limit_bytes),
    ):
        used = [value for value in history.lines.get(line, []) if value] if history else []
        if used and limit:
            parts.append(f"fullest {name} {used[-1] / limit:.0%} of {size(limit)}")
    return [Text(printable(", ".join(parts)))] * bool(parts)


def _advice_lines(overview: Overview) -> list[Text]:
    rows = brief_rows(overview.advice, "rankwatch advise")
    return [Text.assemble((f"{label:<8}", "bold green"), printable(text)) for label, text in rows]


def _open(overview: Overview) -> list[Finding]:
    return [finding for finding in overview.findings if finding.state is State.OPEN]


def _block(finding: Finding) -> list[tuple[str, Text]]:
    """A finding's lines, each with its label."""
    heading = Text(printable(f"{finding.kind.value.upper()}: {finding.summary}"), _TONES[finding.severity.value])
    rows = [*finding.details, ("advice", finding.advice)]
    return [("", heading), *((f"  {printable(label):<8} ", Text(printable(text))) for label, text in rows)]


def _wrap(labelled: tuple[str, Text], console: Console) -> list[Text]:
    label, text = labelled
    lines = text.wrap(console, max(console.width - len(label), 1))
    return [Text.assemble((" " * len(label) if index else label, "dim"), line) for index, line in enumerate(lines)]


def _table(overview: Overview, rows: tuple[RankRow, ...], width: int, marks: _Marks | None) -> Text:
    bars = marks is not None
    gpus = {gpu.rank: gpu for gpu in overview.gauges.gpus if gpu.rank is not None}
    node_width = NODE_WIDTH + max(width - 80, 0) // 4
    columns: dict[str, Callable[[RankRow], str]] = {
        "rank": lambda row: f"{'!' if row.blamed else ''}{row.rank}",
        "node": lambda row: _tail(printable(row.node), node_width),
        "last in" if overview.end else "now in": _doing_cell,
        "step ms": lambda row: milliseconds(row.step_seconds),
    }
    for phase in [Phase.WAIT] if bars else _plain_phases(overview):
        columns[style_of(phase).heading] = _phase_cell(overview, phase)
    columns["behind"] = lambda row: "-" if row.behind_ratio is None else f"{row.behind_ratio:.0%}"
    columns["memory"] = _memory_cell
    if gpus:
        columns["GPU"] = lambda row: _gpu_cell(gpus.get(row.rank))
    cells = [[cell(row) for cell in columns.values()] for row in rows]
    widths = [max(map(len, column)) for column in zip(columns, *cells, strict=True)]
    if bars:  # The phase changes all the time, so its column has a fixed width that keeps the others still.
        widths[2] = len(RankState.FINISHED.value)
    bar_width = width - sum(widths) - len(widths)
    longest = max((sum(row.phases or ()) for row in overview.ranks), default=0)

    def line(texts: list[str]) -> str:
        return " ".join(
            t.ljust(w) if i in (1, 2) else t.rjust(w) for i, (t, w) in enumerate(zip(texts, widths, strict=True))
        )

    text = Text(no_wrap=True, overflow="crop").append(line(list(columns)), "dim")
    for row, texts in zip(rows, cells, strict=True):
        text.append("\n" + line(texts), f"bold {_TONES[row.blamed.value]}" if row.blamed else "")
        if marks and row.phases and longest and bar_width > 0:
            text.append(" ").append(_bar(overview, row, bar_width / longest, marks))
    return text


def _bar(overview: Overview, row: RankRow, cells_per_second: float, marks: _Marks) -> Text:
    bar, seconds = Text(), 0.0
    for phase, (mark, style) in marks.items():
        seconds += _seconds(overview, row, phase) or 0
        bar.append(mark * (round(seconds * cells_per_second) - len(bar)), style)
    return bar


def _seconds(overview: Overview, row: RankRow, phase: Phase) -> float | None:
    if not row.phases:
        return None
    return row.phases[overview.phase_names.index(phase.value)] if phase.value in overview.phase_names else 0.0


def _doing_cell(row: RankRow) -> str:
    return style_of(row.phase).heading if row.doing == row.phase.value else row.doing


def _phase_cell(overview: Overview, phase: Phase) -> Callable[[RankRow], str]:
    return lambda row: milliseconds(_seconds(overview, row, phase))


def _memory_cell(row: RankRow) -> str:
    return "-" if row.memory_bytes is None else size(row.memory_bytes).replace(" ", "").removesuffix("iB")


def _gpu_cell(gpu: GpuRow | None) -> str:
    busy = "-" if gpu is None or gpu.utilization_ratio is None else f"{gpu.utilization_ratio:.0%}"
    return busy if gpu is None or gpu.temperature_celsius is None else f"{busy} {gpu.temperature_celsius:.0f}C"


def _tail(name: str, width: int) -> str:
    """Shorten a host name. It keeps the end of the part before the first dot, which is where names differ."""
    name = name if len(name) <= width or name[0].isdigit() else name.partition(".")[0]
    return name if len(name) <= width else "~" + name[1 - width :]
