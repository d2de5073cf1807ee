"""`rankwatch runs` and `rankwatch nodes`, on made-up and released run folders."""

import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pytest
from support.history import DAY, EPOCH, attempt, blame, launch
from support.jobs import TESTS, python_path

from rankwatch.base.frames import Frame
from rankwatch.cli.main import main
from rankwatch.runs.launches import Launch, _boot_id
from rankwatch.runs.node_record import rank_nodes
from rankwatch.schema.finding import Kind, Severity
from rankwatch.schema.history import LaunchRecord, Origin
from rankwatch.schema.phases import Phase

NODES = tuple(f"node-{number}" for number in range(4))
LINE = Frame(file="/src/train.py", line=7, function="main")


@pytest.fixture
def rankwatch(capsys, tmp_path):
    def run(command, *arguments, status=0):
        assert main([command, str(tmp_path), *arguments]) == status
        out, run.errors = capsys.readouterr()
        return json.loads(out)[command] if "--json" in arguments else out

    return run


def test_launches_with_one_name_are_one_run_and_the_newest_is_first(rankwatch, tmp_path):
    launch(tmp_path, "llama", attempt("a", 0, save_seconds=2), commit="1" * 40)
    launch(tmp_path, "llama-2", attempt("x", 100, outcome="cancelled"), user="bob")
    again = attempt("b", 200, outcome="finished", origin=Origin(attempt="a", step=21))
    launch(tmp_path, "llama", again, commit="2" * 40, command="torchrun train.py", tags={"team": "speech"})
    llama, other = rankwatch("runs", "--json")
    expected = {
        "run": "llama",
        "user": "ada",
        "command": "torchrun train.py",
        "commit": "2" * 40,
        "tags": {"team": "speech"},
        "outcome": "finished",
        "attempts": 2,
        "goodput_ratio": 0.3871,
        "lost_seconds": {"startup": 20, "redone": 80, "stopped": 90, "checkpoint": 0, "waiting": 0},
    }
    assert {name: llama[name] for name in expected} == expected
    assert [each["commit"][0] for each in llama["attempt_details"]] == ["1", "2"]
    assert (other["run"], other["attempts"], other["outcome"]) == ("llama-2", 1, "cancelled")
    for option, name in (("--user=bob", "llama-2"), ("--tag=team=speech", "llama"), ("--run=llama", "llama")):
        assert [run["run"] for run in rankwatch("runs", "--json", option)] == [name]
    text = rankwatch("runs")
    assert text.splitlines()[1].split()[4:9] == ["finished", "2", "5", "min", "39%"]
    assert "llama: save a checkpoint every 27 s (27 steps)" in text
    assert "attempt 1, step 21" in rankwatch("runs", "--run", "llama")
    rankwatch("runs", "--run", "alpaca", status=2)


def test_jobs_that_were_named_after_the_same_second_are_two_runs(rankwatch, tmp_path):
    for name in "ab":
        launch(tmp_path, "train-20260101-120000", attempt(name, 0), named_by="time")
    assert [run["attempts"] for run in rankwatch("runs", "--json")] == [1, 1]


def test_folders_of_earlier_releases_are_listed(rankwatch, tmp_path):
    for name in ("format-1", "format-1-hang", "format-2"):
        shutil.copytree(TESTS / "released_runs" / name, tmp_path / name)
    runs = {run["run"]: run for run in rankwatch("runs", "--json")}
    assert {name: run["outcome"] for name, run in runs.items()} == {
        "demo": "finished",
        "straggler-then-hang": "hung",
        "sample": "finished",
    }
    assert runs["demo"]["goodput_ratio"] == pytest.approx(0.30, abs=0.005)  # Its report says 30% useful work.
    assert runs["straggler-then-hang"]["lost_seconds"]["stopped"] == pytest.approx(12, abs=1)
    assert runs["sample"]["lost_seconds"]["checkpoint"] == pytest.approx(0.1, abs=0.01)
    [node] = rankwatch("nodes", "--json")
    assert (node["node"], node["runs"], node["findings"], node["suspect"]) == ("node-0", 3, 2, False)
    assert rankwatch.errors == ""


def test_bad_folders_are_named_and_skipped(rankwatch, tmp_path):
    good = launch(tmp_path, "good", attempt("a", 0))
    damages = {
        "cut": ("run.json", b'{"format": 2, "ru'),
        "newer": ("run.json", b'{"format": 99}'),
        "other-tool": ("run.json", b'{"epochs": 3}'),
        "status": ("status.json", b"\0" * 9),
        "findings": ("findings.json", b"[]"),
        "attempts": ("attempts.json", (good / "attempts.json").read_bytes().replace(b"%r" % EPOCH, b"1e300")),
    }
    for name, (file, content) in damages.items():
        (launch(tmp_path, name, attempt("a", 0)) / file).write_bytes(content)
    (tmp_path / "photos\x1b[2J").mkdir()
    (tmp_path / "pipe").mkdir()
    os.mkfifo(tmp_path / "pipe/run.json")
    (tmp_path / "notes.txt").touch()
    (tmp_path / "latest").symlink_to(good)
    assert [(run["run"], run["attempts"]) for run in rankwatch("runs", "--json")] == [("good", 1)]
    named = {line.split(":")[0].rpartition("/")[2] for line in rankwatch.errors.splitlines()}
    assert named == {*damages, "photos\\x1b[2J", "pipe"}


def test_another_users_folder_is_read_only_on_request(rankwatch, tmp_path):
    if os.getuid():
        pytest.skip("needs root, to give a folder away")
    launch(tmp_path, "llama", attempt("a", 0))
    os.chown(launch(tmp_path, "llama", attempt("b", 200), user="eve"), 54321, -1)
    assert [run["user"] for run in rankwatch("runs", "--json")] == ["ada"]
    assert "llama-2: it belongs to 54321" in rankwatch.errors
    assert [run["user"] for run in rankwatch("runs", "--json", "--all-users")] == ["eve", "ada"]


def test_no_runs(rankwatch, tmp_path):
    assert "There is no run" in rankwatch("runs") and rankwatch("nodes", "--json") == []
    assert main(["runs", str(tmp_path / "missing")]) == 2


def test_a_hub_on_this_machine_runs_for_exactly_as_long_as_its_process(rankwatch, tmp_path):
    path = launch(tmp_path, "r", attempt("a", 0, has_ended=False), updated_at=time.time(), locked_on=_boot_id())
    code = f"from rankwatch.runs.launches import *; print(lock_folder(Path({str(path)!r})), flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"PYTHONPATH": python_path()}}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as hub:
        hub.stdout.readline()
        outcomes = [rankwatch("runs", "--json")[0]["outcome"]]
        hub.send_signal(signal.SIGKILL)
    assert [*outcomes, rankwatch("runs", "--json")[0]["outcome"]] == ["running", "failed"]
    assert "No end was recorded" in rankwatch("runs", "--run", "r")


@pytest.mark.parametrize(("silent_seconds", "outcome"), [(30, "running"), (300, "hung")])
def test_a_hub_elsewhere_runs_for_as_long_as_it_saves(rankwatch, tmp_path, silent_seconds, outcome):
    hung = attempt("a", 0, outcome="hung", has_ended=False)
    launch(tmp_path, "r", hung, updated_at=time.time() - silent_seconds, locked_on="another machine")
    assert rankwatch("runs", "--json")[0]["outcome"] == outcome


def test_a_node_that_is_slow_in_three_runs_is_the_only_suspect(rankwatch, tmp_path):
    nodes = (*NODES, "bad; rm")
    for number, node in enumerate(["bad; rm", "node-1", "bad; rm", None, "bad; rm"]):
        findings = [blame(node, where=LINE)] * bool(node)
        launch(tmp_path, f"run-{number}x", attempt("a", number * DAY), nodes=nodes, findings=findings)
    ranked = [(each["node"], each["runs"], each["findings"], each["suspect"]) for each in rankwatch("nodes", "--json")]
    assert ranked[:3] == [("bad; rm", 5, 3, True), ("node-1", 5, 1, False), ("node-0", 5, 0, False)]
    assert shlex.split(rankwatch("nodes").splitlines()[-1]) == ["--exclude=bad; rm"]


def runs_with(*findings, nodes=NODES, days=0):
    """A run for each finding, or for each None."""
    record = LaunchRecord(nodes=nodes)
    attempts = (attempt("a", days * DAY),)
    return [
        [Launch(path=TESTS, run="", record=record, attempts=attempts, findings=(each,) * bool(each))]
        for each in findings
    ]


def suspects(runs):
    return [node.node for node in rank_nodes(runs) if node.suspect]


@pytest.mark.parametrize(
    ("fields", "counts"),
    [
        ({"kind": Kind.GPU_FAULT}, True),
        ({"kind": Kind.NODE_LOST}, True),
        ({"kind": Kind.HANG, "cause": "device"}, True),
        ({"kind": Kind.RANK_LOST, "evidence": {"error": "RuntimeError: CUDA error: uncorrectable ECC error"}}, True),
        ({"kind": Kind.RANK_LOST, "cause": "signal", "evidence": {"signal": 9}}, True),
        ({"cause": "cpu_starved"}, True),
        ({"kind": Kind.RANK_LOST, "cause": "oom", "evidence": {"signal": 9}}, False),
        ({"kind": Kind.RANK_LOST, "cause": "signal", "evidence": {"signal": 11}}, False),
        ({"kind": Kind.RANK_LOST, "cause": "exception", "evidence": {"error": "ValueError: bad"}}, False),
        ({"kind": Kind.RANK_LOST, "evidence": {"error": "torch.OutOfMemoryError: CUDA out of memory"}}, False),
        ({"kind": Kind.NODE_LOST, "cause": "oom"}, False),
        ({"kind": Kind.HANG, "cause": "blocked"}, False),
        ({"kind": Kind.LR_MISMATCH}, False),
        ({"kind": Kind.MEMORY_LEAK}, False),
        ({"cause": "more_work"}, False),
        ({"cause": "gil"}, False),
        ({"severity": Severity.INFO}, False),
        ({"ranks": (0,), "phase": Phase.OTHER}, False),
        ({"kind": Kind.NODE_LOST, "nodes": NODES}, False),
    ],
    ids=str,
)
def test_only_what_a_node_can_cause_counts_against_it(fields, counts):
    assert suspects(runs_with(*[blame("node-2", **fields)] * 3)) == ["node-2"] * counts


def test_one_run_makes_no_suspect_however_many_attempts_it_has():
    assert suspects([[launch for [launch] in runs_with(*[blame("node-2", Kind.GPU_FAULT)] * 10)]]) == []


def test_a_slow_line_that_moves_with_its_rank_is_the_scripts_fault():
    moving = [blame(node, where=LINE) for node in ("node-1", "node-2") * 4]
    assert [node.faulty_runs for node in rank_nodes(runs_with(*moving))] == [0] * 4


def test_old_faults_and_rare_ones_weigh_less():
    old, new = (runs_with(*[blame(node)] * 3, days=days) for node, days in (("node-1", 0), ("node-2", 60)))
    assert suspects(old) == ["node-1"] and suspects(old + new) == ["node-2"]
    busy = runs_with(*[blame("busy")] * 3, *[None] * 60, nodes=("busy", "node-0"))
    rare = runs_with(*[blame("rare")] * 3, nodes=("rare", "node-0"))
    assert [(node.node, node.suspect) for node in rank_nodes(busy + rare)[:2]] == [("rare", True), ("busy", False)]


def test_faults_that_strike_at_random_seldom_make_a_suspect():
    draw, cluster, alarms = random.Random(0), [f"n{number}" for number in range(32)], 0
    for _ in range(40):
        used = [tuple(draw.sample(cluster, 4)) for _ in range(60)]
        runs = [runs_with(blame(nodes[0]) if draw.random() < 0.3 else None, nodes=nodes)[0] for nodes in used]
        alarms += bool(suspects(runs))
    assert alarms <= 4


def test_the_dates_are_those_of_the_faults():
    [node, *_] = rank_nodes(runs_with(blame("node-1", opened_at=EPOCH + 5)))
    assert (node.node, node.last_fault_at, node.kinds) == ("node-1", EPOCH + 5, {"straggler": 1})
