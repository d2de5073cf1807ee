"""Writes the console lines of made-up jobs, in the forms that torch, launchers and schedulers use."""

import json

from rankwatch.readers.analysis import analyze

TORCH = "/opt/venv/lib/python3.11/site-packages/torch"
CUT_OFF = "RuntimeError: [/src/gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.2]:2193"
GLOO_TIMEOUT = "RuntimeError: [/src/gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 60000ms for recv"
XID_79 = "NVRM: Xid (PCI:0000:3b:00): 79, pid=7, name=python, GPU has fallen off the bus."


def steps(count=30, first=1):
    return [f"step {step} loss {4 / step:.3f}" for step in range(first, first + count)]


def traceback(rank, error, line=40, file="/src/train.py"):
    """An uncaught exception. With no rank, it is as `traceback.print_exc` or a torch before 2.3 prints it."""
    lines = [
        "Traceback (most recent call last):",
        '  File "/src/train.py", line 90, in <module>',
        "    main()",
        f'  File "{file}", line {line}, in main',
        "    loss = model(batch)",
        "           ^^^^^^^^^^^^",
        f'  File "{TORCH}/nn/modules/module.py", line 1750, in _call_impl',
        "    return forward_call(*args, **kwargs)",
        *error.split("\n"),
    ]
    return lines if rank is None else [f"[rank{rank}]: {text}" for text in lines]


def watchdog(rank, sequence=812, operation="ALLREDUCE", elements=1024, group="0(default_pg)", group_rank=None):
    own, prefix = rank if group_rank is None else group_rank, f"[rank{rank}]:[E301 10:20:30.1 ProcessGroupNCCL.cpp:632]"
    return [
        f"{prefix} [Rank {own}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={sequence}, "
        f"OpType={operation}, NumelIn={elements}, NumelOut={elements}, Timeout(ms)=600000) ran for 600021 milliseconds",
        f"{prefix} [PG ID 0 PG GUID {group} Rank {own}]  failure detected by watchdog at work sequence id: {sequence} "
        f"PG status: last enqueued work: {sequence}, last completed work: {sequence - 1}",
    ]


def dump_signal(rank, enqueued, completed):
    return [
        f"[rank{rank}]:[E301 10:20:31.1 ProcessGroupNCCL.cpp:1746] [PG ID 0 PG GUID 0(default_pg) Rank {rank}] "
        f"Received a dump signal due to a collective timeout from  rank 9. Last enqueued NCCL work: {enqueued}, "
        f"last completed NCCL work: {completed}."
    ]


def torchrun(size, failed, code=1, *, first=0, host="node-a", gives_up=True, finished=(), pids=100, quotes=()):
    """The launcher's lines after the local rank `failed` has exited with `code`."""
    stamp = f"0301 10:20:35.000000 {first + 50} torch/distributed/elastic/multiprocessing/api.py:900]"
    pids += first
    lines = [
        f"W{stamp} Sending process {pids + rank} closing signal SIGTERM"
        for rank in range(size)
        if rank != failed and rank not in finished
    ]
    lines.append(f"E{stamp} failed (exitcode: {code}) local_rank: {failed} (pid: {pids + failed}) of binary: python")
    table = [
        "Traceback (most recent call last):",
        f'  File "{TORCH}/distributed/launcher/api.py", line 264, in launch_agent',
        "    raise ChildFailedError(",
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ",
        "train.py FAILED",
        "Root Cause (first observed failure):",
        "[0]:",
        "  time      : 2026-03-01_10:20:35",
        f"  host      : {host}",
        f"  rank      : {first + failed} (local_rank: {failed})",
        f"  exitcode  : {code} (pid: {pids + failed})",
        "  error_file: <N/A>",
        f"  traceback : {quotes[0] if quotes else 'none'}",
        *(f"  {text}" for text in quotes[1:]),
    ]
    return lines + table * gives_up


def each(ranks, lines_of):
    return [line for rank in ranks for line in lines_of(rank)]


def crash(culprit=2, size=4, blamed=0):
    """One rank raises at line 41, its peers lose their connections, and torchrun blames one of them."""
    victims = each(sorted(set(range(size)) - {culprit}), lambda rank: traceback(rank, CUT_OFF))
    return [*steps(), *traceback(culprit, "ValueError: bad shape", 41), *victims, *torchrun(size, blamed)]


def hang(culprit=2, size=4):
    waiting = sorted(set(range(size)) - {culprit})
    return [*steps(), *each(waiting, watchdog), *torchrun(size, waiting[-1], -6)]


def oom_kill(pid, name="pt_main_thread"):
    return f"Memory cgroup out of memory: Killed process {pid} ({name}) total-vm:9000000kB, anon-rss:8000000kB"


def trace(rank, events, world_size=2):
    """A profiler's trace. Each event is a category, a name, a start and a length in microseconds, and maybe `args`."""
    keys = "cat", "name", "ts", "dur", "args"
    return json.dumps(
        {
            "schemaVersion": 1,
            "distributedInfo": {"backend": "nccl", "rank": rank, "world_size": world_size, "pg_config": []},
            "traceEvents": [{"ph": "X", **dict(zip(keys, event, strict=False))} for event in events],
            "traceName": "made up",
        }
    )


def write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def verdicts(path):
    """Each finding's kind, ranks, cause and line."""
    return [
        (found.kind.value, found.ranks, found.cause, found.where and found.where.line)
        for found in analyze(path).findings
    ]
