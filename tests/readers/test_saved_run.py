import json
import pickle
import shutil

import pytest
from support.flights import play
from support.jobs import TESTS
from support.simulator import Simulation

from rankwatch.cli.main import main
from rankwatch.runs import run_folder
from rankwatch.runs.step_log import Entry, StepLog
from rankwatch.schema.phases import Phase
from rankwatch.schema.slot import Column

RELEASED = TESTS / "released_runs"
RUNS = sorted(RELEASED.iterdir())


@pytest.fixture
def run(tmp_path):
    """A straggler on rank 1 from step 42, and then a hang."""
    return shutil.copytree(RELEASED / "format-1-hang", tmp_path / "runs" / "run")


@pytest.fixture
def analyze(capsys):
    def findings_of(path):
        capsys.readouterr()
        assert main(["analyze", str(path), "--json"]) == 0
        return json.loads(capsys.readouterr().out)["findings"]

    return findings_of


def saved(run):
    return json.loads((run / "findings.json").read_text())["findings"]


def save(run, findings):
    (run / "findings.json").write_text(json.dumps({"findings": findings}))


def fields(findings, *names):
    return [tuple(finding[name] for name in names) for finding in findings]


@pytest.mark.parametrize("run", RUNS, ids=lambda path: path.name)
def test_a_released_run_has_each_fault_once_with_its_line(run, analyze):
    names = "id", "kind", "ranks", "phase", "state", "where", "places"
    findings = analyze(run)
    assert fields(findings, *names) == fields(saved(run), *names)
    for finding, before in zip(findings, saved(run), strict=True):
        assert [row for row in before["details"] if row[0] != "cost" and row not in finding["details"]] == []
        assert finding["opened_at"] == pytest.approx(before["opened_at"], abs=10)


@pytest.mark.parametrize("run", RUNS, ids=lambda path: path.name)
def test_steps_are_judged_as_their_table_is(run, analyze, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    save(copy, [])
    assert main(["report", str(copy), "--csv", str(tmp_path / "steps.csv")]) == 0
    names = "id", "ranks", "phase", "cause", "step", "summary", "slowdown_ratio"
    judged = fields(analyze(copy), *names)
    assert judged == fields(analyze(tmp_path / "steps.csv"), *names) and bool(judged) == bool(saved(run))


def test_a_fault_that_the_job_missed_is_found_and_placed(run, analyze):
    hang = saved(run)[1]
    save(run, [hang])
    straggler, kept = analyze(run)
    assert (straggler["ranks"], straggler["nodes"], kept) == ([1], ["node-0"], hang)


def test_a_finding_that_reopened_is_listed_once(run, analyze):
    straggler = saved(run)[0]
    ended = straggler | {"state": "resolved", "resolved_at": straggler["opened_at"] + 2}
    save(run, [ended, straggler | {"id": "straggler-2", "step": 100, "where": None, "details": []}])
    assert fields(analyze(run), "id", "where") == [("straggler-1", straggler["where"])]


def test_a_cause_that_only_the_live_job_showed_is_kept(run, analyze):
    straggler = saved(run)[0] | {"cause": "cpu_starved", "advice": "Give it a core."}
    straggler["details"].append(["cause", "it gets no CPU"])
    save(run, [straggler])
    (finding,) = analyze(run)
    assert (finding["cause"], finding["advice"]) == ("cpu_starved", "Give it a core.")
    assert sorted(finding["details"]) == sorted(straggler["details"])


def test_a_line_of_another_phase_is_shown_but_not_blamed(run, analyze):
    save(run, [saved(run)[0] | {"phase": "forward"}])
    (finding,) = analyze(run)
    assert (finding["phase"], finding["where"]) == ("data", None)
    assert "train.py:23" in dict(finding["details"])["live"]


def test_a_saved_verdict_that_the_steps_refute_is_left_out_and_named(run, analyze, capsys):
    save(run, [saved(run)[0] | {"ranks": [0]}])
    assert fields(analyze(run), "id", "ranks", "where") == [("straggler-2", [1], None)]
    assert main(["analyze", str(run)]) == 0
    assert "don't confirm it: straggler-1." in capsys.readouterr().out


@pytest.mark.parametrize("kept_share", [0, 0.25])
def test_a_saved_verdict_whose_steps_are_lost_is_kept(run, analyze, kept_share):
    content = (run / "steps.msgpack").read_bytes()
    (run / "steps.msgpack").write_bytes(content[: int(len(content) * kept_share)])
    findings = analyze(run)
    assert [finding for finding in findings if finding["cause"] != "too_short"] == saved(run)
    assert len(findings) == (2 if kept_share else 3)


def test_damage_is_reported_as_report_does(run, capsys):
    content = bytearray((run / "steps.msgpack").read_bytes())
    content[5000:5200] = bytes(200)
    (run / "steps.msgpack").write_bytes(content)
    for expected_status, words in ((0, "Steps lost: "), (2, "status.json is damaged")):
        errors = []
        for command in ("report", "analyze"):
            assert main([command, str(run)]) == expected_status
            errors.append(capsys.readouterr().err)
        assert errors[0] == errors[1] and errors[0].count(words) == 1
        (run / "status.json").write_text("{")


def test_the_folder_above_means_its_newest_run(run, capsys):
    shutil.copytree(RELEASED / "format-1", run.parent / "z-older")
    assert main(["analyze", str(run.parent)]) == 0
    output = capsys.readouterr().out
    assert "HANG" in output and f"Judged 156 saved steps of {run}." in output


@pytest.mark.parametrize("where", ["runs", "runs/run", "runs/run/dumps"])
@pytest.mark.parametrize("as_json", [False, True])
def test_a_folder_with_dumps_reads_as_dumps(run, analyze, tmp_path, where, as_json):
    (tmp_path / where).mkdir(exist_ok=True)
    for rank, dump in enumerate(play("blocked", 4)):
        content = json.dumps(dump).encode() if as_json else pickle.dumps(dump)
        (tmp_path / where / f"trace_{rank}{'.json' * as_json}").write_bytes(content)
    assert fields(analyze(run.parent if where == "runs" else run), "kind", "ranks") == [("hang", [4])]


@pytest.mark.parametrize(
    ("slow_before", "slow_after", "expected"),
    [(False, False, []), (True, True, [([1], "open")]), (True, False, [([1], "resolved")])],
)
@pytest.mark.parametrize("later_ranks", [4, 8], ids=["resize", "restart"])
def test_a_new_attempt_is_no_fault_and_repeats_none(tmp_path, analyze, later_ranks, slow_before, slow_after, expected):
    path, now = run_folder.create(tmp_path, run_folder.Manifest(format=run_folder.FORMAT)), 1e9
    for earlier_steps, ranks, slow in ((0, 8, slow_before), (100, later_ranks, slow_after)):
        job, entries = Simulation(1, ranks, 100, seconds=8 / ranks), []
        now += 20
        for row in (job.slow([1], 0.5, Phase.DATA) if slow else job).rows():
            now += float(row.values[:, Column.SECONDS].max())
            entries.append(Entry.of(row, earlier_steps, now))
        StepLog(path / run_folder.STEPS).append(entries)
    assert fields(analyze(path), "ranks", "state") == expected
