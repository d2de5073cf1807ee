import json
import shutil

import pytest
from support.jobs import TESTS

from rankwatch.cli.main import main
from rankwatch.runs import step_log


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(TESTS / "released_runs" / "format-1", tmp_path / "run")


@pytest.mark.parametrize(
    "command",
    [
        "report {run}",
        "report {run} --json",
        "report {run} --csv {run}/a.csv",
        "report {run} --json --html {run}/a.html --csv {run}/a.csv",
        "compare {run} {whole}",
    ],
)
def test_damaged_steps_are_named_once_on_stderr(run, capsys, command):
    path = run / "steps.msgpack"
    whole, content = shutil.copytree(run, run.parent / "whole"), bytearray(path.read_bytes())
    content[len(content) // 4 : len(content) // 4 + 200] = bytes(200)
    path.write_bytes(content)
    lost = sorted(
        {each.step for each in step_log.read(whole / path.name)} - {each.step for each in step_log.read(path)}
    )
    assert len(lost) in (2, 3)
    assert main([word.format(run=run, whole=whole) for word in command.split()]) == 0
    output = capsys.readouterr()
    (warning,) = [line for line in output.err.splitlines() if " is damaged:" in line]
    assert f"{path} is damaged: skipped " in warning
    assert warning.endswith(f" bytes. Steps lost: {lost[0]} to {lost[-1]}.")
    assert "damaged:" not in output.out


def test_a_run_with_steps_saved_twice_gives_a_table_that_analyze_accepts(run, capsys):
    path = run / "steps.msgpack"
    path.write_bytes(path.read_bytes() * 2)
    assert main(["report", str(run), "--csv", str(run / "steps.csv")]) == 0
    assert "damaged" not in capsys.readouterr().err
    assert main(["analyze", str(run / "steps.csv"), "--json"]) == 0
    assert [finding["ranks"] for finding in json.loads(capsys.readouterr().out)["findings"]] == [[1]]
