"""Say what went wrong from a job's logs, traces or dumps, a run folder or a step table."""

import argparse
from pathlib import Path

from rankwatch.cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        metavar="PATH",
        type=Path,
        help="a console log, kernel log, torch.profiler trace or NCCL RAS report, or a folder of those and of dumps; "
        "a run folder or the folder above it; a CSV with the columns step, rank and seconds; or - for standard input",
    )
    parser.add_argument("--json", action="store_true", help="print the findings, advice and traces' figures as JSON")


def execute(options: argparse.Namespace) -> int:
    from rankwatch.readers.analysis import analyze
    from rankwatch.views.analysis import as_fields, render
    from rankwatch.views.terminal import show

    is_stdin = str(options.path) == "-" and not options.path.exists()
    analysis = analyze(Path("/dev/stdin") if is_stdin else options.path)
    if options.json:
        print_json(as_fields(analysis))
    else:
        show(render(analysis))
    return 0
