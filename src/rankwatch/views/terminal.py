"""Helpers that the commands use to print tables to a terminal."""

from rich.console import Console, RenderableType


def open_console() -> Console:
    """Open a console on stdout that reads no markup, so that names from the job are printed as they are."""
    return Console(highlight=False, markup=False, emoji=False)


def show(content: RenderableType) -> None:
    console = open_console()
    if not console.is_terminal:
        console.width = 200  # Whatever reads the pipe can wrap lines itself.
    console.print(content, crop=False)  # Code to paste may be wider than the terminal.


def milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e3:.{1 if seconds < 1 else 0}f}"
