"""Each alert fires when it should and only then, as `promtool test rules` judges."""

import re
import subprocess

import pytest
import yaml
from support.jobs import ROOT, need
from support.monitoring import DEPLOY, load

STEP_SECONDS = 15
RULES = [rule for group in load("rules.yml")["groups"] for rule in group["rules"]]
ALERTS = {rule["alert"]: rule for rule in RULES if "alert" in rule}
HUB = {"job": "rankwatch", "instance": "node-0:29590", "run": 'a "run"'}
SPEED = ("straggler", "slow_link", "imbalance", "slowdown", "input_bound")
AT_ONCE = {  # A kind's alert, and its severity.
    "hang": ("Hang", "critical"),
    "rank_lost": ("RankLost", "critical"),
    "node_lost": ("NodeLost", "critical"),
    "lr_mismatch": ("LrMismatch", "critical"),
    "weight_divergence": ("WeightDivergence", "critical"),
    "nonfinite": ("Nonfinite", "critical"),
    "not_learning": ("NotLearning", "critical"),
    "throughput_mismatch": ("ThroughputMismatch", "warning"),
    "step_mismatch": ("StepMismatch", "warning"),
    "duplicate_data": ("DuplicateData", "warning"),
    "resume_mismatch": ("ResumeMismatch", "warning"),
    "setup_mismatch": ("SetupMismatch", "warning"),
    "memory_leak": ("MemoryLeak", "warning"),
    "descriptor_leak": ("DescriptorLeak", "warning"),
    "memory_pressure": ("MemoryPressure", "critical"),
    "gpu_fault": ("GpuFault", "critical"),
    "gpu_throttled": ("GpuThrottled", "warning"),
    "gpu_shared": ("GpuShared", "warning"),
    "not_measuring": ("Finding", "warning"),
    "a_future_kind": ("Finding", "critical"),
}
ONLY_INFO = ("stall", "work_changed", "repeated_epoch")


def series(name, labels, *spans):
    """A span is a value and for how many seconds it is scraped. None is a gap. The series goes stale at its end."""
    values = []
    for value, seconds in (*spans, (None, STEP_SECONDS)):
        count = seconds // STEP_SECONDS
        values += ["stale", *["_"] * (count - 1)] if value is None else [str(value)] * count
    selector = ",".join(f"{label}={value!r}" for label, value in (HUB | labels).items())
    return {"series": f"rankwatch_{name}{{{selector}}}", "values": " ".join(values)}


def hub(*spans, **labels):
    """A span is the job's state, or None while the hub is out of reach, and its seconds."""
    return [
        series("ranks_expected", labels, *((state and 512, seconds) for state, seconds in spans)),
        *(
            series("job_state", labels | {"state": name}, *((state and int(state == name), s) for state, s in spans))
            for name in ("starting", "running", "finished", "failed")
        ),
    ]


def culprit(kind, severity, rank="137"):
    return {"kind": kind, "severity": severity, "node": "node-17", "rank": rank, "gpu": "0"}


def slowness(kind, *spans, severity="warning"):
    """A span is the slowdown ratio, or 0 once it has resolved, and its seconds."""
    labels = culprit(kind, severity)
    return [
        series("finding_open", labels, *((int(bool(ratio)), seconds) for ratio, seconds in spans)),
        series("finding_slowdown_ratio", labels, *((ratio or None, seconds) for ratio, seconds in spans)),
    ]


def alert(name, labels, summary=None, more=""):
    kind = labels.get("kind")
    summary = summary or f'{kind} in run a "run": rank {labels["rank"]} on node-17, GPU 0{more}'
    annotations = {
        "summary": summary,
        "description": ALERTS[f"Rankwatch{name}"]["annotations"]["description"],
        "runbook_url": "http://prometheus/user/"
        + (f"reference/findings.md#{kind}" if kind else "guides/alerts.md#a-hub-that-vanished"),
    }
    return f"Rankwatch{name}", {"exp_labels": HUB | labels, "exp_annotations": annotations}


def vanished():
    return alert("HubVanished", {"severity": "critical"}, 'run a "run" vanished before its end, from node-0:29590')


def costly(kind, share):
    name = {"straggler": "Straggler", "slow_link": "SlowLink"}.get(kind, "SlowJob")
    return alert(name, culprit(kind, "critical"), more=f", costing {share}% of the time")


def cases():
    """Each has its series, and every alert that is firing at some times. No other alert may be."""
    faults = {kind: culprit(kind, severity) for kind, (_, severity) in AT_ONCE.items()}
    yield (
        "each kind fires while it is open",
        [*hub(("running", 90)), *(series("finding_open", f, (None, 30), (1, 30), (0, 30)) for f in faults.values())],
        {15: [], 30: [alert(AT_ONCE[kind][0], labels) for kind, labels in faults.items()], 60: []},
    )
    infos = [series("finding_open", culprit(kind, "info"), (1, 30)) for kind in (*AT_ONCE, *ONLY_INFO)]
    yield "info tells nobody", [*hub(("running", 30)), *infos], {15: []}
    hang, lost = faults["hang"], faults["rank_lost"]
    details = series("finding_info", hang | {"phase": "data", "cause": "blocked"}, (None, 15), (1, 15))
    yield (
        "details are added to the same alert",
        [*hub(("running", 30)), series("finding_open", hang, (1, 30)), details],
        {0: [alert("Hang", hang)], 15: [alert("Hang", hang, more=", in data (blocked)")]},
    )
    node, nobody = (
        {"kind": "node_lost", "severity": "critical", "node": "node-17"},
        {"kind": "hang", "severity": "critical"},
    )
    yield (
        "a finding with no rank",
        [*hub(("running", 15)), series("finding_open", node, (1, 15)), series("finding_open", nobody, (1, 15))],
        {
            0: [
                alert("NodeLost", node, 'node_lost in run a "run" on node-17'),
                alert("Hang", nobody, 'hang in run a "run"'),
            ]
        },
    )
    yield (
        "a failed scrape resolves nothing",
        [
            *hub(("running", 30), (None, 30), ("running", 120)),
            series("finding_open", hang, (1, 30), (None, 30), (1, 120)),
        ],
        {seconds: [alert("Hang", hang)] for seconds in (15, 45, 165)},
    )
    yield (
        "a crash that one scrape saw outlasts its hub",
        [*hub(("running", 30), ("failed", 15)), series("finding_open", lost, (None, 30), (1, 15))],
        {30: [alert("RankLost", lost)], 540: [alert("RankLost", lost)], 660: []},
    )
    cleared = series("finding_open", culprit("hang", "critical", rank="5"), (1, 15))
    yield (
        "a rank that was cleared isn't named again when the hub goes",
        [*hub(("running", 45)), cleared, series("finding_open", hang, (1, 45))],
        {30: [alert("Hang", hang)], 120: [alert("Hang", hang), vanished()]},
    )
    early, late = ([culprit("hang", "critical", str(rank)) for rank in ranks] for ranks in (range(64, 128), range(64)))
    crowd = [series("finding_open", labels, (None, 15), (1, 30)) for labels in late]
    crowd += [series("finding_open", labels, (1, 45)) for labels in early]
    yield (
        "the same 64 culprits stand for more",
        hub(("running", 45)) + crowd,
        {30: [alert("Hang", labels) for labels in early]},
    )
    for state in ("starting", "running"):
        yield f"a hub vanishes while {state}", hub((state, 30)), {75: [], 90: [vanished()], 540: [vanished()], 570: []}
    yield "a job finishes", hub(("running", 30), ("finished", 15)), {30: [], 120: [], 570: []}
    elsewhere = hub((None, 120), ("running", 30), ("finished", 15), instance="node-9:29590")
    yield "a requeued job finishes elsewhere", hub(("running", 30)) + elsewhere, {105: [vanished()], 120: [], 300: []}
    yield (
        "slowness pages when it lasts",
        [*hub(("running", 210)), *(s for kind in SPEED for s in slowness(kind, (1.25, 180), (0, 30)))],
        {105: [], 120: [costly(kind, 20) for kind in SPEED], 180: []},
    )
    slight = alert("SlightlySlow", culprit("straggler", "warning"), more=", costing 9.091% of the time")
    yield (
        "slowness under a tenth is a ticket",
        [*hub(("running", 660)), *slowness("straggler", (1.1, 630), (0, 30))],
        {585: [], 600: [slight], 630: []},
    )
    yield (
        "a cost that crosses the line again is still the one page",
        [*hub(("running", 900)), *slowness("straggler", (1.12, 150), (1.1, 750))],
        {120: [costly("straggler", 10.71)], 240: [costly("straggler", 9.091)], 885: [costly("straggler", 9.091)]},
    )
    yield (
        "a slow job that finishes pages nobody afterwards",
        [*hub(("running", 90), ("finished", 30)), *slowness("straggler", (2, 120))],
        {105: [], 135: [], 615: []},
    )
    yield (
        "slowness that is only info is no ticket",
        [*hub(("running", 630)), *slowness("straggler", (1.04, 630), severity="info")],
        {615: []},
    )


def promtool(tmp_path, test):
    content = {"rule_files": [str(DEPLOY / "rules.yml")], "evaluation_interval": f"{STEP_SECONDS}s"}
    test |= {"interval": f"{STEP_SECONDS}s", "external_url": "http://prometheus"}
    (tmp_path / "test.yml").write_text(yaml.safe_dump(content | {"tests": [test]}))
    command = [need("promtool", "prometheus"), "test", "rules", tmp_path / "test.yml"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize(("inputs", "expected"), [pytest.param(*case[1:], id=case[0]) for case in cases()])
def test_alerts(tmp_path, inputs, expected):
    checks = [
        {"eval_time": f"{seconds}s", "alertname": name, "exp_alerts": [one for who, one in firing if who == name]}
        for seconds, firing in expected.items()
        for name in ALERTS
    ]
    promtool(tmp_path, {"input_series": inputs, "alert_rule_test": checks})


def test_the_cases_fire_every_alert():
    assert {name for *_, expected in cases() for firing in expected.values() for name, _ in firing} == set(ALERTS)


def test_recorded_rates(tmp_path):
    rates = {"job_samples": {}, "job_tokens": {}, "job_rank_seconds": {"use": "data"}}
    ramp = [(step * 30, STEP_SECONDS) for step in range(30)]
    checks = [
        {"expr": f"sum({rule['record']})", "eval_time": "6m", "exp_samples": [{"labels": "{}", "value": 2}]}
        for rule in RULES
        if rule.get("record", "").endswith(":rate5m")
    ]
    assert len(checks) == len(rates)
    inputs = [series(f"{name}_total", labels, *ramp) for name, labels in rates.items()]
    promtool(tmp_path, {"input_series": inputs, "promql_expr_test": checks})


def test_the_docs_and_the_routing_name_real_alerts():
    page = (ROOT / "docs/guides/alerts.md").read_text()
    assert set(re.findall(r"`(Rankwatch\w+)`", page)) == set(ALERTS)
    assert "\n## A hub that vanished\n" in page
    named = re.findall(r"Rankwatch\(?([\w|]+)", (DEPLOY / "alertmanager.yml").read_text())
    assert {f"Rankwatch{name}" for names in named for name in names.split("|")} <= set(ALERTS)
