"""Say what would make a job faster, and by how much, best first."""

import argparse
from pathlib import Path

from rankwatch.base.errors import InputError
from rankwatch.cli import live
from rankwatch.cli.listing import default_folder
from rankwatch.cli.output import print_json
from rankwatch.schema.advice import AdviceReport
from rankwatch.schema.status import ADVICE_ROUTE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run",
        metavar="RUN",
        type=Path,
        nargs="?",
        help="a run folder, or the folder above it for its newest run "
        "(default: your job on this node, or if there is none, the newest run in RANKWATCH_DIR, or rankwatch-runs)",
    )
    live.add_url_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the advice as JSON")


def execute(options: argparse.Namespace) -> int:
    from rankwatch.views.advice_text import render_advice
    from rankwatch.views.terminal import show

    if options.run is not None and options.url is not None:
        raise InputError("give RUN for a saved run or --url for a live job, but not both")
    is_live = options.run is None and (options.url is not None or live.local_hubs())
    name, report = _of_live_job(options.url) if is_live else _of_saved_run(options.run)
    if options.json:
        print_json(report)
    else:
        show(render_advice(report, name))
    return 0


def _of_live_job(url: str | None) -> tuple[str, AdviceReport]:
    hub = live.find_hub(url)
    return hub.run or f"The job at {hub.url}", hub.decode(hub.get(ADVICE_ROUTE), AdviceReport)


def _of_saved_run(path: Path | None) -> tuple[str, AdviceReport]:
    from rankwatch.advice.advisor import Advisor
    from rankwatch.base.text import say
    from rankwatch.runs.run_folder import open_run

    run = open_run(path or default_folder())
    return run.status.run or run.path.name, Advisor(say).for_run(run)
