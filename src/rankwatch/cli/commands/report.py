"""Print the summary of a run, whether it is live, finished or killed."""

import argparse
import sys
from pathlib import Path

from rankwatch.base.text import printable
from rankwatch.cli.listing import default_folder
from rankwatch.cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run",
        metavar="RUN",
        type=Path,
        nargs="?",
        default=default_folder(),
        help="a run folder, or the folder above it for its newest run (default: RANKWATCH_DIR, or rankwatch-runs)",
    )
    parser.add_argument("--json", action="store_true", help="print the status, findings and advice as JSON")
    parser.add_argument("--html", metavar="FILE", type=Path, help="write the page's views as one self-contained file")
    parser.add_argument("--csv", metavar="FILE", type=Path, help="write the step table, which `analyze` reads")


def execute(options: argparse.Namespace) -> int:
    import msgspec

    from rankwatch.cli.html_report import write_html
    from rankwatch.readers.saved_advice import advice_of
    from rankwatch.readers.step_table import table_columns, write_table
    from rankwatch.runs.run_folder import open_run
    from rankwatch.runs.saved import entries_of, warn_of_damage
    from rankwatch.views.advice import json_fields
    from rankwatch.views.pause import with_saved_pause
    from rankwatch.views.report import render
    from rankwatch.views.terminal import show

    run = open_run(options.run)
    advice = advice_of(run)
    if options.html:
        write_html(options.html, run, advice)
    if options.csv:
        columns = table_columns(run.columns)
        entries = ((entry.step, entry.steps, entry.table(columns)) for entry in entries_of(run))
        write_table(options.csv, columns, entries, {rank.rank: rank.role for rank in run.status.ranks})
    if options.json:
        content = msgspec.to_builtins(run.status) | {"findings": run.findings} | json_fields(advice)
        print_json(content)
    else:
        show(render(with_saved_pause(run.status, run.findings), run.findings, advice))
    if options.html:
        wrote = f"Wrote {printable(str(options.html))}. Open it in a browser."
        print(wrote, file=sys.stderr if options.json else sys.stdout)  # JSON stays alone on its stream.
    warn_of_damage(run)
    return 0
