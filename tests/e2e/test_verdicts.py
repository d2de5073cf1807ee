"""Each finding's life, from open to resolved, on the console, in /metrics and in the saved report."""

import json
from pathlib import Path

import pytest
from support.jobs import line_of, rankwatch


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("slow", {"kind": "straggler", "severity": "warning", "phase": "data"}),
        ("hang", {"kind": "hang", "severity": "critical", "cause": "blocked"}),
        ("drift", {"kind": "lr_mismatch", "severity": "critical"}),
    ],
)
def test_a_finding_opens_and_resolves(jobs, fault, expected):
    kind = expected["kind"]
    job = jobs.torchrun("steered", ranks=3, RANKWATCH_HANG_AFTER=5, RANKWATCH_NODE="node-a")
    job.until_steps(10)
    job.tell(fault)
    finding = job.until_finding(**expected)
    assert (finding["ranks"], finding["nodes"], finding["state"]) == ([2], ["node-a"], "open")
    assert job.metrics().get("finding_open", kind=kind, rank=2, node="node-a") == 1
    job.until(lambda: "culprit  rank 2 (node-a, pid " in job.console, "the verdict")
    if fault != "drift":
        line = line_of("steered", "# stuck line" if fault == "hang" else "# slow line")
        job.until(lambda: (job.findings(kind=kind)[0]["where"] or {}).get("line") == line, "the line")

    job.tell("well")
    job.until_finding(id=finding["id"], state="resolved")
    assert job.metrics().get("finding_open", kind=kind, rank=2) == 0
    job.tell("end")
    job.finish()
    assert job.said(f"RESOLVED: the {kind} on rank 2")
    assert job.console.splitlines()[-1].startswith(f"[rankwatch] {kind.upper()}: ")
    report = job.report()
    assert [(f["id"], f["state"]) for f in report["findings"] if f["severity"] != "info"] == [(f"{kind}-1", "resolved")]
    evidence = next(text for text in job.console.splitlines() if text.startswith("  evidence")).split()[1]
    assert json.loads(Path(evidence).read_text())["ranks"] == [2]


def test_the_demo(jobs, tmp_path):
    done = rankwatch("demo", cwd=tmp_path, env={"RANKWATCH_LISTEN": "127.0.0.1:0"})
    assert done.returncode == 0, done.stdout
    assert "[rankwatch] STRAGGLER: rank 1 spends" in done.stdout
    assert "time.sleep(self.read_seconds)" in done.stdout
    assert "more in data" in rankwatch("report", cwd=tmp_path).stdout
