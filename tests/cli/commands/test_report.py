import json
import os
import re
import shutil

import msgspec
import pytest
from support.captures import capture, layer
from support.jobs import TESTS

from rankwatch.cli.main import main
from rankwatch.runs import run_folder, step_log
from rankwatch.schema.profile import SavedProfile

RELEASED = sorted((TESTS / "released_runs").glob("format-?"))  # tests/golden opens the others too.
HAS_STRAGGLER = {"format-1": True, "format-2": False}


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(RELEASED[-1], tmp_path / "run")


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.name)
def test_every_released_format_opens_whole(path, capsys):
    assert main(["report", str(path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    found = [(finding["kind"], finding["ranks"]) for finding in report["findings"]]
    assert found == [("straggler", [1])] * HAS_STRAGGLER[path.name]
    assert [rank["steps"] for rank in report["ranks"]] == [report["steps"]] * 2
    assert sum(entry.steps for entry in step_log.read(path / run_folder.STEPS)) == report["steps"] > 0


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.name)
def test_every_released_format_makes_a_page(path, tmp_path):
    assert main(["report", str(path), "--html", str(tmp_path / "run.html")]) == 0
    saved = re.search(r'id="saved">(.*)</script>', (tmp_path / "run.html").read_text())[1]
    overview = json.loads(saved)["overview"]
    is_slow = HAS_STRAGGLER[path.name]
    assert overview["verdict"]["text"] == ("STRAGGLER on rank 1" if is_slow else "Finished with nothing wrong")
    assert [row[-1] > 30 for row in overview["heat"]["run"]["percent"]] == [False, is_slow]


def test_one_rank_that_is_left_out_is_in_the_singular(run, capsys, monkeypatch):
    monkeypatch.setattr("rankwatch.views.report.LISTED_RANKS", 1)
    assert main(["report", str(run)]) == 0
    assert "Left out: 1 rank that waited longer." in capsys.readouterr().out


def test_html_says_what_it_wrote_and_json_stays_json(run, capsys):
    assert main(["report", str(run), "--html", str(run / "run.html")]) == 0
    assert f"Wrote {run / 'run.html'}" in capsys.readouterr().out.splitlines()[-1]
    assert main(["report", str(run), "--html", str(run / "run.html"), "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["steps"] and f"Wrote {run / 'run.html'}" in err


def test_a_damaged_profile_is_named_in_the_page_and_costs_nothing_else(run):
    (run / "profile.json").write_text("{")
    assert main(["report", str(run), "--html", str(run / "run.html")]) == 0
    assert "profile.json is damaged" in (run / "run.html").read_text()


def test_a_profile_is_shown_from_a_path_that_is_not_utf_8(tmp_path, capsys):
    run = shutil.copytree(RELEASED[-1], tmp_path / os.fsdecode(b"caf\xe9") / "run")
    profile = SavedProfile(captures=(capture(0, layer("head", 0.001)),), trace="trace.json")
    (run / "trace.json").touch()
    (run / "profile.json").write_bytes(msgspec.json.encode(profile))
    assert main(["profile", "--show", str(run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["trace"].endswith("caf?/run/trace.json")
    page = tmp_path / "run.html"
    assert main(["report", str(run), "--html", str(page)]) == 0
    assert "caf?/run/trace.json" in page.read_text()
    (run / "profile.json").write_text("{")
    assert main(["report", str(run), "--html", str(page)]) == 0
    assert "profile.json is damaged" in page.read_text()


def test_a_long_read_shows_progress_in_a_terminal(run, capsys, monkeypatch):
    monkeypatch.setattr("rankwatch.runs.saved.PROGRESS_SECONDS", -1)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert main(["report", str(run), "--csv", str(run / "steps.csv")]) == 0
    assert "reading step 1 of" in capsys.readouterr().err


def test_users_text_stays_text(run, capsys):
    status = json.loads((run / "status.json").read_text())
    status["run"] = status["ranks"][0]["node"] = "[red]x\x1b[2J"
    (run / "status.json").write_text(json.dumps(status))
    assert main(["report", str(run.parent)]) == 0
    assert capsys.readouterr().out.count(r"[red]x\x1b[2J") == 2


def test_a_run_killed_before_its_first_save(run, capsys):
    for path in run.iterdir():
        if path.name != "run.json":
            path.unlink()
    assert main(["report", str(run), "--html", str(run / "run.html")]) == 0
    assert "after 0 steps" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda run: shutil.rmtree(run), "is not a folder"),
        (lambda run: (run / "run.json").unlink(), "there is no run in"),
        (lambda run: (run / "run.json").write_text('{"format": 99}'), "Upgrade rankwatch"),
        (lambda run: (run / "status.json").write_text('{"run": '), "status.json is damaged"),
        (lambda run: (run / "gauges.json").write_text("[]"), "gauges.json is damaged"),
        (lambda run: (run / "run.html").mkdir(), "can't write"),
    ],
)
def test_bad_input_is_one_line_and_status_2(run, capsys, damage, words):
    damage(run)
    assert main(["report", str(run), "--html", str(run / "run.html")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


@pytest.mark.parametrize("arguments", [[], ["repot"], ["demo", "fire"], ["hub"]])
def test_a_bad_command_line_is_one_line_and_status_2(arguments, capsys):
    assert main(arguments) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.parametrize(
    ("name", "folder"), [("../up", "_up"), ("..", "run"), ("a b/c", "a_b_c"), ("é" * 200, "é" * 100)]
)
def test_a_runs_name_stays_inside_the_folder(tmp_path, name, folder):
    assert run_folder.create(tmp_path, run_folder.Manifest(format=1, run=name)) == tmp_path / folder
