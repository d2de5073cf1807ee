"""Print the summary of a run, whether it is live, finished or killed."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run",
        metavar="RUN",
        type=Path,
        nargs="?",
        default=Path("rankwatch-runs"),
        help="a run folder, or the folder above it for its newest run (default: %(default)s)",
    )
    parser.add_argument("--json", action="store_true", help="print the status object and the findings as JSON")


def execute(options: argparse.Namespace) -> int:
    import msgspec
    from rich.console import Console

    from rankwatch.hub.run_folder import as_json, open_run
    from rankwatch.views.report import render

    run = open_run(options.run)
    if options.json:
        print(as_json(msgspec.to_builtins(run.status) | {"findings": run.findings}).decode(), end="")
    else:
        console = Console(highlight=False)
        if not console.is_terminal:
            console.width = 200  # Whatever reads the pipe can wrap lines itself.
        console.print(render(run.status, run.findings))
    return 0
