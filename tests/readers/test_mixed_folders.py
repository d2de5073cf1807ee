import pickle

import pytest
from support.flights import play
from support.logs import XID_79, crash, each, hang, oom_kill, torchrun, trace, traceback, verdicts, watchdog, write

from rankwatch.readers.analysis import analyze


def write_dumps(folder, culprit):
    folder.mkdir(parents=True, exist_ok=True)
    dumps = play("blocked", culprit)
    for rank, dump in enumerate(dumps):
        (folder / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(dump))
    return len(dumps)


@pytest.mark.parametrize("below", ["", "dumps", "dumps/node-0"])
def test_a_log_dumps_and_a_trace_give_one_hang(tmp_path, below):
    size = write_dumps(tmp_path / below, 4)
    write(tmp_path / "train.log", hang(4, size))
    write(tmp_path / "rank0.json", [trace(0, [("kernel", "gemm", 0, 10)])])
    write(tmp_path / "README.md", crash())
    analysis = analyze(tmp_path)
    [finding] = analysis.findings
    assert (finding.id, finding.ranks, finding.nodes) == ("hang-1", (4,), ("node-a",))
    assert dict(finding.details)["agrees"].startswith("the console log")
    assert [each.rank for each in analysis.ranks] == [0]


def test_the_dumps_name_the_culprit_that_the_log_cannot(tmp_path):
    size = write_dumps(tmp_path, 4)
    write(tmp_path / "train.log", [*watchdog(1), *torchrun(size, 1, -6)])
    assert verdicts(tmp_path) == [("hang", (4,), "blocked", None)]


def test_a_death_explains_the_hang_in_the_dumps(tmp_path):
    size = write_dumps(tmp_path, 4)
    write(tmp_path / "train.log", crash(4, size))
    assert verdicts(tmp_path) == [("rank_lost", (4,), "exception", 41)]


def test_witnesses_that_disagree_are_both_shown(tmp_path):
    size = write_dumps(tmp_path, 4)
    write(tmp_path / "train.log", hang(1, size))
    [finding] = analyze(tmp_path).findings
    assert finding.ranks == (4,)
    assert ("but", "the console log alone would point to rank 1") in finding.details


@pytest.mark.parametrize(("pid", "cause"), [(101, "oom"), (999, "signal")])
def test_the_kernel_says_why_a_rank_was_killed(tmp_path, pid, cause):
    write(tmp_path / "train.log", torchrun(4, 1, -9))
    write(tmp_path / "dmesg.txt", [oom_kill(pid)])
    assert verdicts(tmp_path) == [("rank_lost", (1,), cause, None)]


@pytest.mark.parametrize(
    ("host", "error", "ranks"),
    [
        ("node-a", "RuntimeError: CUDA error: unspecified launch failure", (1,)),
        ("node-b", "RuntimeError: CUDA error: unspecified launch failure", ()),
        ("node-a", "KeyError: 'label'", ()),
    ],
)
def test_a_gpu_fault_is_tied_to_the_rank_only_if_it_fits(tmp_path, host, error, ranks):
    write(tmp_path / "train.log", [*traceback(1, error), *torchrun(4, 1)])
    write(tmp_path / "syslog", [f"Mar 01 10:00:00 {host} kernel: {XID_79}"])
    assert verdicts(tmp_path) == [("gpu_fault", ranks, "xid", None), ("rank_lost", (1,), "exception", 40)]


def test_a_damaged_file_costs_only_itself(tmp_path):
    write(tmp_path / "train.log", each((0, 1, 3), watchdog))
    (tmp_path / "old.log.gz").write_bytes(b"\x1f\x8bnonsense")
    analysis = analyze(tmp_path)
    assert [finding.ranks for finding in analysis.findings] == [(2,)]
    assert "old.log.gz is a damaged gzip file" in analysis.notes[-1]
