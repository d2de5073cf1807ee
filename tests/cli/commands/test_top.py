import os
import pty
import select
import subprocess
import sys
import termios

import msgspec
import pytest
from rich.cells import cell_len
from rich.console import Console
from support.fleet import Fleet, served
from support.jobs import LOCAL, free_port, python_path, wait_for

from rankwatch.cli.main import main
from rankwatch.schema.overview import OVERVIEW_ROUTE, Overview
from rankwatch.views import top

NAME = "[red]x\x1b[2J:smile:"


@pytest.fixture(scope="module")
def fleet():
    host = "gpu-h100-rack-17-{:04}.cluster.example"
    return Fleet(64, run=NAME, host=host).train(15).train(30, who=[42], data=0.4)


def test_piped_it_prints_every_rank_once_in_80_plain_columns(fleet, capsys):
    with served(fleet) as (url, _):
        assert main(["top", "--url", url]) == 0
    lines = (text := capsys.readouterr().out).splitlines()
    assert lines[0] == r"STRAGGLER on rank 42  [red]x\x1b[2J:smile:"
    assert [line.split()[0] for line in lines[-64:]] == ["!42", *(str(rank) for rank in range(64) if rank != 42)]
    assert "17-0005" in lines[-64] and text.isascii() and "\x1b" not in text and max(map(len, lines)) <= 80


@pytest.mark.parametrize(("width", "height"), [(80, 24), (60, 16), (200, 60)])
def test_the_screen_fits_and_shows_the_worst_rank(fleet, width, height):
    with served(fleet) as (url, _), LOCAL.open(url + OVERVIEW_ROUTE) as reply:
        overview = msgspec.json.decode(reply.read(), type=Overview)
    console = Console(width=width, height=height, color_system=None)
    with console.capture() as shown:
        console.print(top.screen(overview, console))
    lines = shown.get().splitlines()
    assert len(lines) == height and max(map(cell_len, lines)) <= width
    assert any(line.startswith(" !42 ") for line in lines)


def test_in_a_terminal_it_follows_the_job_and_restores_the_keyboard():
    fleet, (ours, theirs), seen = Fleet(64).train(3), pty.openpty(), bytearray()
    before = termios.tcgetattr(theirs)

    def shows(text):
        def read():
            while select.select([ours], [], [], 0)[0]:
                seen.extend(os.read(ours, 65536))
            return text.encode() in seen

        wait_for(read, text, lambda: seen.decode(errors="replace"))

    environment = os.environ | {"PYTHONPATH": python_path(), "TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
    with served(fleet) as (url, between_requests):
        command = [sys.executable, "-m", "rankwatch", "top", "--url", url]
        process = subprocess.Popen(command, stdin=theirs, stdout=theirs, env=environment)
        shows("step 3,")
        os.write(ours, b"j")
        shows("2-18 of 64")
        between_requests(lambda: fleet.train(2))
        shows("step 5,")
    shows("Connection lost")
    os.write(ours, b"q")
    shows("\x1b[?1049l")
    assert (process.wait(60), termios.tcgetattr(theirs)) == (0, before)
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize("command", ["top", "page"])
def test_no_live_job_is_one_line(command, capsys):
    assert main([command, "--url", f"127.0.0.1:{free_port()}"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "no job answers" in line
