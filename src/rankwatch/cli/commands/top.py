"""Show a live job's findings and ranks, worst first. Piped, it prints once."""

from __future__ import annotations

import argparse
import os
import select
import sys
import termios
import time
import tty
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from threading import Thread
from typing import TYPE_CHECKING

from rankwatch.base.errors import InputError
from rankwatch.cli.live import LiveHub, add_url_argument, find_hub
from rankwatch.schema.overview import OVERVIEW_ROUTE, Overview
from rankwatch.schema.status import JobPhase

if TYPE_CHECKING:
    from rich.console import Console

POLL_SECONDS = 1.0  # Agents report about once a second.
KEY_SECONDS = 0.1  # How soon a reply, or a new size of the terminal, is drawn.
LOST_SECONDS = 10.0  # A request this old means that the hub is lost. A dead SSH tunnel accepts it and never answers.
PLAIN_WIDTH = 80
_MOVES = {b"j": 1, b"\x1b[B": 1, b"k": -1, b"\x1b[A": -1, b" ": 10, b"\x1b[6~": 10, b"\x1b[5~": -10}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_url_argument(parser)
    parser.add_argument("--once", action="store_true", help="print every rank once, as when piped")


def execute(options: argparse.Namespace) -> int:
    from rankwatch.views import top
    from rankwatch.views.terminal import open_console

    hub, console = find_hub(options.url), open_console()
    overview = _fetch(hub, "")
    if options.once or not sys.stdout.isatty() or console.is_dumb_terminal:
        console.width = console.width if sys.stdout.isatty() else PLAIN_WIDTH
        print(top.plain(overview, console))
    else:
        overview = _follow(hub, overview, console)
        if overview.ended:
            console.print(top.screen(overview, console))
    return 0


def _follow(hub: LiveHub, overview: Overview, console: Console) -> Overview:
    """Redraw until the job ends or the user quits. Requests run on a thread, so keys work while one hangs."""
    from dataclasses import replace

    from rich.live import Live

    from rankwatch.views import top

    first, lost, drawn = 0, False, None
    asked_at, reply = time.monotonic(), _fetch_in_background(hub)
    with _keyboard() as keyboard, Live(console=console, screen=True, auto_refresh=False) as live:
        while not overview.ended:
            if not reply.done():
                lost = lost or time.monotonic() - asked_at > LOST_SECONDS
            else:
                news = reply.result()
                overview, lost = news or overview, news is None
                if lost and overview.status.state is JobPhase.FINISHED:
                    return replace(overview, ended=True)
                if time.monotonic() - asked_at > POLL_SECONDS:
                    asked_at, reply = time.monotonic(), _fetch_in_background(hub)
            if (state := (overview.status.updated_at, first, lost, console.size)) != drawn:
                drawn = state
                live.update(top.screen(overview, console, first=first, lost=lost), refresh=True)
            keys = os.read(keyboard[0], 64) if select.select(keyboard, [], [], KEY_SECONDS)[0] else None
            if keys is not None and (not keys or b"q" in keys.lower()):
                break
            move = sum(rows * (keys or b"").count(key) for key, rows in _MOVES.items())
            first = max(min(first + move, len(overview.ranks) - 1), 0)
    return overview


def _fetch(hub: LiveHub, query: str) -> Overview:
    return hub.decode(hub.get(OVERVIEW_ROUTE + query), Overview)


def _fetch_in_background(hub: LiveHub) -> Future[Overview | None]:
    reply: Future[Overview | None] = Future()

    def fetch() -> None:
        try:
            reply.set_result(_fetch(hub, "?after=0"))
        except InputError:
            reply.set_result(None)

    Thread(target=fetch, daemon=True).start()
    return reply


@contextmanager
def _keyboard() -> Iterator[list[int]]:
    """Yield a list with the file descriptor that gives each key as it is pressed. It is empty with no terminal."""
    if not os.isatty(0):
        yield []
        return
    before = termios.tcgetattr(0)
    try:
        tty.setcbreak(0, termios.TCSANOW)
        yield [0]
    finally:
        termios.tcsetattr(0, termios.TCSANOW, before)
