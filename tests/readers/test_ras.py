import gzip
import random
from contextlib import suppress

import pytest
from support.ras import as_json, as_text, behind

from rankwatch.base.errors import InputError
from rankwatch.readers import ras
from rankwatch.readers.analysis import analyze

GAP = as_json({0: 8, 1: 8, 2: 7, 3: 8})
OLD_MISSING = """\
INCOMPLETE
  Missing communicator data from 1 job process
  Process 5013 on node 10.0.0.1 managing GPU 5

#0-0 (00000000000000ab) INCOMPLETE
  Missing communicator data from 1 rank
  The missing rank: 13
"""
DEAD = """\
DEAD
  2 job processes are considered dead (unreachable via the RAS network)
  Process 5002 on node 10.0.0.0 managing GPU 2
  Process 5003 on node 10.0.0.0 managing GPU 3

#0-0 (00000000000000ab) INCOMPLETE
  Missing communicator data from 2 ranks
  Rank 2 -- GPU 2 managed by process 5002 on node 10.0.0.0
  Rank 3 -- GPU 3 managed by process 5003 on node 10.0.0.0
"""
SEVERAL_BEHIND = """\
#0-0 (00000000000000ab) MISMATCH
  Communicator ranks have different collective operation counts
  14 ranks have launched up to operation 1
  2 ranks have not launched any operations
  Rank 4 -- GPU 4 managed by process 5004 on node 10.0.0.0
  Rank 6 -- [process information not found]
"""
ENDING = """\
#0-0 (00000000000000ab) MISMATCH
  Communicator ranks have different status
  15 ranks have status NOCOMM
  Rank 4 has status FINALIZE -- GPU 4 managed by process 5004 on node 10.0.0.0
"""
ERROR = """\
#0-0 (00000000000000ab) ERROR
  Asynchronous error on 1 rank
  Rank 4 reported System error -- GPU 4 managed by process 5004 on node 10.0.0.0
"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "ras").write_bytes(content if isinstance(content, bytes) else content.encode())
        return analyze(tmp_path / "ras")

    return read


def verdict(analysis):
    return [(finding.kind.value, finding.ranks, finding.cause) for finding in analysis.findings]


CASES = {
    "healthy": (as_json({0: 8, 1: 8}), []),
    "idle": (as_json({0: 8, 1: 8}) * 2, []),
    "one report": (GAP, [("stall", (2,), "blocked")]),
    "two equal": (GAP + "$ ncclras -f json\n" + GAP.replace("10:00:00", "10:00:20"), [("hang", (2,), "blocked")]),
    "moving": (GAP + as_json({0: 18, 1: 18, 2: 17, 3: 18}), []),
    "another communicator moves": (as_json({0: 8, 1: 7}, {0: 1, 1: 1}) + as_json({0: 8, 1: 7}, {0: 2, 1: 2}), []),
    "unresponsive": (as_json({0: 8, 1: "silent", 2: 8}), [("hang", (1,), "unresponsive")]),
    "joining": (as_json({0: 0, 1: "absent", 2: 0}), []),
    "never joins": (as_json({0: 0, 1: "absent", 2: 0}) * 2, [("hang", (1,), "blocked")]),
    "lone call": (as_json({0: 9, 1: 8, 2: 8}) * 2, [("hang", (0,), "collective_mismatch")]),
    "swapped": (
        as_json({0: 9, 1: 9, 2: {"AllReduce": 8, "Broadcast": 1}}) * 2,
        [("hang", (2,), "collective_mismatch")],
    ),
    "error": (as_json({0: 8, 1: {"AllReduce": 8, "error": 6}}), [("hang", (), "transport")]),
    "no world": (as_json({0: 8, 1: 8}, {2: 8, 3: 7}) * 2, [("hang", (), "blocked")]),
    "text healthy": (as_text(flag="OK"), []),
    "text one": (as_text(warnings=behind()), [("stall", (11,), "blocked")]),
    "text two": (as_text(warnings=behind()) * 2, [("hang", (11,), "blocked")]),
    "text excerpts": (behind() * 2, [("hang", (11,), "blocked")]),
    "text moving": (as_text(warnings=behind()) + as_text(warnings=behind(90)), []),
    "text recovered": (as_text(warnings=behind()) + as_text(flag="OK"), []),
    "text several": (as_text(warnings=SEVERAL_BEHIND), [("stall", (4, 6), "blocked")]),
    "text smaller communicator": (as_text(OLD_MISSING, size=8), [("hang", (), "unresponsive")]),
    "text missing": (as_text(OLD_MISSING), [("hang", (13,), "unresponsive")]),
    "text dead": (as_text(DEAD), [("hang", (2, 3), "unresponsive")]),
    "text ending": (as_text(warnings=ENDING), []),
    "text error": (as_text(ERROR), [("hang", (), "transport")]),
}


@pytest.mark.parametrize(("text", "expected"), CASES.values(), ids=CASES)
def test_each_report_gets_its_verdict_however_it_was_saved(read, text, expected):
    as_saved = ("\ufeffwhat RAS said\n\n" + text).replace("\n", "\r\n").encode()
    for content in (text, as_saved, gzip.compress(text.encode()), text.encode("utf-16-le")):
        assert verdict(read(content)) == expected


def test_one_report_says_that_it_proves_nothing_and_names_the_process(read):
    analysis = read(as_text(warnings=behind()))
    (finding,) = analysis.findings
    assert "can't prove a hang" in finding.summary
    assert "two reports" in " ".join(analysis.notes)
    assert dict(finding.details)["culprit"] == "rank 11 (10.0.0.1, GPU 3, pid 5011)"
    assert finding.evidence["processes"] == [{"host": "10.0.0.1", "pid": 5011}]


def test_a_folder_holds_the_reports(tmp_path):
    (tmp_path / "1.json").write_text(GAP)
    (tmp_path / "2.json").write_text(GAP)
    assert verdict(analyze(tmp_path)) == [("hang", (2,), "blocked")]


@pytest.mark.parametrize("seed", range(20))
def test_the_culprit_is_followed_through_communicators(read, seed):
    """Its tensor-parallel peers wait for it, and so are behind in their own data-parallel groups."""
    rng = random.Random(seed)
    width, replicas = rng.choice((2, 4)), rng.randint(2, 4)
    ranks = range(width * replicas)
    culprit = rng.choice(ranks)
    tensor = [{rank: 50 - (rank == culprit) for rank in ranks if rank // width == row} for row in range(replicas)]
    late = [rank for rank in ranks if rank // width == culprit // width]
    data = [{rank: 9 - (rank in late) for rank in ranks if rank % width == column} for column in range(width)]
    communicators = [dict.fromkeys(ranks, 3), *tensor, *data]
    rng.shuffle(communicators)
    assert verdict(read(as_json(*communicators) * 2)) == [("hang", (culprit,), "blocked")]


@pytest.mark.parametrize("seed", range(5))
def test_damage_gives_a_verdict_or_a_clear_error(read, seed):
    rng = random.Random(seed)
    for text, _ in CASES.values():
        lines = [line for line in text.splitlines() if rng.random() > 0.1]
        with suppress(InputError):
            assert all(finding.summary for finding in read("\n".join(lines)).findings)


def test_a_cut_report_and_a_huge_one_are_refused(read, monkeypatch):
    with pytest.raises(InputError, match="cut short"):
        read(GAP[:400])
    monkeypatch.setattr(ras, "MAX_RAS_BYTES", 1000)
    with pytest.raises(InputError, match="over the limit"):
        read(GAP * 3)
