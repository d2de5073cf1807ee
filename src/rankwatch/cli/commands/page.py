"""Print a link to the page of a live job, of a saved run, or of a folder of runs."""

import argparse
import sys
from pathlib import Path
from urllib.parse import quote

from rankwatch.base.errors import InputError
from rankwatch.cli.listing import add_users_argument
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
        help="a run folder, or the folder above it for the list of runs and nodes (default: the live job)",
    )
    add_url_argument(parser)
    parser.add_argument("--port", type=_port, help="the port on which to serve RUN (default: any free one)")
    add_users_argument(parser)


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
        _open_saved(options.run, options.port, all_users=options.all_users)
    return 0


def _open_saved(path: Path, port: int | None, *, all_users: bool) -> None:
    from rankwatch.cli import runs_page, saved_page
    from rankwatch.runs.run_folder import MANIFEST

    is_served = port is not None or sys.stdout.isatty()  # A script that reads the link waits for this command to end.
    if path.is_dir() and not (path / MANIFEST).exists():
        if is_served:
            runs_page.serve(path, port or 0, all_users=all_users)
        else:
            runs_page.write_private(path, all_users=all_users)
    elif is_served:
        saved_page.serve(runs_page.launch_page(path), port or 0)
    else:
        saved_page.write_private(runs_page.launch_page(path))


def _port(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and int(text) <= MAX_PORT):
        raise argparse.ArgumentTypeError(f"must be a number from 0 to {MAX_PORT}, not {text!r}")
    return int(text)
