"""Words a job's advice: in full for `advise` and `report`, and in a few lines for the summary and `top`."""

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.text import Text

from rankwatch.base.text import duration, name_ranks, plural, printable
from rankwatch.schema.advice import MIN_SPEEDUP_RATIO, Advice, AdviceReport, Verdict

TOP_ENTRIES = 3  # How many are shown where advice is not the only subject.
PROSE_WIDTH = 100  # Longer lines are hard to read, however wide the terminal is.
_INDENT = " " * len("  change   ")


def gain(ratio: float) -> str:
    return f"{ratio:.2f}x"


def headline(report: AdviceReport, name: str = "This job") -> str:
    """The verdict as one sentence, which starts with `name` if there is something to gain."""
    if report.verdict is Verdict.TOO_SHORT:
        return "Too short to judge what would make this job faster."
    if not report.advice:
        scope = " in what could be judged" if report.missing else ""
        return f"Nothing to gain{scope}: rankwatch sees no change that is worth {MIN_SPEEDUP_RATIO - 1:.0%}."
    return f"{name} could run {gain(_combined(report))} as fast, with {plural(len(report.advice), 'change')}."


def basis(report: AdviceReport) -> str:
    """The steps that the verdict rests on, and how long they would take with all the changes."""
    if not report.steps:
        return "There is no step after the first."
    took = f"{plural(report.steps, 'step')} took {duration(report.seconds)}"
    return f"{took}, and would take {duration(report.seconds / _combined(report))}." if report.advice else f"{took}."


def one_line(entry: Advice) -> str:
    """An entry without its change, such as `1.62x from input, at __getitem__, data.py:41`."""
    return _heading(entry) + (f", at {entry.where}" if entry.where else "")


def brief_rows(report: AdviceReport | None, command: str | None) -> list[tuple[str, str]]:
    """A labelled line for each top entry, and one with the `command` that shows the changes. Empty without advice."""
    if report is None or not report.advice:
        return []
    lines, count = map(one_line, report.advice[:TOP_ENTRIES]), len(report.advice)
    last = f"{gain(_combined(report))} with {_all(count)}" if count > 1 else ""
    if command is not None:
        last = f"{last}: {command}" if last else f"see the change: {command}"
    return [("" if index else "to gain", text) for index, text in enumerate([*lines, last]) if text]


def json_fields(report: AdviceReport | None) -> dict[str, object]:
    """The advice as fields to add to another JSON object. Both are null if it couldn't be worked out."""
    rest = msgspec.to_builtins(report)
    return {"advice": rest and rest.pop("advice"), "advice_summary": rest}


def render_advice(report: AdviceReport, name: str = "This job", *, limit: int | None = None) -> RenderableType:
    """The verdict, each entry up to `limit` with its line and its change, and what they give together."""
    parts: list[RenderableType] = [_Prose("", headline(report, name), "bold")]
    shown, count = report.advice[:limit], len(report.advice)
    for entry in shown:
        parts += ["", *_entry(entry)]
    parts += [""] * bool(shown)
    if count > len(shown):
        parts.append(_Prose("", f"`rankwatch advise` has {plural(count - len(shown), 'smaller gain')} too."))
    together = f"{gain(_combined(report))} with {_all(count)}. " if count > 1 else ""
    parts += [_Prose("", sentence) for sentence in (together + basis(report), *report.missing)]
    return Group(*parts)


def _entry(entry: Advice) -> Iterator[RenderableType]:
    yield Text(printable(_heading(entry)), "bold green")
    yield _Prose("  why      ", entry.summary)
    if where := entry.where:
        yield _verbatim("  line     ", f"{where.file}:{where.line}, in {where.function}")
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


def _heading(entry: Advice) -> str:
    return f"{gain(entry.speedup_ratio)} from {entry.kind}" + (f" on {name_ranks(entry.ranks)}" if entry.ranks else "")


def _all(count: int) -> str:
    return "both changes" if count == 2 else f"all {count} changes"


def _combined(report: AdviceReport) -> float:
    return report.combined_speedup_ratio or 1.0
