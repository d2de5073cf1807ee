"""Say what changed between two runs: throughput, each phase, memory, and the gain from advice."""

import argparse
import re
from pathlib import Path

from rankwatch.base.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="BEFORE", type=Path, help="a run folder, or the folder above it")
    parser.add_argument("after", metavar="AFTER", type=Path, help="the run to judge against it")
    parser.add_argument(
        "--fail-slower",
        metavar="PERCENT",
        type=_limit,
        help="exit with status 1 if AFTER is slower by more than this, such as 5%%, and by more than noise",
    )


def execute(options: argparse.Namespace) -> int:
    from rankwatch.runs.run_folder import open_run
    from rankwatch.runs.saved import entries_of, gauges_of
    from rankwatch.state.window import COLUMNS
    from rankwatch.views.advice_outcome import outcome_of
    from rankwatch.views.comparison import compare, measure
    from rankwatch.views.comparison_text import render
    from rankwatch.views.terminal import show

    measured, runs = [], (open_run(options.before), open_run(options.after))
    for run in runs:
        entries = ((entry.steps, entry.table()) for entry in entries_of(run))
        if (figures := measure(run.status, gauges_of(run), list(COLUMNS), entries)) is None:
            raise InputError(f"{run.path} has no step past its first to compare. Give a run that trained for longer")
        measured.append(figures)
    before, after = measured
    comparison = compare(before, after)
    outcome = outcome_of(runs, before, after)
    show(render(before, after, comparison, options.fail_slower, outcome))
    return int(options.fail_slower is not None and comparison.fails(options.fail_slower))


def _limit(text: str) -> float:
    """Parse a percentage into a ratio. A number under 1 needs its `%`, since 0.05 could mean 5% or 0.05%."""
    match = re.fullmatch(r"\s*([0-9]{1,6}(?:[.,][0-9]+)?)\s*(%?)\s*", text)
    percent = float(match[1].replace(",", ".")) if match else 0.0
    if not match or (0 < percent < 1 and not match[2]):
        raise argparse.ArgumentTypeError(f"must be a percentage such as 5%, not {text!r}")
    return percent / 100
