"""Formats a job's advice as sentences and short lines, for the summary, the page and `top`."""

import msgspec

from rankwatch.base.text import duration, name_ranks, plural
from rankwatch.schema.advice import MIN_SPEEDUP_RATIO, Advice, AdviceReport, Verdict

TOP_ENTRIES = 3  # How many are shown where advice is not the only subject.


def gain(ratio: float) -> str:
    return f"{ratio:.2f}x"


def headline(report: AdviceReport, name: str = "This job") -> str:
    """The verdict as one sentence, which starts with `name` if there is something to gain."""
    if report.verdict is Verdict.TOO_SHORT:
        return "Too short to judge what would make this job faster."
    if not report.advice:
        scope = " in what could be judged" if report.missing else ""
        return f"Nothing to gain{scope}: rankwatch sees no change that is worth {MIN_SPEEDUP_RATIO - 1:.0%}."
    return f"{name} could run {gain(combined_ratio(report))} as fast, with {plural(len(report.advice), 'change')}."


def basis(report: AdviceReport) -> str:
    """The steps that the verdict rests on, and how long they would take with all the changes."""
    if not report.steps:
        return "There is no step after the first."
    took = f"{plural(report.steps, 'step')} took {duration(report.seconds)}"
    would_take = duration(report.seconds / combined_ratio(report))
    return f"{took}, and would take {would_take}." if report.advice else f"{took}."


def one_line(entry: Advice) -> str:
    """An entry without its change, such as `1.62x from input, at __getitem__, data.py:41`."""
    return heading(entry) + (f", at {entry.where}" if entry.where else "")


def brief_rows(report: AdviceReport | None, command: str | None) -> list[tuple[str, str]]:
    """A labelled line for each top entry, and one with the `command` that shows the changes. Empty without advice."""
    if report is None or not report.advice:
        return []
    lines, count = map(one_line, report.advice[:TOP_ENTRIES]), len(report.advice)
    last = f"{gain(combined_ratio(report))} with {all_changes(count)}" if count > 1 else ""
    if command is not None:
        last = f"{last}: {command}" if last else f"see the change: {command}"
    return [("" if index else "to gain", text) for index, text in enumerate([*lines, last]) if text]


def json_fields(report: AdviceReport | None) -> dict[str, object]:
    """The advice as fields to add to another JSON object. Both are null if it couldn't be worked out."""
    rest = msgspec.to_builtins(report)
    return {"advice": rest and rest.pop("advice"), "advice_summary": rest}


def heading(entry: Advice) -> str:
    return f"{gain(entry.speedup_ratio)} from {entry.kind}" + (f" on {name_ranks(entry.ranks)}" if entry.ranks else "")


def all_changes(count: int) -> str:
    return "both changes" if count == 2 else f"all {count} changes"


def combined_ratio(report: AdviceReport) -> float:
    return report.combined_speedup_ratio or 1.0
