import csv
import json
import re

import msgspec
import pytest
from support.captures import capture, layer

from rankwatch.cli.main import main
from rankwatch.detectors.speed.layers import differences
from rankwatch.runs import run_folder
from rankwatch.schema.profile import RowKind, SavedProfile

ODD = "=cmd|\x1b[2J\n[red]"


@pytest.fixture
def show(tmp_path, capsys):
    captures = tuple(
        capture(
            rank,
            layer("layers.0.attn", 0.001, 0.01),
            layer("layers.0.attn", 0.001, 0.02, backward=True),
            layer("layers.1.attn", 0.001, 0.05 if rank == 2 else 0.01),
            layer(ODD, 0.004, kind=RowKind.SECTION),
        )
        for rank in range(4)
    )
    path = run_folder.create(tmp_path, run_folder.Manifest(format=1, run="run"))
    profile = SavedProfile(captures=captures, differences=differences(captures, [range(4)]))
    (path / "profile.json").write_bytes(msgspec.json.encode(profile))

    def run(*arguments, where=tmp_path):
        status = main(["profile", "--show", *map(str, (where, *arguments))])
        out, err = capsys.readouterr()
        assert (status, err.count("\n")) in ((0, 0), (2, 1))
        return out or err

    return run


def test_the_text_has_torchs_columns_and_ends_with_the_verdict(show):
    lines = show().splitlines()
    assert ", ".join(re.split(r"\s\s+", lines[1])) == (
        "Name, Pass, Self CPU %, Self CPU, CPU total %, CPU total, CPU time avg, Self CUDA, Self CUDA %, "
        "CUDA total, CUDA time avg, CPU Mem, Self CPU Mem, CUDA Mem, Self CUDA Mem, # of Calls"
    )
    assert ", ".join(re.split(r"\s\s+", lines[3])) == (
        "layers.*.attn, forward, 28.57%, 10.000ms, 28.57%, 10.000ms, 1.000ms, 100.000ms, 50.00%, "
        "100.000ms, 10.000ms, 4.00 KB, 4.00 KB, 8.00 KB, 8.00 KB, 10"
    )
    assert [line[:6] for line in lines if line.startswith("rank")] == ["rank 0", "rank 2"]
    assert lines[-1].endswith(
        "rank 2 spends 40 ms more of GPU time a step than its peers, in layers.1.attn (50 ms against 10 ms)"
    )
    assert all(line.isprintable() for line in lines)


def test_filter_sort_and_unfold(show):
    def rows(*arguments):
        return [(row["name"], row["pass"]) for row in json.loads(show("--json", "--ranks", 2, *arguments))["rows"]]

    assert rows("--filter", "*.ATTN") == [("layers.*.attn", "forward"), ("layers.*.attn", "backward")]
    for column in ("Self CUDA", "self_cuda_seconds", "self_cuda_time_total"):
        assert rows("--unfold", "--sort", column)[:2] == [("layers.1.attn", "forward"), ("layers.0.attn", "backward")]
    assert rows("--sort", "cpu_time_total")[0] == (ODD, "forward")
    assert "No row matches" in show("--filter", "conv")


def test_csv_has_every_rank_and_no_formula(show, tmp_path):
    show("--csv", tmp_path / "rows.csv")
    rows = list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    assert (len(rows), rows[0]["calls"], float(rows[0]["cpu_total_seconds"]), rows[2]["name"][:2]) == (
        12,
        "10",
        0.01,
        "'=",
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--sort", "speed"], "self_cpu_seconds"),
        (["--ranks", "9"], "not rank 9"),
        (["--ranks", "3-1"], "such as 0,3"),
        (["--ranks", "0-999999"], "at most 64"),
        (["--steps", "3"], "neither --steps"),
        (["--csv", "/"], "can't write"),
    ],
)
def test_bad_options(show, arguments, words):
    assert words in show(*arguments)


def test_bad_files(show, tmp_path):
    saved = tmp_path / "run" / "profile.json"
    assert show(where=saved) == show()
    assert "is no profile" in show(where=tmp_path / "run" / "run.json")
    saved.write_bytes(saved.read_bytes()[:-9])
    assert "is damaged" in show()
    saved.unlink()
    assert "RANKWATCH_PROFILE_EVERY" in show()
