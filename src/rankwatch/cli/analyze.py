"""Judge a step table with the detectors that judge a live job."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="FILE", type=Path, help="a CSV with the columns step, rank and seconds")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def execute(options: argparse.Namespace) -> int:
    from rankwatch.hub.run_folder import as_json
    from rankwatch.offline.step_table import analyze_table
    from rankwatch.views.report import render_findings, show

    findings = analyze_table(options.path)
    if options.json:
        print(as_json({"findings": findings}).decode(), end="")
    else:
        show(render_findings(findings))
    return 0
