"""Every run folder in tests/released_runs was written by a real job under a release, and must keep opening whole."""

import json
import re

import pytest
from support import golden
from support.jobs import TESTS

from rankwatch.cli.main import main

RELEASED = TESTS / "released_runs"
RUNS = sorted(path.name for path in RELEASED.iterdir())
PROFILED = [run for run in RUNS if (RELEASED / run / "profile.json").exists()]


@pytest.fixture
def rankwatch(capsys, monkeypatch):
    """Runs a command in the folder of the runs, and returns what it printed."""
    monkeypatch.chdir(RELEASED)
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "COLUMNS"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments):
        status = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert (status, err) == (0, "")
        return out.replace(f"{RELEASED}/", "")

    return run


def missing_from(shown, saved, path=""):
    """The paths of the saved values that `shown` lacks or has changed. It may have more fields."""
    if isinstance(saved, dict) and isinstance(shown, dict):
        return [lost for key in saved for lost in missing_from(shown.get(key, ...), saved[key], f"{path}.{key}")]
    if isinstance(saved, list) and isinstance(shown, list) and len(shown) == len(saved):
        return [lost for i, item in enumerate(saved) for lost in missing_from(shown[i], item, f"{path}[{i}]")]
    return [] if shown == saved else [path]


@pytest.mark.parametrize("run", RUNS)
def test_report(rankwatch, run):
    golden.check(f"runs/{run}/report.txt", rankwatch("report", run))


@pytest.mark.parametrize("run", RUNS)
def test_report_json_has_every_saved_field(rankwatch, run):
    report = json.loads(rankwatch("report", run, "--json"))
    for name in ("status.json", "findings.json"):
        assert missing_from(report, json.loads((RELEASED / run / name).read_text())) == []
    golden.check_json(f"runs/{run}/report.json", report)


@pytest.mark.parametrize("run", RUNS)
def test_report_html(rankwatch, run, tmp_path):
    assert main(["report", run, "--html", str(tmp_path / "run.html")]) == 0
    saved = re.search(r'id="saved">(.*)</script>', (tmp_path / "run.html").read_text())[1]
    golden.check_json(f"runs/{run}/page.json", json.loads(saved))


@pytest.mark.parametrize("run", RUNS)
def test_report_csv_has_every_step_and_can_be_analyzed(rankwatch, run, tmp_path):
    table = tmp_path / "steps.csv"
    report = json.loads(rankwatch("report", run, "--json", "--csv", table))
    heading, *rows = table.read_text().splitlines()
    expected = [f"{step},{rank}" for step in range(1, report["steps"] + 1) for rank in range(report["world_size"])]
    assert [",".join(row.split(",")[:2]) for row in rows] == expected
    golden.check(f"runs/{run}/steps.csv", "\n".join([heading, *rows[:6], "...", *rows[-6:]]))
    golden.check(f"runs/{run}/analyze.txt", rankwatch("analyze", table))
    golden.check_json(f"runs/{run}/analyze.json", json.loads(rankwatch("analyze", table, "--json")))


@pytest.mark.parametrize("run", RUNS)
def test_analyze(rankwatch, run):
    golden.check(f"runs/{run}/analyze-folder.txt", rankwatch("analyze", run))


@pytest.mark.parametrize("run", RUNS)
def test_advise(rankwatch, run):
    golden.check(f"runs/{run}/advise.txt", rankwatch("advise", run))


@pytest.mark.parametrize("run", RUNS)
def test_compare(rankwatch, run):
    golden.check(f"runs/{run}/compare.txt", rankwatch("compare", RUNS[0], run))


@pytest.mark.parametrize("run", PROFILED)
def test_profile(rankwatch, run):
    golden.check(f"runs/{run}/profile.txt", rankwatch("profile", "--show", run))
    table = json.loads(rankwatch("profile", "--show", run, "--json", "--ranks", "1"))
    golden.check_json(f"runs/{run}/profile.json", table)
