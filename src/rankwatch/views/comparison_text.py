"""A comparison of two runs, for the terminal."""

from collections.abc import Callable

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rankwatch.base.text import amount, plural, printable, size
from rankwatch.schema.phases import Phase
from rankwatch.views.advice_outcome import AdviceOutcome, render_outcome
from rankwatch.views.comparison import PAUSES, Comparison, Difference, Measured
from rankwatch.views.terminal import milliseconds


def render(
    before: Measured,
    after: Measured,
    comparison: Comparison,
    limit_ratio: float | None,
    outcome: AdviceOutcome | None = None,
) -> RenderableType:
    parts: list[RenderableType] = [Text(_conclusion(comparison), style="bold")]
    for label, run in (("before", before), ("after", after)):
        about = f"{plural(run.steps, 'step')} of {run.status.steps:,} on {plural(run.status.world_size, 'rank')}"
        parts.append(Text(f"  {label:<7}{printable(run.status.run)}: {about}"))
    table = Table(box=None, padding=(0, 2, 0, 0))
    for heading in ("", "before", "after", "change", "noise", ""):
        table.add_column(heading, justify="right" if heading else "left", no_wrap=True)
    groups: list[tuple[list[Difference], Callable[[float], str], str, tuple[str, str]]] = [
        (comparison.rates, amount, "{}", ("slower", "faster")),
        (comparison.times, milliseconds, "{}, ms", ("shorter", "longer")),
        (comparison.memory, size, "peak of {}", ("less", "more")),
    ]
    for rows, write, label_format, words in groups:
        for row in rows:
            change = row.after - row.before
            table.add_row(
                label_format.format(row.name),
                write(row.before),
                write(row.after),
                f"{round(change / row.before, 3) or 0:+,.1%}" if row.before else "new",
                "?" if row.noise is None else f"±{write(row.noise)}",
                words[change > 0] if row.is_real else "",
                style="bold" if row.is_real else None,
            )
    parts += ["", table]
    if outcome is not None:
        parts += ["", render_outcome(outcome)]
    if limit_ratio is not None:
        limit = f"the limit of {100 * limit_ratio:g}%"
        if comparison.fails(limit_ratio):
            parts += ["", Text(f"FAILED: slower by more than {limit}.", style="bold red")]
        elif comparison.slower_ratio > limit_ratio:
            parts += ["", f"Passed, though past {limit}: these runs are too noisy to show it. Run them for longer."]
        else:
            parts += ["", f"Passed: within {limit}."]
    return Group(*parts)


def _conclusion(comparison: Comparison) -> str:
    ratio, real = comparison.slower_ratio, comparison.basis.is_real
    work = (
        f"a {comparison.basis.name.removesuffix('s/s')} takes {abs(ratio):.1%} {'more' if ratio > 0 else 'less'} time"
    )
    if real is None:
        return f"Too few steps to tell a change from noise: {work}."
    if not real:
        return f"No change in speed beyond noise: {work}."
    phases = [row for row in comparison.times[1:] if row.is_real and row.name not in PAUSES]
    moved = [row for row in phases if (row.after > row.before) == (ratio > 0)]
    own = [row for row in moved if row.name != Phase.WAIT.value] or moved  # Waiting follows from another rank's work.
    most = max(own, key=lambda row: abs(row.after - row.before), default=None)
    return f"{'Slower' if ratio > 0 else 'Faster'}: {work}" + (f". Look at {most.name}." if most else ".")
