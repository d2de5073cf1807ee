"""`rankwatch page RUN` in a real browser, on every released run folder."""

import socket
import stat
import urllib.error
from pathlib import Path

import pytest
from support.jobs import LOCAL, TESTS
from support.served_page import served

from rankwatch.cli.main import main
from rankwatch.runs.run_folder import open_run

RUNS = sorted((TESTS / "released_runs").iterdir())


def report_html(run, folder):
    assert main(["report", str(run), "--html", str(folder / "report.html")]) == 0
    return (folder / "report.html").read_bytes()


@pytest.mark.parametrize("run", RUNS, ids=lambda path: path.name)
def test_on_a_terminal_a_saved_run_is_served_whole(tab, tmp_path, run):
    with served(run, on_terminal=True) as link:
        assert tab.page.goto(link).body() == report_html(run, tmp_path)
        for finding in open_run(run).findings:
            tab.shows("main", finding.summary)
        assert len(tab.column("#ranks")) == open_run(run).status.world_size
        assert tab.errors == [] and [url for url in tab.requests if not url.startswith("data:")] == [link]


def test_only_the_whole_link_gives_the_page():
    with served(RUNS[0], "--port", 0, on_terminal=False) as link:
        assert link.startswith("http://127.0.0.1:")
        for other in (link.rsplit("/", 2)[0] + "/", link + "status.json"):
            with pytest.raises(urllib.error.HTTPError, match="404") as refusal:
                LOCAL.open(other)
            refusal.value.close()


@pytest.mark.parametrize("run", RUNS, ids=lambda path: path.name)
def test_piped_it_is_a_private_file(tmp_path, capsys, monkeypatch, run):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert main(["page", str(run)]) == 0
    (path,) = Path(tmp_path).glob("rankwatch-page-*.html")
    assert capsys.readouterr().out == f"{path.as_uri()}\n"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600 and path.read_bytes() == report_html(run, tmp_path)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("{empty}", "there is no run in"),
        ("{run} --url 127.0.0.1:{taken}", "but not both"),
        ("--port {taken}", "--port is for a saved run"),
        ("{run} --port 70000", "from 0 to 65535"),
        ("{run} --port {taken}", "can't listen on port"),
    ],
)
def test_bad_input_is_one_line(tmp_path, capsys, arguments, words):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        values = {"empty": tmp_path, "run": RUNS[0], "taken": taken.getsockname()[1]}
        assert main(["page", *(word.format(**values) for word in arguments.split())]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line
