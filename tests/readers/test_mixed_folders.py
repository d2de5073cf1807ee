import errno
import pickle
import shutil
from pathlib import Path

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


@pytest.mark.parametrize(
    ("stamp", "when", "is_cause"),
    [
        (
            "[Sun Mar  1 10:10:00 2026]",
            "Mar  1 10:10:00 2026. The job's log has its failure at 2026-03-01 10:20:35",
            True,
        ),
        ("[Sun Feb  1 10:10:00 2026]", "Feb  1 10:10:00 2026, 28 days before the job failed", False),
        ("2026-03-11T11:00:00,123456+00:00", "2026-03-11T11:00:00, 10 days after the job failed", False),
        ("Dec 31 10:00:00 node-a kernel:", "Dec 31 10:00:00, 60 days before the job failed", False),
        ("2026-13-45T11:00:00,123456+00:00", "2026-13-45T11:00:00", True),
        ("[  812.345678]", None, True),
    ],
)
def test_an_xid_of_another_week_is_not_the_cause(tmp_path, stamp, when, is_cause):
    write(tmp_path / "train.log", [*traceback(1, "RuntimeError: CUDA error: unknown error"), *torchrun(4, 1)])
    write(tmp_path / "dmesg.txt", [f"{stamp} {XID_79}"])
    findings = analyze(tmp_path).findings
    fault, death = findings if is_cause else findings[::-1]
    assert (fault.kind.value, dict(fault.details).get("when")) == ("gpu_fault", when)
    assert ("gpu" in dict(death.details)) == is_cause


def test_a_clusters_own_job_summary_is_no_ras_report(tmp_path):
    analysis = analyze(write(tmp_path / "slurm-7.out", [*crash(), "Job summary", "===========", "CPU time: 01:00:00"]))
    assert [finding.ranks for finding in analysis.findings] == [(2,)]
    assert not any("RAS" in note for note in analysis.notes)


RAS_REPORT = [
    "NCCL version 2.26.2 compiled with CUDA 12.6",
    "Communicators... (2.00s)",
    "#0-0 (ab) INCOMPLETE",
    "  Missing communicator data from 1 rank",
    "  The missing rank: 2",
]


def test_a_ras_report_inside_a_log_is_judged_with_it(tmp_path):
    [finding] = analyze(write(tmp_path / "slurm-7.out", [*RAS_REPORT, *crash()])).findings
    assert (finding.kind.value, finding.ranks) == ("rank_lost", (2,))
    assert dict(finding.details)["agrees"].startswith("NCCL RAS")


@pytest.mark.parametrize("prefix", ["", "0: ", "[pod/train-0/main] ", "2026-03-01T10:00:00Z ", "\x1b[0m"])
def test_a_ras_report_with_prefixes(tmp_path, prefix):
    analysis = analyze(write(tmp_path / "ras.txt", [prefix + line for line in RAS_REPORT]))
    assert [(finding.kind.value, finding.ranks) for finding in analysis.findings] == [("hang", (2,))]
    assert not any("console" in note for note in analysis.notes)


def test_two_nodes_answers_at_one_moment_do_not_prove_a_hang(tmp_path):
    gap = [
        "#0-0 (ab) MISMATCH",
        "  Communicator ranks have different AllReduce operation counts",
        "  3 ranks have launched up to operation 9",
        "  Rank 2 has launched up to operation 8 -- GPU 2 managed by process 7 on node 10.0.0.1",
    ]
    path = write(tmp_path / "ras.txt", [f"{task}: {line}" for line in gap for task in (0, 1)])
    assert verdicts(path) == [("stall", (2,), "blocked", None)]


@pytest.mark.parametrize(("run", "left_out"), [("run", "train.log"), ("rankwatch-runs/run", "rankwatch-runs")])
def test_a_note_names_what_is_left_out_where_a_run_and_a_log_meet(tmp_path, run, left_out):
    shutil.copytree(Path(__file__).parents[1] / "released_runs" / "format-1", tmp_path / run)
    assert not any("Left out:" in note for note in analyze((tmp_path / run).parent).notes)
    write(tmp_path / "train.log", crash())
    assert analyze(tmp_path).notes[-1].startswith(f"Left out: {tmp_path / left_out}")


@pytest.mark.parametrize(
    ("name", "content"), [("train.e4812345", ""), ("done_300", ""), ("config_1.json", "{}"), ("step_500.json", "{}")]
)
def test_another_numbered_file_is_not_taken_for_a_dump(tmp_path, name, content):
    write_dumps(tmp_path, 4)
    alone = analyze(tmp_path).findings
    (tmp_path / name).write_text(content)
    assert analyze(tmp_path).findings == alone


def deny(monkeypatch, method, is_denied):
    """Stands in for a file's mode, which doesn't hold for root."""
    original = getattr(Path, method)

    def call(path, *args, **kwargs):
        if is_denied(path):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return original(path, *args, **kwargs)

    monkeypatch.setattr(Path, method, call)


@pytest.mark.parametrize(("name", "missing"), [("core.1234", []), ("nccl_trace_rank_1", [1])])
def test_a_numbered_file_without_permission_costs_only_itself(tmp_path, monkeypatch, name, missing):
    write_dumps(tmp_path, 4)
    (tmp_path / name).touch()
    deny(monkeypatch, "open", lambda path: path.name == name)
    analysis = analyze(tmp_path)
    assert [(each.ranks, each.evidence["missing_ranks"]) for each in analysis.findings] == [((4,), missing)]
    assert f"{name}: Permission denied" in analysis.notes[-1]


def test_a_subfolder_without_permission_is_passed_over(tmp_path, monkeypatch):
    write(tmp_path / "train.log", crash())
    (tmp_path / "lost+found").mkdir()
    deny(monkeypatch, "stat", lambda path: path.parent.name == "lost+found")
    assert verdicts(tmp_path) == [("rank_lost", (2,), "exception", 41)]
