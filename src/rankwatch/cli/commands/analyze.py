"""Judge a step table, or Flight Recorder dumps, with the detectors that judge a live job."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="PATH", type=Path, help="a CSV with the columns step, rank and seconds, or a folder of dumps"
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def execute(options: argparse.Namespace) -> int:
    from rankwatch.readers.flight_dumps import analyze_dumps
    from rankwatch.readers.step_table import analyze_table
    from rankwatch.runs.run_folder import as_json
    from rankwatch.views.report import render_findings
    from rankwatch.views.terminal import show

    findings = analyze_dumps(options.path) if options.path.is_dir() else analyze_table(options.path)
    if options.json:
        print(as_json({"findings": findings}).decode(), end="")
    else:
        show(render_findings(findings))
    return 0
