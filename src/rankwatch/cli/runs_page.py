"""`rankwatch page DIR`: the list of runs and nodes, which links to the page of each launch."""

from pathlib import Path
from urllib.parse import quote, unquote

from rankwatch.base.errors import InputError
from rankwatch.base.text import say
from rankwatch.cli import saved_page
from rankwatch.cli.listing import read_listing
from rankwatch.runs.launches import Listing, list_runs
from rankwatch.runs.run_folder import no_run_error, open_run
from rankwatch.views.history_page import history_page

WRITTEN_LAUNCHES = 8  # With no server, only the newest launches get a page, since each reads a whole step log.
_LAUNCH_ROUTE = "launch/"


def serve(folder: Path, port: int, *, all_users: bool) -> None:
    """Serve the pages. The folder is read again for each, so a reload shows new runs."""
    known = _by_name(_listing(folder, all_users=all_users))

    def page_at(route: str) -> bytes | None:
        if route:
            name = unquote(route.removeprefix(_LAUNCH_ROUTE), errors="surrogateescape")
            return launch_page(known[name]) if route.startswith(_LAUNCH_ROUTE) and name in known else None
        listing = list_runs(folder, all_users=all_users, findings=True)
        known.update(launches := _by_name(listing))
        links = {path: _LAUNCH_ROUTE + quote(name, errors="surrogateescape") for name, path in launches.items()}
        return history_page(folder, listing, links)

    saved_page.serve_pages(page_at, port)


def write_private(folder: Path, *, all_users: bool) -> None:
    listing, links = _listing(folder, all_users=all_users), {}
    for path in list(_by_name(listing).values())[:WRITTEN_LAUNCHES]:
        try:
            links[path] = saved_page.private_file(launch_page(path), "rankwatch-launch-").name
        except InputError as error:
            say(f"{path} has no page: {error}.")
    saved_page.write_private(history_page(folder, listing, links))


def launch_page(path: Path) -> bytes:
    from rankwatch.cli.html_report import page_of
    from rankwatch.readers.saved_advice import advice_of

    run = open_run(path)
    return page_of(run, advice_of(run))


def _listing(folder: Path, *, all_users: bool) -> Listing:
    listing = read_listing(folder, all_users=all_users, findings=True)
    if not listing.runs:
        raise no_run_error(folder)
    return listing


def _by_name(listing: Listing) -> dict[str, Path]:
    """Each launch's folder, newest first."""
    return {launch.path.name: launch.path for run in listing.runs for launch in reversed(run)}
