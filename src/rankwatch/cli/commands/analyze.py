"""Judge a run folder, a step table or Flight Recorder dumps with the detectors that judge a live job."""

import argparse
from pathlib import Path

from rankwatch.base.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path",
        metavar="PATH",
        type=Path,
        help="a run folder or the folder above it, a CSV with the columns step, rank and seconds, or a folder of dumps",
    )
    parser.add_argument("--json", action="store_true", help="print the findings, and a run's advice, as JSON")


def execute(options: argparse.Namespace) -> int:
    from rankwatch.readers.analysis import analyze
    from rankwatch.runs.run_folder import as_json
    from rankwatch.views.advice import json_fields
    from rankwatch.views.report import render_findings
    from rankwatch.views.terminal import show

    analysis = analyze(options.path)
    if options.json:
        notes = {"notes": analysis.notes} if analysis.notes else {}
        advice = json_fields(analysis.advice) if analysis.advice else {}
        print(as_json({"findings": analysis.findings, **notes, **advice}).decode(), end="")
    else:
        show(render_findings(analysis.findings))
        for note in analysis.notes:
            print(printable(note))
    return 0
