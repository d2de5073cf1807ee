"""Lays out a job's advice in full for a terminal, as `advise`, `report` and `analyze` print it."""

from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.text import Text

from rankwatch.base.text import plural, printable
from rankwatch.detectors.words import line_row
from rankwatch.schema.advice import Advice, AdviceReport
from rankwatch.views.advice import all_changes, basis, combined_ratio, gain, heading, headline

PROSE_WIDTH = 100  # Longer lines are hard to read, however wide the terminal is.
_INDENT = " " * len("  change   ")


def render_advice(report: AdviceReport, name: str = "This job", *, limit: int | None = None) -> RenderableType:
    """The verdict, each entry up to `limit` with its line and its change, and what they give together."""
    parts: list[RenderableType] = [_Prose("", headline(report, name), "bold")]
    shown, count = report.advice[:limit], len(report.advice)
    for entry in shown:
        parts += ["", *_entry(entry)]
    parts += [""] * bool(shown)
    if count > len(shown):
        parts.append(_Prose("", f"`rankwatch advise` has {plural(count - len(shown), 'smaller gain')} too."))
    together = f"{gain(combined_ratio(report))} with {all_changes(count)}. " if count > 1 else ""
    parts += [_Prose("", sentence) for sentence in (together + basis(report), *report.missing)]
    return Group(*parts)


def _entry(entry: Advice) -> Iterator[RenderableType]:
    yield Text(printable(heading(entry)), "bold green")
    yield _Prose("  why      ", entry.summary)
    if where := entry.where:
        label, place = line_row(where)
        yield _verbatim(f"  {label}".ljust(len(_INDENT)), place)
    if entry.source:
        yield _verbatim(_INDENT, entry.source)
    for index, code in enumerate(entry.change.expandtabs(4).split("\n")):
        yield _verbatim(_INDENT if index else "  change   ", code, "cyan")


def _verbatim(label: str, text: str, style: str = "") -> Text:
    """A line that is never wrapped or cut, so that it can be copied."""
    return Text.assemble(label, (printable(text), style), no_wrap=True, overflow="ignore")


@dataclass(frozen=True)
class _Prose:
    """Text that wraps, with its later lines indented past the label."""

    label: str
    text: str
    style: str = ""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        width = max(min(options.max_width, PROSE_WIDTH) - len(self.label), 1)
        for index, line in enumerate(Text(printable(self.text), self.style).wrap(console, width)):
            line.rstrip()
            yield Text.assemble(_INDENT[: len(self.label)] if index else self.label, line)
