import gzip
import json
import random

import pytest
from support.logs import trace

from rankwatch.base.errors import InputError
from rankwatch.cli.main import main
from rankwatch.readers import files
from rankwatch.readers.analysis import analyze

ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(args)"


def write_job(folder, compute, transfer=0, idle=0, idle_in=None, steps=5):
    """In each step the ranks compute for `compute(rank, step)` microseconds, and all-reduce when the last is done."""
    for rank in range(2):
        events, now = [], 1.7e15 + rank * 5e6  # The clocks differ.
        for step in range(steps):
            own, end = compute(rank, step), now + max(compute(0, step), compute(1, step)) + transfer
            events += [
                ("user_annotation", f"ProfilerStep#{step}", now, end + idle - now),
                ("gpu_user_annotation", "nccl:all_reduce", now, end - now),
                ("kernel", "gemm", now, own),
                ("kernel", ALL_REDUCE, now + own, end - now - own),
                *([(*idle_in, end - 5, idle + 5)] if idle_in else []),
            ]
            now = end + idle
        (folder / f"worker{1 - rank}.pt.trace.json.gz").write_bytes(gzip.compress(trace(rank, events).encode()))
    return folder


def advice_of(folder):
    return [(each.kind, round(each.speedup_ratio, 2), each.ranks) for each in analyze(folder).advice.advice]


def test_one_rank_that_is_left_out_is_in_the_singular(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("rankwatch.views.analysis.LISTED_RANKS", 1)
    assert main(["analyze", str(write_job(tmp_path, lambda *_: 1000, transfer=100))]) == 0
    assert "Left out: 1 rank with more communication." in capsys.readouterr().out


def test_waiting_is_told_from_transfer(tmp_path, capsys):
    write_job(tmp_path, lambda rank, _: 600 + 300 * rank, transfer=100)
    assert main(["analyze", str(tmp_path), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    keys = "rank", "communication_seconds", "overlap_ratio", "waiting_seconds", "transfer_seconds"
    assert [[each[key] for key in keys] for each in result["ranks"]] == [
        pytest.approx([0, 0.002, 0, 0.0015, 0.0005]),
        pytest.approx([1, 0.0005, 0, 0, 0.0005]),
    ]
    assert [(each["kind"], each["ranks"]) for each in result["advice"]] == [("uneven_work", [1]), ("communication", [])]
    assert main(["analyze", str(tmp_path)]) == 0
    assert "nearly always rank 1" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        ({"compute": lambda *_: 1000, "transfer": 10}, []),
        ({"compute": lambda *_: 1000, "transfer": 500}, [("communication", 1.5, ())]),
        ({"compute": lambda *_: 100, "transfer": 900}, [("communication", 1.11, ())]),  # Little to hide behind.
        ({"compute": lambda rank, step: 1000 - 500 * ((rank + step) % 2)}, [("uneven_work", 1.25, ())]),
        ({"compute": lambda rank, step: 1000 + 9000 * (rank == 1 and step == 0)}, []),  # Its profiler started late.
        ({"compute": lambda rank, step: 1000 + 9000 * (rank == 1 and step == 2)}, []),  # One incident.
        (
            {"compute": lambda *_: 800, "idle": 500, "idle_in": ("user_annotation", "enumerate(DataLoader)#next")},
            [("input", 1.5, ())],
        ),
        (
            {"compute": lambda *_: 800, "idle": 500, "idle_in": ("cuda_runtime", "cudaStreamSynchronize")},
            [("host_sync", 1.5, ())],
        ),
    ],
)
def test_advice(tmp_path, job, expected):
    assert advice_of(write_job(tmp_path, **job)) == expected


@pytest.mark.parametrize("seed", range(20))
def test_the_figures_match_a_count_of_microseconds(tmp_path, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(files, "BLOCK_BYTES", rng.choice([300, 5000, 1 << 18]))
    sorts = [("kernel", ALL_REDUCE), ("kernel", 'odd "}, {" name'), ("gpu_memcpy", "Memcpy"), ("cpu_op", "nccl:x")]
    events = [
        (*rng.choice(sorts), rng.randrange(3000), rng.randrange(1, 60), {"a": [{"b": 1}, {"c": 2}]}) for _ in range(99)
    ]
    text = json.dumps(json.loads(trace(3, events, 8)), indent=rng.choice([None, 2]), sort_keys=rng.random() < 0.5)
    (tmp_path / "t.json").write_text(
        text, encoding=rng.choice(["utf-8", "utf-8-sig"]), newline=rng.choice(["\n", "\r\n"])
    )
    nccl, other = ({t for e in events if e[:2] == sort for t in range(e[2], e[2] + e[3])} for sort in sorts[:2])
    [times] = analyze(tmp_path / "t.json").ranks
    assert (times.rank, times.waiting_seconds) == (3, None)
    assert times.communication_seconds == pytest.approx(len(nccl) / 1e6)
    assert times.overlap_ratio == pytest.approx(len(nccl & other) / len(nccl))


def test_only_the_members_of_a_group_are_compared(tmp_path):
    for rank in range(4):
        group = {"Process Group Name": "5", "Process Group Ranks": str([rank // 2 * 2, rank // 2 * 2 + 1])}
        events = [("kernel", ALL_REDUCE, 0, 100 + 900 * (rank // 2), group)]
        (tmp_path / f"{rank}.json").write_text(trace(rank, events, 4))
    assert [each.waiting_seconds for each in analyze(tmp_path).ranks] == [0] * 4


def test_a_trace_without_kernels_has_no_figures(tmp_path):
    (tmp_path / "t.json").write_text(trace(0, [("cpu_op", "aten::mm", 0, 5)]))
    analysis = analyze(tmp_path)
    assert analysis.ranks[0].communication_seconds is None
    assert "ProfilerActivity.CUDA" in analysis.advice.missing[0]


def test_a_damaged_trace_gives_what_it_has(tmp_path):
    text = trace(0, [("kernel", ALL_REDUCE, 0, 10), ("cpu_op", "BAD", 0, 1), *[("kernel", ALL_REDUCE, 20, 10)] * 2])
    (tmp_path / "t.json").write_text(text.replace("BAD", 'a"b')[:-60])
    analysis = analyze(tmp_path)
    assert analysis.ranks[0].communication_seconds == pytest.approx(20e-6)
    assert "ended early" in analysis.notes[0]
    (tmp_path / "t.json").write_text('{"traceEvents": []}')
    with pytest.raises(InputError, match="no events"):
        analyze(tmp_path)


def test_a_trace_beside_its_unpacked_copy_counts_once(tmp_path):
    content = trace(0, [("kernel", "ncclDevKernel_AllReduce", 0, 1000)]).encode()
    (tmp_path / "rank0.json").write_bytes(content)
    (tmp_path / "rank0.json.gz").write_bytes(gzip.compress(content))
    assert [each.communication_seconds for each in analyze(tmp_path).ranks] == [pytest.approx(0.001)]
