import json
import shutil

import pytest
from support.jobs import TESTS

from rankwatch.cli.main import main
from rankwatch.hub import run_folder, step_log

RELEASED = sorted((TESTS / "released_runs").iterdir())


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(RELEASED[-1], tmp_path / "run")


@pytest.mark.parametrize("path", RELEASED, ids=lambda path: path.name)
def test_every_released_format_opens_whole(path, capsys):
    assert main(["report", str(path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [(finding["kind"], finding["ranks"]) for finding in report["findings"]] == [("straggler", [1])]
    assert [rank["steps"] for rank in report["ranks"]] == [report["steps"]] * 2
    assert sum(entry.steps for entry in step_log.read(path / run_folder.STEPS)) == report["steps"] > 0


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
    assert main(["report", str(run)]) == 0
    assert "after 0 steps" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda run: shutil.rmtree(run), "is not a folder"),
        (lambda run: (run / "run.json").unlink(), "there is no run in"),
        (lambda run: (run / "run.json").write_text('{"format": 99}'), "Upgrade rankwatch"),
        (lambda run: (run / "status.json").write_text('{"run": '), "status.json is damaged"),
    ],
)
def test_bad_input_is_one_line_and_status_2(run, capsys, damage, words):
    damage(run)
    assert main(["report", str(run)]) == 2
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
