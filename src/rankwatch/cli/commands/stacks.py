"""Show every rank's stack now, with identical ones grouped."""

import argparse

from rankwatch.cli import live
from rankwatch.cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    live.add_url_argument(parser)
    parser.add_argument("--all", action="store_true", help="show every frame, and not only yours and the innermost")
    parser.add_argument("--json", action="store_true", help="print the stacks as JSON")


def execute(options: argparse.Namespace) -> int:
    from rankwatch.schema.stack_request import Stacks
    from rankwatch.views.stacks import render

    hub = live.find_hub(options.url)
    stacks = hub.decode(hub.get("/api/v1/stacks"), Stacks)
    if options.json:
        print_json(stacks, compact=True)
    else:
        print(render(stacks, every_frame=options.all))
    return 0
