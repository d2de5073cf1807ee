"""Health and open findings, which lead every dashboard."""

from collections.abc import Callable

from grafana.generator import panels
from grafana.generator.board import url
from grafana.generator.panels import Column, Panel

# Health levels. If several apply, the highest is shown.
FINISHED, STARTING, HEALTHY, WARNING, VANISHED, CRITICAL, FAILED = range(1, 8)
HEALTH = {
    FINISHED: ("Finished", "blue"),
    STARTING: ("Starting", "purple"),
    HEALTHY: ("Healthy", "green"),
    WARNING: ("Warning", "orange"),
    VANISHED: ("Vanished", "dark-red"),
    CRITICAL: ("Critical", "red"),
    FAILED: ("Failed", "dark-red"),
}
_LABELS = ("severity", "kind", "run", "node", "rank", "gpu", "phase", "cause")


def health(select: Callable[..., str]) -> str:
    """Query each run's health level. It has a value only while the hub is being scraped."""
    levels = [
        ("job_state", 'state="finished"', FINISHED),
        ("job_state", 'state="starting"', STARTING),
        ("job_state", 'state="running"', HEALTHY),
        ("job_state", 'state="failed"', FAILED),
        ("finding_open", 'severity="warning"', WARNING),
        ("finding_open", 'severity="critical"', CRITICAL),
    ]
    return f"max by (run) ({' or '.join(f'({select(name, which)} == 1) * {n}' for name, which, n in levels)})"


def health_or_outcome(select: Callable[..., str]) -> str:
    """Query each run's health level or, once its hub is gone, how the run ended according to the last scrape."""
    outcomes = [('state="finished"', FINISHED), ('state="failed"', FAILED), ('state=~"starting|running"', VANISHED)]
    last = [f"(last_over_time({select('job_state', which)}[$__range]) == 1) * {n}" for which, n in outcomes]
    return f"{health(select)} or min by (run) ({' or '.join(last)})"


def open_findings(select: Callable[..., str]) -> Panel:
    findings = f"max by ({', '.join(_LABELS)}) ({select('finding_info')})"
    same = "run, kind, node, rank"
    cost = f"max by ({same}) (1 - 1 / {select('finding_slowdown_ratio')})"
    panel = panels.rows(
        "Open findings",
        "A row for each culprit. The cost is the share of the job's time that the fault takes. "
        "The job's console and `rankwatch report` add the source line and advice.",
        _LABELS,
        [Column("cost", f"{findings} * on ({same}) group_left () {cost} or {findings} * NaN", "percentunit")],
        sort="severity",
    )
    panels.colour_column(panel, "severity", {"critical": "red", "warning": "orange", "info": "blue"})
    panels.link_column(panel, "run", "This run", url("run", "run"))
    panels.link_column(panel, "node", "This node", url("rank", "run", "node"))
    panels.link_column(panel, "rank", "This rank", url("rank", "run", "node", "rank"))
    return panels.link_column(panel, "gpu", "This node's GPUs", url("gpus", "run", "node")).height(6).no_value("none")
