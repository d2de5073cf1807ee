"""Print a link to the page of a live job or of a saved run."""

import argparse
import sys
from pathlib import Path
from urllib.parse import quote

from rankwatch.base.errors import InputError
from rankwatch.cli.live import add_url_argument, find_hub

MAX_PORT = 65535


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "A live job's link holds the token that the profile button needs. A saved run is served on loopback until "
        "Ctrl-C. If the output is piped and there is no --port, it is written to a private temporary file instead."
    )
    parser.add_argument(
        "run",
        metavar="RUN",
        type=Path,
        nargs="?",
        help="a run folder, or the folder above it for its newest run (default: the live job)",
    )
    add_url_argument(parser)
    parser.add_argument("--port", type=_port, help="the port on which to serve RUN (default: any free one)")


def execute(options: argparse.Namespace) -> int:
    if options.run is None:
        if options.port is not None:
            raise InputError("--port is for a saved run. Give RUN, or reach a live job with --url")
        hub = find_hub(options.url)
        hub.get("/healthz")
        # The token goes in the fragment, which a browser doesn't send, so it reaches no proxy's log.
        print(f"{hub.url}/" + (f"#token={quote(hub.token, safe='')}" if hub.token else ""))
    elif options.url is not None:
        raise InputError("give RUN for a saved run or --url for a live job, but not both")
    else:
        _open_saved(options.run, options.port)
    return 0


def _open_saved(path: Path, port: int | None) -> None:
    from rankwatch.cli import saved_page
    from rankwatch.cli.html_report import page_of
    from rankwatch.readers.saved_advice import advice_of
    from rankwatch.runs.run_folder import open_run

    run = open_run(path)
    page = page_of(run, advice_of(run))
    if port is not None or sys.stdout.isatty():
        saved_page.serve(page, port or 0)
    else:  # A script that reads the link waits for this command to end.
        saved_page.write_private(page)


def _port(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and int(text) <= MAX_PORT):
        raise argparse.ArgumentTypeError(f"must be a number from 0 to {MAX_PORT}, not {text!r}")
    return int(text)
