"""Which rank a console log blames, and when it blames none."""

import json

import pytest
from support.logs import (
    CUT_OFF,
    GLOO_TIMEOUT,
    TORCH,
    crash,
    dump_signal,
    each,
    hang,
    steps,
    torchrun,
    traceback,
    verdicts,
    watchdog,
    write,
)

from rankwatch.readers.analysis import analyze
from rankwatch.schema.finding import State

BAD = "ValueError: bad shape"
TIME_LIMIT = "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 2026-03-01T10:00:00 DUE TO TIME LIMIT ***"
CANCELLED = "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-03-01T10:00:00 ***"
SLURM_OOM = "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0."
NCCL_ABORT = "[rank{0}]:[E301 ProcessGroupNCCL.cpp:1595] [PG 0 Rank {0}] Process group watchdog thread terminated with exception: {1}"  # noqa: E501
OLD_WATCHDOG = (
    "[E ProcessGroupNCCL.cpp:828] [Rank {0}] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=5, OpType=BROADCAST, Timeout(ms)=1800000) ran for 1800400 milliseconds before timing out."
)
SEGFAULT = [
    "Fatal Python error: Segmentation fault",
    "",
    "Thread 0x00007f01 (most recent call first):",
    '  File "/src/upload.py", line 3 in run',
    "",
    "Current thread 0x00007f02 (most recent call first):",
    f'  File "{TORCH}/_ops.py", line 1116 in __call__',
    '  File "/src/ops.py", line 12 in fused',
    '  File "/src/train.py", line 90 in <module>',
    "",
    "Extension modules: numpy",
]


def cut_off(*ranks):
    return each(ranks, lambda rank: traceback(rank, CUT_OFF))


def chained(rank, first, second):
    link = [f"[rank{rank}]: During handling of the above exception, another exception occurred:", ""]
    return [*traceback(rank, first, 41), "", *link, *traceback(rank, second, 77)]


def labelled(label, lines):
    return [f"{label}{line}" for line in lines]


def lost(ranks, cause="exception", line=None):
    return [("rank_lost", ranks, cause, line)]


def hung(ranks, cause="blocked", line=None):
    return [("hang", ranks, cause, line)]


CASES = {
    "the root cause is a victim": (crash(), lost((2,), line=41)),
    "the culprit prints last": ([*cut_off(0, 1), *traceback(2, BAD, 41), *torchrun(3, 0)], lost((2,), line=41)),
    "all fail alike": ([*each((1, 0), lambda r: traceback(r, BAD)), *torchrun(2, 1)], lost((0, 1), line=40)),
    "two fail differently": ([*traceback(1, BAD, 41), *traceback(0, "KeyError: 3")], lost((1,), line=41)),
    "an exception of the script's own class": (traceback(1, "shards.Corrupt: 17"), lost((1,), line=40)),
    "a download is reset": (traceback(1, "ConnectionResetError: Connection reset by peer"), lost((1,), line=40)),
    "only the last line is left": ([f"[rank3]: {BAD}", *torchrun(4, 3)], lost((3,))),
    "peers flush their output": (
        [*traceback(1, BAD, 41), *steps(), *cut_off(0), *torchrun(2, 0)],
        lost((1,), line=41),
    ),
    "a finally times out": ([*chained(1, BAD, GLOO_TIMEOUT), *cut_off(0)], lost((1,), line=41)),
    "a victim's handler raises": ([*chained(0, CUT_OFF, "OSError: x"), *torchrun(2, 1, -9)], lost((1,), "signal")),
    "a loader worker raises": (
        [
            *traceback(1, "KeyError: Caught KeyError in DataLoader worker process 0."),
            "[rank1]: Original Traceback (most recent call last):",
            '[rank1]:   File "/src/data.py", line 8, in __getitem__',
            "[rank1]: KeyError: 'label'",
        ],
        lost((1,), line=8),
    ),
    "a message quotes a stack": (
        traceback(1, 'RuntimeError: made at File "/src/a.py", line 3, in f\n  File "/src/b.py", line 4, in g', 41),
        lost((1,), line=41),
    ),
    "rich's box": (
        ["╭── Traceback (most recent call last) ──╮", "│ /src/long/path/train.py: │", "│ 41 in main │", "╰──╯", BAD],
        lost((), line=41),
    ),
    "the port is taken": (
        traceback(0, "torch.distributed.DistNetworkError: The server socket has failed to listen. EADDRINUSE"),
        lost((0,), line=40),
    ),
    "NCCL's vague error follows a kill": (
        [*traceback(0, "torch.distributed.DistBackendError: NCCL error, unhandled system error"), *torchrun(2, 1, -9)],
        lost((1,), "signal"),
    ),
    "srun's task is a node": (
        ["W0301 torch/distributed/run.py:792] Setting OMP_NUM_THREADS", "srun: error: n2: task 1: Killed"],
        lost((), "signal"),
    ),
    "the last rank may be absent": (each(range(7), watchdog), hung((), None)),
    "compiled code raises": (traceback(0, BAD, 7, "/tmp/torchinductor_me/ab/cab.py"), lost((0,), line=90)),
    "no prefixes, one traceback": ([*traceback(None, BAD), *torchrun(4, 3)], lost((3,), line=40)),
    "no prefixes, and a victim": (
        [*traceback(None, BAD, 41), *traceback(None, CUT_OFF), *torchrun(4, 3)],
        lost((), line=41),
    ),
    "a lone script": ([*steps(), *traceback(None, BAD)], lost((), line=40)),
    "the table quotes @record": (torchrun(4, 3, quotes=traceback(None, BAD, 41)), lost((3,), line=41)),
    "SIGKILL": ([*cut_off(0, 2), *torchrun(3, 1, -9)], lost((1,), "signal")),
    "SIGTERM to one rank": (torchrun(3, 1, -15), lost((1,), "signal")),
    "a status": ([*cut_off(0), *torchrun(2, 1, 3)], lost((1,), "exit")),
    "a rank leaves early": ([*cut_off(0, 2), *torchrun(3, 0, finished=[1])], lost((1,), "exit")),
    "a rank is ended in its finally": (["world_size=3", *cut_off(0, 1), *torchrun(3, 0)], lost((2,), None)),
    "or the culprit is on another node": ([*cut_off(0, 1), *torchrun(3, 0)], lost(())),
    "a segfault's stack": ([*SEGFAULT, *torchrun(4, 1, -11)], lost((1,), "signal", 12)),
    "a segfault after a caught error": ([*traceback(None, BAD), *torchrun(4, 1, -11)], lost((1,), "signal")),
    "a CUDA error in the watchdog": (
        [NCCL_ABORT.format(2, "CUDA error: an illegal memory access"), *torchrun(4, 2, -6)],
        lost((2,)),
    ),
    "NCCL loses a node": (
        [*each((0, 1), lambda rank: [NCCL_ABORT.format(rank, "remote process exited")]), *torchrun(2, 0, -6)],
        lost(()),
    ),
    "Slurm's OOM": ([*torchrun(4, 1, -9), SLURM_OOM, "srun: error: n1: task 0: Out Of Memory"], lost((1,), "oom")),
    "an OOM with no rank": ([*steps(), SLURM_OOM], lost((), "oom")),
    "srun's tasks": (
        [*labelled("0: ", traceback(None, CUT_OFF)), "srun: error: n2: task 5: Killed", CANCELLED],
        lost((5,), "signal"),
    ),
    "srun's labels": (
        [
            *labelled(" 3: ", traceback(None, BAD, 41)),
            *labelled("12: ", traceback(None, CUT_OFF)),
            "srun: error: n1: tasks 3,12: Exited with exit code 1",
        ],
        lost((3,), line=41),
    ),
    "srun's labels are nodes": (labelled("1: ", torchrun(8, 2, -11, first=8)), lost((10,), "signal")),
    "mp.spawn": (
        [
            *traceback(None, "torch.multiprocessing.spawn.ProcessRaisedException: "),
            "",
            "-- Process 2 terminated with the following error:",
            *traceback(None, BAD, 41),
        ],
        lost((2,), line=41),
    ),
    "mp.spawn's signal": (
        traceback(None, "torch.multiprocessing.spawn.ProcessExitedException: process 1 terminated with signal SIGBUS"),
        lost((1,), "signal"),
    ),
    "mpirun": (
        ["mpirun noticed that process rank 6 with PID 0 on node n2 exited on signal 9 (Killed)."],
        lost((6,), "signal"),
    ),
    "mpirun's tags": (labelled("[1,5]<stderr>:", traceback(None, BAD)), lost((5,), line=40)),
    "DeepSpeed names the wrong rank": (
        ["[launch.py:315] Killing subprocess 11", "[launch.py:321] ['--local_rank=7'] exits with return code = -9"],
        lost((), "signal"),
    ),
    "Lightning": (["[rank: 3] Child process with PID 77 terminated with code -9."], lost((3,), "signal")),
    "Ray's worker dies": (
        [
            "(TorchTrainer pid=5) - (node_id=ab, ip=10.0.0.2, pid=33) world_rank=1, local_rank=0, node_rank=1",
            "(raylet) Worker IP address: 10.0.0.2 Worker port: 1 Worker PID: 33 Worker exit type: SYSTEM_ERROR",
        ],
        lost((1,), "signal"),
    ),
    "a node fails": (["srun: error: Node failure on n4", CANCELLED], [("node_lost", (), None, None)]),
    "a rank is absent": (hang(), hung((2,))),
    "the last rank is absent": (hang(3), hung((3,))),
    "a rank is absent, with no launcher": (each((0, 1, 3), watchdog), hung((2,))),
    "the victims fail afterwards": (
        [*each((1, 2), watchdog), *each((1, 2), lambda rank: traceback(rank, BAD)), *torchrun(3, 2)],
        hung((0,)),
    ),
    "the absent rank fails afterwards": ([*each((1, 2), watchdog), *traceback(0, BAD, 41)], hung((0,), line=41)),
    "a death explains the timeouts": ([*traceback(0, BAD, 41), *each((1, 2), watchdog)], lost((0,), line=41)),
    "gloo": ([*traceback(0, GLOO_TIMEOUT), *cut_off(2), *torchrun(3, 2)], hung((1,))),
    "an old torch": ([*(OLD_WATCHDOG.format(rank) for rank in (1, 2, 3)), *torchrun(4, 1, -6)], hung((0,))),
    "nccl2": (
        [*(f"[rank{r}]:[E301 WorkNCCL.cpp:9] Operation timed out after 6000 ms" for r in (0, 2)), *torchrun(3, 0, -6)],
        hung((1,)),
    ),
    "a monitored barrier": (
        traceback(0, "RuntimeError: [Rank 0]: Ranks 2, 5 failed to pass monitoredBarrier in 5000 ms"),
        hung((2, 5)),
    ),
    "the dump signal shows who is behind": (
        [*watchdog(0), *dump_signal(1, 812, 811), *dump_signal(2, 811, 811), *torchrun(8, 0, -6)],
        hung((2,)),
    ),
    "another collective": (
        [*each((0, 1, 2), watchdog), *watchdog(3, operation="BROADCAST")],
        hung((3,), "collective_mismatch"),
    ),
    "another size": ([*each((0, 2), watchdog), *watchdog(1, elements=9)], hung((1,), "collective_mismatch")),
    "a stuck GPU": ([*each((0, 2), watchdog), *watchdog(1, 811)], hung((1,), "device")),
    "all in one collective": ([*each(range(4), watchdog), *torchrun(4, 0, -6)], hung((), "transport")),
    "all in different groups": (
        each(range(4), lambda rank: watchdog(rank, 5 + rank // 2, group=f"{3 + rank // 2}", group_rank=rank % 2)),
        hung((), None),
    ),
    "most were ended before they timed out": ([*watchdog(5), *torchrun(8, 5, -6)], hung((), None)),
    "only one node's log": ([*each(range(4, 8), watchdog), *torchrun(4, 0, -6, first=4)], hung((), None)),
    "a node is silent in the joint log": (each([*range(4), *range(8, 16)], watchdog), hung((4, 5, 6, 7))),
    "Ray folds the lines": (
        [*watchdog(0), *(f"(W pid=3) {line} [repeated 2x across cluster]" for line in watchdog(2))],
        hung((), None),
    ),
    "two nodes' logs, joined": (
        [
            *steps(),
            *each((0, 1), watchdog),
            *torchrun(2, 0, -6),
            *steps(),
            *traceback(3, BAD),
            *torchrun(2, 1, first=2),
        ],
        lost((3,), line=40),
    ),
    "healthy": (steps(), []),
    "a caught exception": ([*steps(), *traceback(None, BAD), *steps(2, 31)], []),
    "a traceback with a prefix, and more training": ([*steps(), *traceback(1, BAD), *steps(30, 31)], []),
    "a warning with a traceback": (
        [*steps(), *labelled("[rank0]:W0301 10:00:00.1 7 a.py:1] ", traceback(None, BAD))],
        [],
    ),
    "an error at exit": ([*steps(), "Exception ignored in: <function __del__>", *traceback(None, BAD)], []),
    "a thread's error": ([*steps(), "Exception in thread Thread-3:", *traceback(None, BAD)], []),
    "a download times out": ([*steps(), "curl: Operation timed out after 3000 ms", *steps()], []),
    "the time limit": ([*steps(), TIME_LIMIT, *cut_off(1), *traceback(0, BAD), *torchrun(2, 1)], []),
    "scancel": ([*steps(), CANCELLED, *cut_off(1), "srun: error: n1: tasks 0-3: Killed"], []),
    "Ctrl-C": ([*traceback(0, "KeyboardInterrupt"), *cut_off(1), "W0301 api.py:1] Received 2 death signal"], []),
}


@pytest.mark.parametrize(("lines", "expected"), CASES.values(), ids=CASES)
def test_the_verdict(tmp_path, lines, expected):
    assert verdicts(write(tmp_path / "train.log", lines)) == expected


@pytest.mark.parametrize("core", ["", " (core dumped)"])
@pytest.mark.parametrize("form", ["{}", "job.sh: line 9:  4121 {}      python train.py"])
@pytest.mark.parametrize(
    ("words", "name"), [("Segmentation fault", "SIGSEGV"), ("Bus error", "SIGBUS"), ("Aborted", "SIGABRT")]
)
def test_the_shell_reports_a_crash_with_or_without_a_core_dump(tmp_path, words, name, form, core):
    [finding] = analyze(write(tmp_path / "train.log", [*steps(), form.format(words + core)])).findings
    assert f"was killed by {name}" in finding.summary


def test_a_finding_says_where_and_when_and_corrects_torchrun(tmp_path):
    analysis = analyze(write(tmp_path / "train.log", crash()))
    [finding] = analysis.findings
    rows = dict(finding.details)
    assert finding.summary == "rank 2 raised ValueError after step 30"
    assert (rows["culprit"], rows["line"]) == ("rank 2 (node-a, pid 102)", "/src/train.py:41, in main")
    assert "rank 0, is only a victim" in rows["torchrun"]
    assert analysis.notes[0].endswith("train.log:31.")


def test_it_says_what_is_missing_and_how_to_get_it(tmp_path):
    lines = ["world_size=8", *each(range(4), watchdog), *torchrun(4, 0, -6)]
    [finding] = analyze(write(tmp_path / "train.log", lines)).findings
    assert finding.ranks == ()
    assert ("missing", "the output of ranks 4-7") in finding.details
    assert "every node's log" in finding.advice


def test_a_bare_exit_is_shown_with_the_complaint_before_it(tmp_path):
    complaint = "CUDA error (attention.h:9): no kernel image is available for execution on the device"
    [finding] = analyze(write(tmp_path / "train.log", [*steps(), complaint, *cut_off(0), *torchrun(4, 1)])).findings
    assert (finding.cause, dict(finding.details)["before"]) == ("exit", complaint)
    assert "no code for this GPU" in finding.advice


def test_a_time_limit_is_a_note(tmp_path):
    notes = analyze(write(tmp_path / "slurm-7.out", [*steps(), TIME_LIMIT])).notes
    assert "at its time limit, after step 30" in notes[0]


def test_each_attempt_is_judged_by_itself(tmp_path):
    first = [*steps(), *traceback(1, BAD, 41), *cut_off(0, 2), *torchrun(3, 0, gives_up=False)]
    second = [*steps(), *each((0, 1), watchdog), *torchrun(3, 0, -6, pids=200)]
    findings = analyze(write(tmp_path / "a.log", [*first, *first, *second])).findings
    assert [(f.kind.value, f.ranks, f.state) for f in findings] == [
        ("hang", (2,), State.OPEN),
        ("rank_lost", (1,), State.RESOLVED),
    ]
    assert dict(findings[1].details)["attempt"].startswith("1, 2, after which")
    [finding] = analyze(write(tmp_path / "b.log", [*first, *steps()])).findings
    assert (finding.ranks, finding.state) == ((1,), State.RESOLVED)


def test_a_requeued_job_that_then_fails(tmp_path):
    stopped = [*steps(), TIME_LIMIT, *(line.replace(" 50 ", " 9 ") for line in torchrun(4, 0, pids=7)[:3])]
    assert verdicts(write(tmp_path / "slurm-7.out", [*stopped, *crash()])) == lost((2,), line=41)


def test_a_file_for_each_node(tmp_path):
    write(tmp_path / "slurm-7-a.out", [*steps(), *each(range(4), watchdog), *torchrun(4, 0, -6)])
    write(tmp_path / "slurm-7-b.out", [*each((4, 5, 7), watchdog), *torchrun(4, 1, -6, first=4, host="node-b")])
    [finding] = analyze(tmp_path).findings
    assert (finding.ranks, finding.nodes) == ((6,), ("node-b",))


def test_pods_one_after_another(tmp_path):
    waiting = labelled("[pod/job-0/main] ", [*steps(), *each((0, 1), watchdog), *torchrun(2, 0, -6)])
    killed = labelled("[pod/job-1/main] ", [*steps(), *torchrun(2, 1, -9, first=2)])
    assert verdicts(write(tmp_path / "pods.log", waiting + killed)) == lost((3,), "signal")


def test_timestamps_order_the_failures_of_different_nodes(tmp_path):
    write(tmp_path / "a.log", labelled("2026-03-01T10:00:09Z ", traceback(0, "KeyError: 1")))
    write(tmp_path / "b.log", labelled("2026-03-01T10:00:01Z ", traceback(9, BAD, 41)))
    assert verdicts(tmp_path) == lost((9,), line=41)


@pytest.mark.parametrize("layout", ["none_x/attempt_0/{}/stderr.log", "rank{}.log"])
def test_a_file_for_each_rank(tmp_path, layout):
    for rank in range(3):
        write(tmp_path / layout.format(rank), cut_off(rank) if rank < 2 else [])
    assert verdicts(tmp_path) == lost((2,), "signal")
    write(tmp_path / layout.format(2), traceback(None, BAD, 41))
    assert verdicts(tmp_path) == lost((2,), line=41)


def test_the_error_file_of_record(tmp_path):
    content = {"message": {"message": BAD, "extraInfo": {"py_callstack": "\n".join(traceback(None, BAD, 41))}}}
    write(tmp_path / "none_x/attempt_0/1/error.json", [json.dumps(content)])
    assert verdicts(tmp_path) == lost((1,), line=41)


def test_the_logs_of_different_jobs_are_not_mixed(tmp_path):
    write(tmp_path / "monday.log", crash())
    write(tmp_path / "tuesday.log", [*each((0, 2, 3), watchdog), *torchrun(4, 0, -6, pids=500)])
    assert verdicts(tmp_path) == lost((2,), line=41) + hung((1,))
