"""Profile a live job by layer, or show a saved profile."""

from __future__ import annotations

import argparse
import re
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from rankwatch.base.errors import InputError
from rankwatch.base.text import name_ranks, plural, printable
from rankwatch.cli.listing import default_folder
from rankwatch.cli.live import add_url_argument, find_hub
from rankwatch.cli.output import print_json
from rankwatch.schema.profile import DEFAULT_STEPS, MAX_PROFILED_RANKS, PROFILE_ROUTE

if TYPE_CHECKING:
    from rankwatch.views.profile import Row, Table

POLL_SECONDS = 0.25  # Short next to the steps that are profiled, and no load on the hub.
SHOWN_RANKS = 2  # Without --ranks. Each rank's table can fill a screen.
# Lets --sort take the names that torch.profiler's `sort_by` takes.
_TORCH_NAMES = {"count": "calls", "numberofcalls": "calls"}
_TORCH_NAMES |= {
    f"{own}{clock}timetotal": f"{own}{clock}{'' if own else 'total'}"
    for own in ("", "self")
    for clock in ("cpu", "cuda")
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--steps", metavar="N", type=int, help=f"how many steps to profile (default: {DEFAULT_STEPS})")
    add("--ranks", metavar="0,3", type=_ranks, help="which ranks to profile or show, such as 0,3 or 8-15")
    add("--timeout", metavar="SECONDS", type=float, default=600.0, help="how long to wait (default: %(default)g)")
    add_url_argument(parser)
    add(
        "--show",
        metavar="RUN",
        type=Path,
        nargs="?",
        const=default_folder(),
        help="show the newest saved profile of a run folder, or of the newest run in a folder "
        "(default: RANKWATCH_DIR, or rankwatch-runs)",
    )
    add("--filter", metavar="TEXT", help="keep the rows whose name holds this text, in either case")
    add("--sort", metavar="COLUMN", help="sort by a column, greatest first, such as 'Self CPU' or cuda_total_seconds")
    add("--unfold", action="store_true", help="give each repeated layer rows of its own")
    add("--json", action="store_true", help="print JSON")
    add("--csv", metavar="FILE", type=Path, help="write the rows as CSV")


def execute(options: argparse.Namespace) -> int:
    from msgspec.structs import replace

    from rankwatch.views.profile_text import as_csv, as_text

    column = None if options.sort is None else _column(options.sort)
    table = _live(options) if options.show is None else _saved(options)
    table = replace(table, rows=_choose(table, options, column))
    if options.csv:
        try:
            options.csv.write_text(as_csv(table), encoding="utf-8", newline="")
        except OSError as error:
            raise InputError(f"can't write {options.csv}: {error.strerror}") from None
    if options.json:
        print_json(table)
        return 0
    shown = options.ranks or _default_ranks(table)
    left_out = [window.rank for window in table.windows if window.rank not in shown]
    table = replace(table, rows=tuple(row for row in table.rows if row.rank in shown))
    nested = column is None and not options.filter
    print(as_text(table, nested=nested, left_out=left_out), end="")
    return 0


def _default_ranks(table: Table) -> list[int]:
    """The rank that differs most from its peers, and one to compare it with: a rank that isn't slower, if any."""
    slower = [difference.rank for difference in table.differences]
    usual_first = sorted((window.rank for window in table.windows), key=lambda rank: rank in slower)
    return list(dict.fromkeys(slower[:1] + usual_first))[:SHOWN_RANKS]


def _ranks(text: str) -> list[int]:
    ranks: set[int] = set()
    for item in re.split(r"[,;\s]+", text.strip(",; ")):
        match = re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", item)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise argparse.ArgumentTypeError(f"must be ranks such as 0,3 or 8-15, not {text!r}")
        ranks.update(range(int(match[1]), int(match[2] or match[1]) + 1))
        if len(ranks) > MAX_PROFILED_RANKS:
            raise argparse.ArgumentTypeError(f"a profile takes at most {MAX_PROFILED_RANKS} ranks")
    return sorted(ranks)


def _column(text: str) -> str:
    """The field of a row that --sort names, by its heading, its field name or torch's name for it."""
    from rankwatch.views.profile_text import COLUMNS

    def plain(name: str) -> str:
        return re.sub(r"[\s_-]", "", name.lower())

    known = {plain(name): field for field, (heading, _) in COLUMNS.items() for name in (field, heading)}
    known["name"] = "name"
    if (field := known.get(_TORCH_NAMES.get(plain(text), plain(text)))) is None:
        raise InputError(f"--sort takes a column's heading, or one of name, {', '.join(COLUMNS)}; not {text!r}")
    return field


def _saved(options: argparse.Namespace) -> Table:
    from rankwatch.runs.profile_files import open_saved
    from rankwatch.views.profile import table_of

    if options.steps is not None or options.url is not None:
        raise InputError("--show reads a saved profile, so it takes neither --steps nor --url")
    profile, folder = open_saved(options.show)
    table = table_of(profile, str(folder), unfold=options.unfold)
    profiled = [window.rank for window in table.windows]
    if lacking := set(options.ranks or ()).difference(profiled):
        raise InputError(f"this profile has {name_ranks(profiled)}, and not {name_ranks(lacking)}")
    return table


def _live(options: argparse.Namespace) -> Table:
    import msgspec

    from rankwatch.views.profile import Table

    if not options.timeout > 0:
        raise InputError(f"--timeout must be a number of seconds above 0, not {options.timeout:g}")
    hub, deadline = find_hub(options.url), time.monotonic() + options.timeout
    order = msgspec.json.encode({"steps": options.steps, "ranks": options.ranks})
    table = hub.decode(hub.post(PROFILE_ROUTE, order), Table)
    route = f"{PROFILE_ROUTE}?id={table.id}&unfold={options.unfold:d}"
    if sys.stderr.isatty():
        print(f"Profiling {plural(options.steps or DEFAULT_STEPS, 'step')}...", file=sys.stderr)
    explained = False
    while table.state == "pending":
        if table.expires_in_seconds is not None and not explained:
            explained = True
            print(printable(table.waiting or ""), file=sys.stderr)
        if time.monotonic() > deadline:
            raise InputError(f"no profile came in {options.timeout:g} s. If the job goes on, --show will find it")
        time.sleep(POLL_SECONDS)
        try:
            table = hub.decode(hub.get(route), Table)
        except InputError as error:
            raise InputError(f"{error}. If the job has ended, --show may find the profile") from None
    if table.state == "none":
        raise InputError(f"no profile was made ({'; '.join(table.notes) or 'the hub was restarted'})")
    return table


def _choose(table: Table, options: argparse.Namespace, column: str | None) -> tuple[Row, ...]:
    """The rows that --filter and --ranks keep, with each rank's sorted by `column`."""
    wanted = (options.filter or "").casefold()
    rows = [row for row in table.rows if wanted in row.name.casefold() and row.rank in (options.ranks or [row.rank])]
    if column is not None:
        rows.sort(key=lambda row: (row.rank, row.name if column == "name" else -(getattr(row, column) or 0)))
    return tuple(rows)
