import json
import random
import shutil

import pytest
from support.jobs import TESTS

from rankwatch.cli.main import main
from rankwatch.offline.step_table import analyze_table
from rankwatch.schema.errors import InputError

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
