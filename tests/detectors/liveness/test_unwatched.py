import pytest
from support.ras import as_json

from rankwatch.base.frames import Frame
from rankwatch.detectors.liveness.unwatched import judge
from rankwatch.schema.observation import Doing, SeenJob, SeenRank
from rankwatch.schema.phases import Phase
from rankwatch.schema.ras_json import parse_json

WAITS = {"doing": Doing.WAITING, "call": "gradient reduction", "phase": Phase.BACKWARD}
ALONE = {"doing": Doing.WAITING, "call": "all_reduce", "where": Frame("/train.py", 9, "main")}
BLOCKED, WORKS, MOVES, STOPPED, UNREAD = (
    {"doing": doing} for doing in (Doing.BLOCKED, Doing.WORKING, Doing.MOVING, Doing.STOPPED, Doing.UNREAD)
)
ON_GPU, ELSEWHERE = {"on_gpu": True}, {"may_have_other_nodes": True, "world_size": 4}
GAP = {0: 8, 1: 8, 2: 8, 3: 7}


def ras(*counts):
    return {"ras": tuple(parse_json("".join(map(as_json, counts))))}


@pytest.mark.parametrize(
    ("ranks", "job", "expected"),
    [
        ([MOVES, MOVES], {}, []),
        ([MOVES, BLOCKED], {}, []),
        ([WAITS, BLOCKED, WAITS], {}, [("hang", (1,), "blocked")]),
        ([BLOCKED, BLOCKED], {}, [("hang", (0, 1), "blocked")]),
        ([BLOCKED | {"is_busy": True}] * 2, {}, [("stall", (), None)]),
        ([WORKS, WORKS], {}, [("stall", (), None)]),
        ([WORKS, WAITS, BLOCKED], {}, [("stall", (0,), None)]),
        ([WORKS, WAITS, BLOCKED | {"node": "other"}], {}, [("hang", (2,), "blocked")]),
        ([WAITS, STOPPED], {}, [("hang", (1,), "stopped")]),
        ([WAITS, ALONE], {}, [("hang", (1,), "collective_mismatch")]),
        ([WAITS, WAITS], {}, [("hang", (), "transport")]),
        ([WAITS | {"working": "moving 90 MB/s"}] * 2, {}, [("stall", (), None)]),
        ([WAITS | ON_GPU, ALONE | ON_GPU], {}, [("hang", (), "transport")]),
        ([WAITS | ON_GPU] * 4, ras(GAP, GAP), [("hang", (3,), "blocked")]),
        ([WAITS | ON_GPU] * 2, ras({0: 8, 1: 8}, {0: 9, 1: 9}), []),
        ([WAITS, WAITS], {"world_size": 3}, [("hang", (2,), "blocked")]),
        ([WAITS, WAITS], ELSEWHERE, [("stall", (), None)]),
        ([WAITS, WAITS], ELSEWHERE | ras(GAP), [("stall", (), None)]),
        ([WAITS, WAITS], ELSEWHERE | ras(GAP, GAP), [("hang", (3,), "blocked")]),
        ([WAITS, UNREAD], {}, [("not_measuring", (), None)]),
        ([UNREAD, STOPPED], {}, [("hang", (1,), "stopped"), ("not_measuring", (), None)]),
        ([UNREAD] * 4, ras(GAP, GAP), [("hang", (3,), "blocked"), ("not_measuring", (), None)]),
    ],
)
def test_the_verdict(ranks, job, expected):
    seen = tuple(SeenRank(**{"rank": rank, "node": "n", "pid": 10 + rank} | own) for rank, own in enumerate(ranks))
    findings = judge(SeenJob(key="", name="train.py", ranks=seen, seconds=17.0, **job))
    assert [(finding.kind.value, finding.ranks, finding.cause) for finding in findings] == expected
