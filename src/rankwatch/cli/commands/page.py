"""Print a link to a live job's page, with the token that its profile button needs."""

import argparse
from urllib.parse import quote

from rankwatch.cli.live import add_url_argument, find_hub


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url_argument(parser)


def execute(options: argparse.Namespace) -> int:
    hub = find_hub(options.url)
    hub.get("/healthz")
    # A browser sends no fragment, so the token reaches no proxy's log.
    print(f"{hub.url}/" + (f"#token={quote(hub.token, safe='')}" if hub.token else ""))
    return 0
