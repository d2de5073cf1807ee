"""Advice in every command that shows it."""

import json
import re
import shutil

import pytest
from rich.cells import cell_len
from rich.console import Console
from support.advice import LONG_CODE, ODD_REPORT, wasteful
from support.fleet import Fleet, served
from support.jobs import TESTS

from rankwatch.advice.advisor import Advisor
from rankwatch.cli.live import LiveHub
from rankwatch.cli.main import main
from rankwatch.runs.run_folder import LOSSES
from rankwatch.schema.overview import OVERVIEW_ROUTE, Overview
from rankwatch.views import top

ESCAPED = r"[red]</script><img src=x>\x1b[2J"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Steps of `both` take 1 s, plus 0.25 s for data and 0.5 s for checkpoints on average."""
    folder = tmp_path_factory.mktemp("runs")
    wasteful(folder, run="both", data=0.25, checkpoint=5).finish()
    wasteful(folder, run="half", data=0.25).finish()
    Fleet(1, folder, run="tuned").train(1).train(60, data=-0.05, forward=0.05).finish()
    Fleet(1, folder, run="brief").train(4).finish()
    return folder


@pytest.fixture
def rankwatch(capfd):
    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        out, run.errors = capfd.readouterr()
        return json.loads(out) if "--json" in arguments else out

    return run


def test_each_entry_has_its_gain_and_change_and_then_comes_the_total(runs, rankwatch):
    report, text = rankwatch("advise", runs / "both", "--json"), rankwatch("advise", runs / "both")
    assert [entry["kind"] for entry in report["advice"]] == ["checkpoint", "input"]
    total = f"{report['combined_speedup_ratio']:.2f}x"
    wanted = [f"both could run {total} as fast, with 2 changes."]
    for entry in report["advice"]:
        assert entry.keys() >= {"kind", "speedup_ratio", "ranks", "where", "summary", "change"}
        wanted += [f"{entry['speedup_ratio']:.2f}x from {entry['kind']}", *entry["change"].splitlines()]
    wanted.append(f"{total} with both changes. 60 steps took 105 s")
    assert re.search(".*".join(map(re.escape, wanted)), text, re.S), text


@pytest.mark.parametrize(
    ("run", "verdict", "words"), [("tuned", "nothing_to_gain", "Nothing to gain"), ("brief", "too_short", "Too short")]
)
def test_without_advice_it_says_why(runs, rankwatch, run, verdict, words):
    report = rankwatch("advise", runs / run, "--json")
    assert (report["advice"], report["verdict"]) == ([], verdict)
    assert rankwatch("advise", runs / run).startswith(words) and f"\n{words}" in rankwatch("report", runs / run)


def test_an_older_folder_is_told_what_it_lacks(rankwatch):
    run = TESTS / "released_runs/format-1"
    missing, text = rankwatch("advise", run, "--json")["missing"], " ".join(rankwatch("advise", run).split())
    assert missing and all(sentence in text for sentence in missing)


def test_report_analyze_and_the_html_have_the_same_advice(runs, rankwatch, tmp_path):
    whole = rankwatch("advise", runs / "both", "--json")
    for command in ("report", "analyze"):
        shown = rankwatch(command, runs / "both", "--json")
        assert {"advice": shown["advice"], **shown["advice_summary"]} == whole
    assert "x from checkpoint\n" in rankwatch("report", runs / "both", "--html", tmp_path / "run.html")
    saved = re.search(r'id="saved">(.*)</script>', (tmp_path / "run.html").read_text())[1]
    assert json.loads(saved)["overview"]["advice"] == whole


def test_with_no_run_it_takes_the_live_job_or_else_the_newest_run(runs, rankwatch, monkeypatch, tmp_path):
    shutil.copytree(runs / "both", tmp_path / "rankwatch-runs/both")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rankwatch.cli.live.local_hubs", list)
    assert rankwatch("advise").startswith("both could run")
    with served(wasteful(data=0.25)) as (url, _):
        assert [entry["kind"] for entry in rankwatch("advise", "--url", url, "--json")["advice"]] == ["input"]
        monkeypatch.setattr("rankwatch.cli.live.local_hubs", lambda: [LiveHub(url, run="live")])
        assert rankwatch("advise").startswith("live could run")


@pytest.mark.parametrize("command", ["advise", "report", "runs"])
def test_the_default_folder_may_start_with_a_tilde(runs, rankwatch, monkeypatch, tmp_path, command):
    shutil.copytree(runs / "both", tmp_path / "runs/both")
    monkeypatch.setattr("rankwatch.cli.live.local_hubs", list)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RANKWATCH_DIR", "~/runs")
    assert re.search("^both ", rankwatch(command), re.M)
    monkeypatch.setenv("RANKWATCH_DIR", "~no-such-user/runs")
    rankwatch(command, status=2)
    assert "~no-such-user/runs" in rankwatch.errors


@pytest.mark.parametrize(("arguments", "words"), [("nowhere", "is not a folder"), ("both --url a:1", "but not both")])
def test_bad_input_is_one_line(runs, rankwatch, monkeypatch, arguments, words):
    monkeypatch.chdir(runs)
    rankwatch("advise", *arguments.split(), status=2)
    [line] = rankwatch.errors.splitlines()
    assert words in line


def test_damaged_evidence_fails_advise_and_no_other_command(runs, rankwatch, tmp_path):
    run = shutil.copytree(runs / "both", tmp_path / "run")
    (run / LOSSES).write_text("{")
    rankwatch("advise", run, status=2)
    assert f"{LOSSES} is damaged" in rankwatch.errors
    report = rankwatch("report", run, "--json")
    assert (report["steps"], report["advice"], report["advice_summary"]) == (61, None, None)
    assert f"{LOSSES} is damaged" in rankwatch.errors
    assert "Faster" in rankwatch("compare", run, runs / "tuned") and "findings" in rankwatch("analyze", run, "--json")


def test_users_text_stays_text_and_code_is_never_wrapped(runs, rankwatch, monkeypatch):
    monkeypatch.setattr(Advisor, "for_run", lambda *_: ODD_REPORT)
    text = rankwatch("advise", runs / "both")
    assert "\x1b" not in text and text.count(ESCAPED) == 4 * 5 + 1
    assert text.count(f"\n{' ' * 15}{LONG_CODE}\n") == 5 and "1.40x from python on ranks 1-2\n" in text
    brief = rankwatch("report", runs / "both")
    assert brief.count(LONG_CODE) == 3 and "has 2 smaller gains too.\n3.00x with all 5 changes" in brief


def test_top_shows_the_best_entries_where_there_is_room(rankwatch, monkeypatch):
    monkeypatch.setattr(Advisor, "for_job", lambda *_: ODD_REPORT)
    with served(wasteful(ranks=64, rounds=1)) as (url, _):
        text, hub = rankwatch("top", "--url", url), LiveHub(url)
        overview = hub.decode(hub.get(OVERVIEW_ROUTE), Overview)
    assert "\nto gain 1.50x from input, at load, " in text and "3.00x with all 5 changes: rankwatch advise\n" in text
    assert "\x1b" not in text and "checkpoint" not in text and max(map(len, text.splitlines())) <= 80
    for height, has_room in ((24, True), (10, False)):
        console = Console(width=50, height=height, color_system=None)
        with console.capture() as shown:
            console.print(top.screen(overview, console))
        lines = shown.get().splitlines()
        assert (len(lines), max(map(cell_len, lines)) <= 50, "1.50x" in shown.get()) == (height, True, has_room)


@pytest.mark.parametrize(
    ("after", "gone", "left", "measured"),
    [("tuned", ["checkpoint", "input"], [], 1.75), ("half", ["checkpoint"], ["input"], 1.75 / 1.25)],
)
def test_compare_holds_the_advice_that_went_against_the_gain(runs, rankwatch, after, gone, left, measured):
    """The checkpoints count in the measured gain, and the first step doesn't."""
    advised, text = rankwatch("advise", runs / "both", "--json"), rankwatch("compare", runs / "both", runs / after)
    ratios = re.search(r"no longer gets: predicted ([\d.]+)x, measured ([\d.]+)x", text).groups()
    predicted = advised["advice"][0]["speedup_ratio"] if left else advised["combined_speedup_ratio"]
    assert list(map(float, ratios)) == pytest.approx([predicted, measured], abs=0.011)
    assert [re.findall(rf"  {label} +[\d.]+x from (\w+)", text) for label in ("gone", "left")] == [gone, left]


@pytest.mark.parametrize(("checkpoint", "gone"), [(1, ["checkpoint"]), (4, [])])
def test_compare_counts_advice_as_taken_when_little_of_it_is_left(runs, rankwatch, tmp_path, checkpoint, gone):
    wasteful(tmp_path, run="less", data=0.25, checkpoint=checkpoint).finish()
    assert "checkpoint" in [entry["kind"] for entry in rankwatch("advise", tmp_path / "less", "--json")["advice"]]
    assert re.findall(r"  gone +[\d.]+x from (\w+)", rankwatch("compare", runs / "both", tmp_path / "less")) == gone


@pytest.mark.parametrize(("before", "after"), [("both", "both"), ("both", "brief"), ("tuned", "both")])
def test_compare_says_nothing_of_advice_that_has_not_gone(runs, rankwatch, before, after):
    assert "predicted" not in rankwatch("compare", runs / before, runs / after)
