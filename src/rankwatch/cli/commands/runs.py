"""List every run with its outcome and goodput, and what its time was lost to."""

import argparse

from rankwatch.base.errors import InputError
from rankwatch.base.text import printable
from rankwatch.cli.listing import add_folder_arguments, folder_of, read_listing
from rankwatch.cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder_arguments(parser)
    parser.add_argument("--run", metavar="NAME", help="only this run, with each of its attempts")
    parser.add_argument("--user", metavar="NAME", help="only this user's runs")
    parser.add_argument(
        "--tag", metavar="NAME=VALUE", type=_tag, action="append", default=[], help="only runs with this tag"
    )


def execute(options: argparse.Namespace) -> int:
    from rankwatch.runs.goodput import summarize
    from rankwatch.views.history import run_text, runs_text

    folder = folder_of(options)
    listing = read_listing(folder, all_users=options.all_users)
    runs = [
        run
        for run in map(summarize, listing.runs)
        if options.run in (None, run.run) and options.user in (None, run.user) and run.tags.items() >= {*options.tag}
    ]
    if options.json:
        print_json({"runs": runs, "skipped": listing.skipped})
    elif options.run is not None:
        if not runs:
            raise InputError(f"{folder} has no such run as {options.run!r}. Without --run, all are listed")
        print("\n\n".join(map(run_text, runs)))
    elif runs:
        print(runs_text(runs))
    else:
        print(f"{'No run matches' if listing.runs else 'There is no run'} in {printable(str(folder))}.")
    return 0


def _tag(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"must be NAME=VALUE, such as team=speech, not {text!r}")
    return name.strip(), value.strip()
