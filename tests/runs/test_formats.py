"""A run folder is read by the names of its columns and phases, whichever release wrote it."""

import csv
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from support.elastic_job import ElasticJob
from support.fleet import Fleet
from support.jobs import TESTS

from rankwatch.cli.main import main
from rankwatch.hub.resume import Resume
from rankwatch.runs import run_folder, step_file, step_log
from rankwatch.runs.step_columns import convert
from rankwatch.schema.measurements import FORMAT_1_COLUMNS, SAVED_COLUMNS
from rankwatch.schema.overview import Gauges
from rankwatch.state.trend import Trend
from rankwatch.views.overview import overview_of
from rankwatch.views.terminal import open_console
from rankwatch.views.top import plain, screen

FIRST_HEADINGS = (
    "step,rank,stage,steps,seconds,samples,tokens,data,forward,backward,optimizer,wait,eval,checkpoint,other"
)


@pytest.fixture
def rankwatch(capsys):
    def run(*arguments):
        status = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        assert (status, err) == (0, "")
        return out

    return run


@pytest.fixture
def run(tmp_path):
    return Fleet(2, tmp_path).train(40).finish().path


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def saved_with(run, columns, **filled):
    """A copy of the run whose log has these columns. `filled` gives the value of some."""
    copy = shutil.copytree(run, run.with_name("copy"))
    with (copy / run_folder.STEPS).open("wb") as file:
        for entry in step_log.read(run / run_folder.STEPS):
            by_name = dict(zip(SAVED_COLUMNS, entry.table().T, strict=True))
            by_name |= {name: np.full(entry.ranks, value) for name, value in filled.items()}
            table = np.column_stack([by_name[name] for name in columns]).astype("<f4")
            file.write(step_file.encode(entry.step, entry.steps, entry.time, entry.ranks, table.tobytes()))
    edit_json(copy / run_folder.MANIFEST, lambda manifest: manifest.update(columns=columns))
    return copy


def tables(run):
    return np.array([entry.table() for entry in step_log.read(run / run_folder.STEPS)])


def views_of(run, rankwatch):
    """The text of the report, of `top`, and the page's data."""
    page = run / "run.html"
    report = rankwatch("report", run, "--html", page, "--csv", run / "steps.csv")
    assert "No findings" in rankwatch("analyze", run / "steps.csv")
    opened, console = run_folder.open_run(run), open_console()
    overview = overview_of(opened.status, opened.findings, Trend(), Gauges(), ended=True)
    with console.capture() as top:
        console.print(screen(overview, console))
    data = json.loads(re.search(r'id="saved">(.*)</script>', page.read_text())[1])["overview"]
    return report, top.get() + plain(overview, console), data


def test_a_new_folder_lists_its_columns_and_its_table_starts_like_format_1(run, rankwatch):
    manifest = json.loads((run / run_folder.MANIFEST).read_text())
    assert manifest["format"] == 2
    assert {*FORMAT_1_COLUMNS, "gc_seconds", "compile_seconds"} <= set(manifest["columns"])
    rankwatch("report", run, "--csv", run / "steps.csv")
    assert (run / "steps.csv").read_text().startswith(f"{FIRST_HEADINGS},gc_seconds,compile_seconds")


def test_the_order_of_the_columns_changes_nothing(run):
    assert np.array_equal(tables(saved_with(run, SAVED_COLUMNS[::-1])), tables(run))


def test_a_missing_phase_is_zero_and_a_missing_measurement_is_unknown():
    table = np.array([[1.0, 1.0], [2.0, np.nan]], "<f4")  # The second rank's phases weren't timed.
    found = convert(table, ("seconds", "forward"), ("gc_seconds", "eval", "forward", "seconds"))
    assert np.array_equal(found, [[np.nan, 0, 1, 1], [np.nan, np.nan, np.nan, 2]], equal_nan=True)


def test_a_phase_that_a_folder_has_no_column_for_is_saved_as_other():
    found = convert(np.array([[7.0, 1.0, 2.0, 4.0]], "<f4"), ("seconds", "data", "eval", "other"), ("other", "data"))
    assert found.tolist() == [[6.0, 1.0]]


@pytest.mark.parametrize("phase", ["eval", "data", "wait"])
def test_every_view_takes_a_run_that_lacks_a_phase(run, rankwatch, phase):
    older = saved_with(run, [name for name in SAVED_COLUMNS if name not in (phase, "gc_seconds")])
    edit_json(older / run_folder.STATUS, lambda status: [rank["phase_seconds"].pop(phase) for rank in status["ranks"]])
    report, top, page = views_of(older, rankwatch)
    assert "forward" in report and "fwd" in top
    seconds = dict(zip(page["phase_names"], page["ranks"][0]["phases"], strict=True))
    assert seconds[phase] == 0 and seconds["forward"] == pytest.approx(0.3, rel=0.01)
    with (older / "steps.csv").open() as file:
        assert {row[phase] for row in csv.DictReader(file)} == {"0"}
    assert "No change in speed" in rankwatch("compare", older, run)
    assert "No change in speed" in rankwatch("compare", run, older)


def test_every_view_takes_a_run_with_a_phase_and_a_measurement_of_a_later_release(run, rankwatch):
    later = saved_with(run, ["joules", "dream", *SAVED_COLUMNS], joules=5.0, dream=0.25)

    def add_phase(status):
        for rank in status["ranks"]:
            rank["phase"], rank["phase_seconds"] = "dream", {"dream": 0.25, '"><b>': 1.0} | rank["phase_seconds"]

    edit_json(later / run_folder.STATUS, add_phase)
    finding = {"kind": "straggler", "severity": "warning", "phase": "dream", "summary": "slow", "advice": ""}
    (later / run_folder.FINDINGS).write_text(json.dumps({"findings": [finding]}))
    assert np.array_equal(tables(later), tables(run))
    report, top, page = views_of(later, rankwatch)
    assert "dream 20%" in report and "dream" in top
    assert (page["phase_names"][-1], page["ranks"][0]["phases"][-1]) == ("dream", 0.25)
    shown = json.loads(rankwatch("report", later, "--json"))
    assert shown["ranks"][0]["phase"] == shown["findings"][0]["phase"] == "dream"
    assert "No change in speed" in rankwatch("compare", run, later)


@pytest.mark.parametrize("columns", [[], ["data"], ["seconds", "data", "data"], "seconds"])
def test_a_bad_list_of_columns_is_reported_and_nothing_is_appended(run, columns, capsys):
    entry, before = next(step_log.read(run / run_folder.STEPS)), (run / run_folder.STEPS).read_bytes()
    edit_json(run / run_folder.MANIFEST, lambda manifest: manifest.update(columns=columns))
    assert main(["report", str(run)]) != 0
    assert "run.json is damaged" in capsys.readouterr().err
    with pytest.raises(OSError, match=r"run\.json is damaged"):
        step_log.StepLog(run / run_folder.STEPS).append([entry])
    assert (run / run_folder.STEPS).read_bytes() == before


def test_a_hub_that_takes_over_a_format_1_folder_appends_in_its_columns(tmp_path):
    cluster = ElasticJob(tmp_path)
    shutil.copy(TESTS / "released_runs/format-1/run.json", cluster.path)
    cluster.launch("a").run(10).replace_hub().run(10).hub.recorder.flush(10)
    assert json.loads((cluster.path / run_folder.MANIFEST).read_text())["format"] == 1
    damage = []
    entries = list(step_log.read(cluster.path / run_folder.STEPS, damage))
    assert (sum(entry.steps for entry in entries), damage) == (cluster.total_steps, [])
    for entry in entries:
        table = np.frombuffer(entry.values, "<f4").reshape(entry.ranks, 11)
        assert table[:, 3:].sum(axis=1) == pytest.approx(table[:, 0], rel=1e-4)


def test_a_hub_goes_on_from_totals_that_were_saved_in_other_columns(tmp_path):
    cluster = ElasticJob(tmp_path).launch("a").run(10)
    cluster.hub.recorder.flush(10)
    before = cluster.replace_hub().hub.job
    path = cluster.path / run_folder.RESUME
    saved = run_folder.read_json(path, Resume)

    def reordered(totals):
        rows = np.frombuffer(totals).reshape(-1, len(saved.columns))
        return np.column_stack([rows[:, ::-1], np.ones(len(rows))]).tobytes()

    ranks = [replace(rank, totals=reordered(rank.totals)) for rank in saved.ranks]
    columns = (*saved.columns[::-1], "dream")
    path.write_bytes(
        run_folder.as_json(replace(saved, columns=columns, ranks=ranks, step_totals=reordered(saved.step_totals)))
    )
    after = cluster.replace_hub().hub.job
    assert before.aligner.totals.any() and np.array_equal(after.aligner.totals, before.aligner.totals)
    assert np.array_equal(after.ranks[1].totals, before.ranks[1].totals)


def test_analyze_finds_a_stragglers_cause_in_the_saved_measurements(tmp_path, rankwatch):
    lines = ["step,rank,seconds,forward,wait,gc_seconds"]
    for step in range(1, 101):
        lines += [f"{step},{rank},1.5,1,0.5,{'' if step % 2 else 0}" for rank in range(3)] + [f"{step},3,1.5,1.5,0,0.5"]
    (tmp_path / "steps.csv").write_text("\n".join(lines))
    [finding] = json.loads(rankwatch("analyze", tmp_path / "steps.csv", "--json"))["findings"]
    assert (finding["kind"], finding["ranks"], finding["cause"]) == ("straggler", [3], "gc")
