import gzip
import json
import os
import pickle
import sys

import pytest
from support.flights import play

import rankwatch.readers
from rankwatch.cli.main import main
from rankwatch.readers import flight_dumps, saved_run, step_table

TABLE = "step,rank,seconds,forward,wait\n" + "".join(
    f"{step},{rank},1.55,{1 + rank / 2},{0.55 - rank / 2:.2f}\n" for step in range(12) for rank in (0, 1)
)
READER = """
from rankwatch.readers.analysis import Analysis
from rankwatch.schema.finding import Finding, Kind, Severity

READS = "a diary"

def accepts(path):
    return path.suffix == ".diary"

def read(path):
    summary = f"{__name__.rpartition('.')[2]} read {path.read_text()}"
    return Analysis([Finding(kind=Kind.HANG, severity=Severity.CRITICAL, summary=summary, advice="Rest.")])
"""


@pytest.fixture
def add_reader(tmp_path, monkeypatch):
    """Puts a new file among the readers, and changes nothing else."""
    folder, names = tmp_path / "readers", []
    folder.mkdir()
    monkeypatch.setattr(rankwatch.readers, "__path__", [*rankwatch.readers.__path__, str(folder)])

    def add(name):
        (folder / f"{name}.py").write_text(READER)
        names.append(name)

    yield add
    for name in names:
        sys.modules.pop(f"rankwatch.readers.{name}", None)


def verdicts(path, capsys):
    assert main(["analyze", str(path), "--json"]) == 0
    return [(finding["kind"], finding["ranks"]) for finding in json.loads(capsys.readouterr().out)["findings"]]


def error_for(path, capsys):
    assert main(["analyze", str(path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    return line


def test_a_new_reader_is_one_file(tmp_path, add_reader, capsys):
    add_reader("diary")
    (tmp_path / "monday.diary").write_text("a long day")
    assert main(["analyze", str(tmp_path / "monday.diary")]) == 0
    assert "HANG: diary read a long day" in capsys.readouterr().out
    (tmp_path / "other").write_text("words")
    assert "a diary; " in error_for(tmp_path / "other", capsys)


def test_of_several_readers_the_first_by_name_reads(tmp_path, add_reader, capsys):
    for name in ("diary_b", "diary_a", "diary_c"):
        add_reader(name)
    (tmp_path / "monday.diary").write_text("it")
    assert main(["analyze", str(tmp_path / "monday.diary")]) == 0
    assert capsys.readouterr().out.startswith("HANG: diary_a read it\n")


@pytest.mark.parametrize("name", ["steps", "steps.log", "steps.json", "nccl_trace_rank_0", "run.json"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_table_is_read_whatever_its_name(tmp_path, capsys, name, encoding):
    (tmp_path / name).write_text(f"Données\n{TABLE}", encoding=encoding)
    assert verdicts(tmp_path / name, capsys) == [("straggler", [1])]


@pytest.mark.parametrize("padding", ["", " "])
def test_a_table_whose_inspected_start_ends_inside_a_character(tmp_path, capsys, padding):
    (tmp_path / "steps").write_text(TABLE + padding + f"# {'é' * 1000}\n " * 200, encoding="utf-8-sig")
    assert verdicts(tmp_path / "steps", capsys) == [("straggler", [1])]


def test_a_table_from_a_pipe(capsys):
    reading, writing = os.pipe()
    os.write(writing, TABLE.encode())
    os.close(writing)
    assert verdicts(f"/dev/fd/{reading}", capsys) == [("straggler", [1])]
    os.close(reading)


@pytest.mark.parametrize("protocol", [2, 4])
def test_dumps_in_a_folder_for_each_node(tmp_path, capsys, protocol):
    for rank, dump in enumerate(play("blocked", 4)):
        (tmp_path / f"node-{rank // 2}").mkdir(exist_ok=True)
        (tmp_path / f"node-{rank // 2}/trace_{rank}").write_bytes(pickle.dumps(dump, protocol))
    assert verdicts(tmp_path, capsys) == [("hang", [4])]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("slurm-12.out", b"step 10, rank 0, 1.5 seconds\n[rank1]: Watchdog caught collective operation timeout\n"),
        ("rank0.json", b'{"schemaVersion": 1, "traceEvents": [{"name": "step"}]}'),
        ("rank0.json.gz", gzip.compress(b'{"traceEvents": []}')),
        ("dmesg", b"[12.5] NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.\n"),
        ("weights_1.pkl", pickle.dumps({"weight": [1.0]})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_kinds_of_input_are_left_to_other_readers(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    for path in (tmp_path, tmp_path / name):
        readers = (flight_dumps, saved_run, step_table)
        assert [reader for reader in readers if reader.accepts(path)] == []


@pytest.mark.parametrize("content", [b"Dear diary,\nnothing happened.\n", b'{"lr": 0.1}', bytes(range(256)) * 9])
def test_a_file_of_no_known_kind(tmp_path, capsys, content):
    (tmp_path / "notes").write_bytes(content)
    for path in (tmp_path, tmp_path / "notes"):
        error = error_for(path, capsys)
        assert all(words in error for words in ("is of no known kind", "console log", step_table.READS))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file or directory"),
        (b"", "is empty"),
        (b"PK\x03\x04\0\0", "is not text"),
        (b"title\nstep,rank,time\n1,0,1", "line 2: there is no column named seconds"),
        (b"step,rank,seconds\n1,0,fast", "line 2: seconds must be a number"),
    ],
)
def test_a_bad_file_keeps_its_own_error(tmp_path, capsys, content, words):
    if content is not None:
        (tmp_path / "steps").write_bytes(content)
    assert words in error_for(tmp_path / "steps", capsys)


def test_a_bad_folder_keeps_its_own_error(tmp_path, capsys):
    assert "has no Flight Recorder dump" in error_for(tmp_path, capsys)
    (tmp_path / "nccl_trace_rank_0").touch()
    assert "nccl_trace_rank_0: it is damaged" in error_for(tmp_path, capsys)
