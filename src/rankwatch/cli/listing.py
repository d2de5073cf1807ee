"""What the commands that read a whole folder of runs share: their arguments, and how they name a skipped folder."""

import argparse
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from rankwatch.base.text import line, plural
from rankwatch.schema.settings import PREFIX, Settings, expand_home

if TYPE_CHECKING:
    from rankwatch.runs.launches import Listing

NAMED_SKIPS = 50  # More lines than this would push the list itself off the screen.


def add_folder_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "dir",
        metavar="DIR",
        type=Path,
        nargs="?",
        help=f"the folder that holds the run folders (default: RANKWATCH_DIR, or {Settings.dir})",
    )
    parser.add_argument("--json", action="store_true", help="print the list as JSON")
    add_users_argument(parser)


def add_users_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all-users", action="store_true", help="also read the run folders of other users")


def folder_of(options: argparse.Namespace) -> Path:
    return options.dir or default_folder()


def default_folder() -> Path:
    """The folder in which jobs make their run folders."""
    return expand_home(os.environ.get(PREFIX + "DIR", "").strip() or Settings.dir)


def read_listing(folder: Path, *, all_users: bool, findings: bool = False) -> "Listing":
    """Read the runs, and name the folders that were skipped on stderr."""
    from rankwatch.runs.launches import list_runs

    listing = list_runs(folder, all_users=all_users, findings=findings)
    for skipped in listing.skipped[:NAMED_SKIPS]:
        print(line(f"skipped {skipped.folder}: {skipped.reason}."), file=sys.stderr)
    if len(listing.skipped) > NAMED_SKIPS:
        more = plural(len(listing.skipped) - NAMED_SKIPS, "more folder")
        print(line(f"skipped {more}. `rankwatch runs --json` names them all."), file=sys.stderr)
    return listing
