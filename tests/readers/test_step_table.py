import json
import random
import shutil

import numpy as np
import pytest
from support.jobs import TESTS
from support.simulator import Simulation

from rankwatch.base.errors import InputError
from rankwatch.cli.main import main
from rankwatch.readers.step_table import analyze_table, write_table
from rankwatch.schema.phases import Phase
from rankwatch.state.window import COLUMNS

HEADER = "step,rank,seconds,forward,wait"
ROWS = [
    f"{1000 + 3 * step},{rank},1.55,{1.5 if rank == 8 else 1.0},{0.05 if rank == 8 else 0.55}"
    for step in range(12)
    for rank in (0, 4, 8)
]
CLEAN = "\n".join([HEADER, *ROWS]) + "\n"


def analyze(tmp_path, content):
    path = tmp_path / "steps.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [(f.kind.value, f.ranks, f.slowdown_ratio) for f in analyze_table(path)]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ",").replace("\n1", "\n1."),
        ("Données du job\n\n" + CLEAN.replace("\n", "\n,,,,\n")).encode("cp1252"),
        CLEAN.upper().replace(",", " , ").replace("\n", ",\r"),
        "\n".join([HEADER, *random.Random(0).sample(ROWS, len(ROWS) - 4)]),
        "\n".join(row.rpartition(",")[0] for row in [HEADER, *ROWS]),
        "\n".join(",".join(row.split(",")[:3] + row.split(",")[4:]) for row in [HEADER, *ROWS]),
        CLEAN.replace(",0.55", ",").replace(",0.05", ","),
        CLEAN.replace(",0.55", ",NA"),
    ],
    ids=[
        "clean",
        "BOM",
        "UTF-16",
        "German",
        "title",
        "spaced",
        "shuffled with gaps",
        "no wait",
        "only wait",
        "empty wait",
        "some waits unknown",
    ],
)
def test_a_table_as_people_save_it(tmp_path, content):
    assert analyze(tmp_path, content) == [("straggler", (8,), 1.476)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "is empty"),
        (HEADER, "no rows"),
        ("title\nstep,rank,time\n1,0,1", "line 2: there is no column named seconds"),
        ("step,rank,seconds,rank\n1,0,1,0", "two columns named rank"),
        (CLEAN + "\n2000,0,fast,1,0", "line 39: seconds must be a number of 0 or more, not 'fast'"),
        (CLEAN + "2000,0,1,-1,0", "line 38: forward must be"),
        (CLEAN + "2000,0,inf,1,0", "line 38: seconds must be"),
        (CLEAN + "2000,1.5,1,1,0", "line 38: rank must be a whole number"),
        (CLEAN + "2000,70000,1,1,0", "line 38: rank must be below"),
        (CLEAN + "2000,0,1,5,1,0", "line 38: there are more cells"),
        (CLEAN + "2000,0,1,900,100", "line 38: the phases add up to far more"),
        (CLEAN + ROWS[0], "line 38: step 1000 of rank 0 is on line 2 too"),
        ('step,rank,seconds\n1,0,"1,234"', "line 2: seconds is '1,234', which may be"),
        (b"PK\x03\x04\0\0", "is not text"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else None,
)
def test_bad_input_is_named(tmp_path, content, words):
    with pytest.raises(InputError) as error:
        analyze(tmp_path, content)
    assert words in str(error.value)


def test_with_no_phases_nobody_is_blamed(tmp_path):
    rows = [f"{step},{rank},{1 if step < 40 else 2}" for step in range(80) for rank in (0, 1)]
    found = analyze(tmp_path, "\n".join(["step,rank,seconds", *rows]))
    assert found == [("not_measuring", (), None), ("slowdown", (), 2.0)]


def test_a_runs_own_table_gives_its_verdict(tmp_path, capsys):
    run = shutil.copytree(TESTS / "released_runs" / "format-1", tmp_path / "run")
    assert main(["report", str(run), "--csv", str(tmp_path / "steps.csv")]) == 0
    capsys.readouterr()
    assert main(["analyze", str(tmp_path / "steps.csv"), "--json"]) == 0
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert (finding["kind"], finding["ranks"], finding["phase"]) == ("straggler", [1], "data")


@pytest.mark.parametrize("seconds", [0.002, 0.012, 0.019])
def test_a_job_of_very_short_steps_is_found_to_wait_for_data(tmp_path, seconds):
    rows = [f"{step},0,{seconds},{seconds / 2},{seconds / 2}" for step in range(1, round(15 / seconds))]
    assert analyze(tmp_path, "\n".join(["step,rank,seconds,data,forward", *rows])) == [("input_bound", (), 2.0)]


def test_slow_steps_among_very_short_ones_are_judged_one_by_one(tmp_path):
    def row(step, rank):
        late = 0.5 * (step > 500)
        return f"{step},{rank},{0.002 + late},{late * rank},0.002,{late * (1 - rank)}"

    rows = [row(step, rank) for step in range(1, 541) for rank in (0, 1)]
    found = analyze(tmp_path, "\n".join(["step,rank,seconds,data,forward,wait", *rows]))
    assert [finding[:2] for finding in found] == [("straggler", (1,))]


def simulated(tmp_path, simulation, scale):
    """What is found in a simulated job's table, with all its times multiplied."""
    times = np.array([1 if name in ("samples", "tokens") else scale for name in COLUMNS])
    entries = ((row.step, 1, row.values[:, list(COLUMNS.values())] * times) for row in simulation.rows())
    roles = {rank: str(stage) for rank, stage in enumerate(simulation.stage)}
    write_table(tmp_path / "steps.csv", list(COLUMNS), entries, roles)
    findings = analyze_table(tmp_path / "steps.csv")
    return [(f.kind.value, f.ranks, f.state.value, f.phase, f.cause, f.step, f.slowdown_ratio) for f in findings]


@pytest.mark.parametrize(
    ("steps", "stages", "fault", "expected"),
    [
        (32, 4, {"ranks": [6, 7], "share": 0.4}, [("imbalance", (6, 7), "open")]),
        (10, 1, {"ranks": [2], "share": 0.3}, [("straggler", (2,), "open")]),
        (60, 1, {"ranks": [2], "share": 0.1, "every": 4}, [("straggler", (2,), "open")]),
        (600, 1, {"ranks": [2], "share": 0.3, "start": 300, "stop": 340}, [("straggler", (2,), "resolved")]),
        (100, 1, {"ranks": slice(None), "share": 0.2, "start": 50}, [("slowdown", (), "open")]),
        (30, 1, {"ranks": slice(None), "share": 1.0, "phase": Phase.DATA}, [("input_bound", (), "open")]),
        (30, 1, {"ranks": [], "share": 0}, []),
        (300, 2, {"ranks": [], "share": 0}, []),
    ],
)
def test_the_findings_do_not_depend_on_the_time_scale(tmp_path, steps, stages, fault, expected):
    simulation = Simulation(1, 8, steps, seconds=1.0, stages=stages).slow(**fault)
    found = simulated(tmp_path, simulation, 1)
    assert [finding[:3] for finding in found] == expected
    for scale in (0.003, 0.07, 10):
        assert simulated(tmp_path, simulation, scale) == found


def noisy(seed, steps):
    """Steps of a few milliseconds on a busy host: they jitter, and a rank is now and then slow for a while."""
    simulation = Simulation(seed, 2, steps, seconds=0.004)
    simulation.phases[Phase.OTHER] += simulation.random.exponential(0.0005, (2, steps))
    for start in simulation.random.integers(steps, size=steps // 150):
        simulation.slow([simulation.random.integers(2)], 0.6, start=start, stop=start + 25)
    return simulation


@pytest.mark.parametrize(("seed", "steps"), [(0, 300), (1, 600), (2, 2000)])
def test_bursts_in_a_noisy_table_are_no_finding_and_a_lasting_fault_is_one(tmp_path, seed, steps):
    assert simulated(tmp_path, noisy(seed, steps), 1) == simulated(tmp_path, noisy(seed, steps), 10) == []
    found = simulated(tmp_path, noisy(seed, steps).slow([1], 0.5), 1)
    assert [finding[:2] for finding in found] == [("straggler", (1,))]


@pytest.mark.parametrize(("steps", "seconds", "evaluating"), [(1, 1, 0), (24, 100, 0), (30, 1, 0.5), (30, 0, 0)])
def test_a_table_that_is_too_short_says_so(tmp_path, capsys, steps, seconds, evaluating):
    rows = [f"{step},0,{seconds},{evaluating * (step % 2)},0" for step in range(1, steps + 1)]
    (path := tmp_path / "steps.csv").write_text("\n".join(["step,rank,seconds,eval,wait", *rows]))
    assert main(["analyze", str(path)]) == 0
    text = capsys.readouterr().out
    assert "too short to judge" in text and "No findings" not in text
    assert main(["analyze", str(path), "--json"]) == 0
    (finding,) = json.loads(capsys.readouterr().out)["findings"]
    assert (finding["kind"], finding["cause"]) == ("not_measuring", "too_short")


@pytest.mark.parametrize(("rise", "expected"), [(0.5, []), (2.0, ["slowdown"])])
def test_a_short_noisy_table_has_a_slowdown_only_far_beyond_its_jitter(tmp_path, rise, expected):
    found = simulated(tmp_path, noisy(3, 900).slow(slice(None), rise, start=500), 1)
    assert [finding[0] for finding in found] == expected


@pytest.mark.parametrize(("steps", "expected"), [(120, []), (400, ["straggler"])])
def test_a_rank_that_is_late_by_less_than_the_jitter_takes_many_steps_to_name(tmp_path, steps, expected):
    simulation = Simulation(4, 2, steps, seconds=0.02).slow([1], 0.25)
    simulation.scale_work(simulation.random.uniform(0.7, 1.3, steps), tokens=False)
    assert [finding[0] for finding in simulated(tmp_path, simulation, 1)] == expected
