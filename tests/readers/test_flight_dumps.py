import json
import os
import pickle
import random

import pytest
from support.flights import FAULTS, play, with_batches
from support.jobs import rankwatch

from rankwatch.base.errors import InputError
from rankwatch.readers.flight_dumps import analyze_dumps

CAUSES = {"blocked": "blocked", "device": "device", "transport": "transport"}


def save(folder, dumps, encode=pickle.dumps, name="nccl_trace_rank_{}"):
    folder.mkdir(exist_ok=True)
    for rank, dump in enumerate(dumps):
        (folder / name.format(rank)).write_bytes(encode(dump))
    return folder


@pytest.mark.parametrize("fault", FAULTS)
def test_the_culprit_is_named_exactly(tmp_path, fault):
    for seed in range(40):
        rng = random.Random(seed)
        tensor, data = rng.randint(2, 4), rng.randint(2, 4)
        culprit = rng.randrange(tensor * data)
        only_pending = fault in CAUSES and seed % 2  # Of two sides alike in number, only the past shows the odd one.
        dumps = play(fault, culprit, tensor=tensor, data=data, seed=seed, only_pending=only_pending)
        (finding,) = analyze_dumps(save(tmp_path / str(seed), dumps))
        expected = () if fault == "transport" else (culprit,)
        assert (finding.ranks, finding.cause) == (expected, CAUSES.get(fault, "collective_mismatch")), seed


@pytest.mark.parametrize(("size", "only_pending"), [(1, False), (2, False), (2, True)])
def test_a_finished_batch_of_sends_and_receives_is_not_pending(tmp_path, size, only_pending):
    dumps = play("blocked", 2, only_pending=only_pending)
    (finding,) = analyze_dumps(save(tmp_path, [with_batches(d, size=size, only_pending=only_pending) for d in dumps]))
    assert (finding.ranks, finding.cause) == ((2,), "blocked")


@pytest.mark.parametrize("has_end", [True, False])
def test_an_unfinished_batch_is_pending(tmp_path, has_end):
    """A batch has no `coalesced` entry while the host is still connecting to the peer."""
    idle = {"pg_config": {"0": {"ranks": "[0, 1]"}}, "entries": []}
    waiting = with_batches(idle, batches=1, state="scheduled")
    del waiting["entries"][3 if has_end else 2 :]
    (finding,) = analyze_dumps(save(tmp_path, [waiting, with_batches(idle)]))
    assert finding.ranks == (1,)
    assert "send 0->1" in dict(finding.details)["waiting"]


@pytest.mark.parametrize("says_completed", [True, False])
@pytest.mark.parametrize("fault", ["blocked", "device"])
def test_dumps_of_nccl2(tmp_path, fault, says_completed):
    dumps = play(fault, 3)
    for entry in (entry for dump in dumps for entry in dump["entries"]):
        entry["profiling_name"] = entry["profiling_name"].replace("nccl:", "nccl2:")
        entry["state"] = entry["state"] if says_completed else "scheduled"
    (finding,) = analyze_dumps(save(tmp_path, dumps))
    assert (finding.ranks, finding.cause) == ((3,), fault)


def test_both_sides_of_a_mismatch_are_shown_with_their_lines(tmp_path):
    (finding,) = analyze_dumps(save(tmp_path, play("other shape", 1, tensor=3, data=1, seed=2)))
    assert finding.details[:2] == (
        ("culprit", "rank 1 is in all_gather #7 of BFloat16[65, 8], at train, train.py:10"),
        ("waiting", "ranks 0, 2 in all_gather #7 of BFloat16[64, 8], at train, train.py:10"),
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_beside_logs(tmp_path, encoding):
    save(tmp_path, play("blocked", 4), lambda dump: json.dumps(dump, indent=1).encode(encoding), "trace_{}.JSON")
    (tmp_path / "slurm-123.out").write_text("{ not a dump")
    done = rankwatch("analyze", tmp_path, "--json")
    assert json.loads(done.stdout)["findings"][0]["ranks"] == [4]


def test_missing_dumps_are_named_and_blamed_only_if_nothing_else_explains(tmp_path):
    save(tmp_path, play("blocked", 4))
    (tmp_path / "nccl_trace_rank_5").write_bytes(pickle.dumps(play("blocked", 4)[5])[:-40])
    (finding,) = analyze_dumps(tmp_path)
    assert (finding.ranks, finding.evidence["missing_ranks"]) == ((4,), [5])
    assert "nccl_trace_rank_5: " in dict(finding.details)["unread"]
    save(tmp_path, play("blocked", 4))
    (tmp_path / "nccl_trace_rank_4").unlink()
    (finding,) = analyze_dumps(tmp_path)
    assert (finding.ranks, dict(finding.details)["missing"]) == ((4,), "no dump from rank 4")


@pytest.mark.parametrize("start", ["```json\n", "// From node-1.\n"])
def test_a_dump_with_text_before_it_is_named_as_unread(tmp_path, start):
    save(tmp_path, play("blocked", 4), lambda dump: json.dumps(dump).encode(), "trace_{}.json")
    (tmp_path / "trace_4.json").write_text(start + (tmp_path / "trace_4.json").read_text())
    (finding,) = analyze_dumps(tmp_path)
    assert dict(finding.details).get("unread") == "trace_4.json: it is neither a pickle nor plain JSON"


def test_a_job_with_nothing_pending_has_no_finding(tmp_path):
    dumps = play("blocked", 0)
    for dump in dumps:
        del dump["entries"][8:]
    assert analyze_dumps(save(tmp_path, dumps)) == []


def test_no_code_is_run_from_a_pickle(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InputError, match=r"refers to posix\.mkdir"):
        analyze_dumps(save(tmp_path, [{"entries": [Payload()]}]))
    assert not (tmp_path / "ran").exists()


def test_a_damaged_dump_costs_only_itself(tmp_path):
    dumps = play("blocked", 4)
    save(tmp_path, dumps)
    rng = random.Random(0)
    for _ in range(100):
        content = bytearray(json.dumps(dumps[0]).encode() if rng.random() < 0.5 else pickle.dumps(dumps[0], 2))
        content[rng.randrange(2, len(content))] = rng.randrange(128)
        (tmp_path / "nccl_trace_rank_0").write_bytes(content)
        assert len(analyze_dumps(tmp_path)) == 1


@pytest.mark.parametrize(
    ("names", "message"),
    [([], "no Flight Recorder dump"), (["a_{}", "b_{}"], "several sets"), (["a_{}99999"], "rank below 65,536")],
)
def test_a_wrong_folder(tmp_path, names, message):
    for name in names:
        save(tmp_path, play("blocked", 0), name=name)
    with pytest.raises(InputError, match=message):
        analyze_dumps(tmp_path)
