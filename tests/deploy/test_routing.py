"""One fault is one page, on a real Alertmanager."""

import json
import re
import subprocess

import pytest
import yaml
from support import monitoring
from support.jobs import ROOT, need, wait_for

TICKETS = ("SlightlySlow", "MemoryLeak", "GpuThrottled", "StepMismatch")
# The alerts of a run, each on node-a unless it says otherwise, and those that are delivered.
CASES = {
    "a lost node": ("NodeLost Hang RankLost HubVanished Straggler", "NodeLost"),
    "a hang that ends in a timeout": ("Hang RankLost HubVanished SlowJob SlightlySlow", "Hang"),
    "out of memory": ("RankLost MemoryPressure MemoryLeak HubVanished", "RankLost"),
    "a leak near its end": ("MemoryPressure MemoryLeak", "MemoryPressure"),
    "a GPU that stops its rank": ("GpuFault Hang RankLost GpuThrottled", "GpuFault"),
    "a GPU fault elsewhere hides no hang": ("GpuFault@node-b Hang", "GpuFault Hang"),
    "rates that part the weights": ("LrMismatch WeightDivergence", "LrMismatch"),
    "a NaN": ("Nonfinite WeightDivergence", "Nonfinite"),
    "a ticket hides no page": ("StepMismatch WeightDivergence", "StepMismatch WeightDivergence"),
    "a slow job is killed": ("HubVanished Straggler", "HubVanished"),
    "another run's faults hide nothing": ("Straggler", "Straggler"),
    "many culprits": (" ".join(f"Hang@node-{number}" for number in range(64)), "Hang"),
}


@pytest.fixture(scope="module")
def alerts(tmp_path_factory):
    def labels(run, word):
        name, _, node = word.partition("@")
        severity = "warning" if name in TICKETS else "critical"
        return {"alertname": f"Rankwatch{name}", "run": run, "node": node or "node-a", "severity": severity}

    with monitoring.alertmanager(tmp_path_factory.mktemp("routing")) as server:
        posted = [{"labels": labels(run, word)} for run, (words, _) in CASES.items() for word in words.split()]
        server.ask("/api/v2/alerts", posted)
        expected = sum(len(delivered.split()) for _, delivered in CASES.values())
        wait_for(lambda: len(server.delivered) >= expected, "the notifications", lambda: server.delivered)
        yield server


@pytest.mark.parametrize("run", CASES)
def test_who_is_told(alerts, run):
    names = CASES[run][1].split()
    unmuted = [alert["labels"] for alert in json.loads(alerts.ask("/api/v2/alerts?inhibited=false"))]
    assert {labels["alertname"] for labels in unmuted if labels["run"] == run} == {f"Rankwatch{n}" for n in names}
    told = sorted((n["groupLabels"]["alertname"], n["receiver"]) for n in alerts.notifications(run))
    assert told == [(f"Rankwatch{name}", "ticket" if name in TICKETS else "page") for name in sorted(names)]


def test_the_receivers_in_the_docs_are_valid(tmp_path):
    [example] = re.findall(r"```yaml\n(receivers:.*?)```", (ROOT / "docs/guides/alerts.md").read_text(), re.S)
    (tmp_path / "filled.yml").write_text(yaml.safe_dump(monitoring.load("alertmanager.yml") | yaml.safe_load(example)))
    files = [monitoring.DEPLOY / "alertmanager.yml", tmp_path / "filled.yml"]
    done = subprocess.run([need("amtool", "prometheus-alertmanager"), "check-config", *files], capture_output=True)
    assert done.returncode == 0, done.stdout
