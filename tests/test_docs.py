"""The reference tables are made from the declarations. UPDATE_DOCS=1 rewrites them."""

import os
import re
import subprocess
from dataclasses import fields

import pytest
from support.jobs import ROOT, need

from rankwatch.cli.main import COMMANDS
from rankwatch.schema.finding import Kind
from rankwatch.schema.settings import Settings
from rankwatch.views import catalog

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("grafana/*.md")]


def settings_rows():
    yield "Variable", "Default", "Meaning"
    for setting in fields(Settings):
        yield f"`RANKWATCH_{setting.name.upper()}`", setting.metadata["default"], setting.metadata["meaning"]


def metrics_rows():
    def row(name, labels, meaning, combine=""):
        return f"`rankwatch_{name}`", ", ".join(f"`{label}`" for label in labels), meaning, combine

    yield "Metric", "Labels", "Meaning", "By node"
    yield row(catalog.STEP_DURATION[0], (), catalog.STEP_DURATION[1] + " A histogram.")
    for metrics, labels, combined in (
        (catalog.JOB_METRICS, (), False),
        (catalog.RANK_METRICS, ("node", "rank"), True),
        (catalog.NODE_METRICS, ("node",), False),
        (catalog.LINK_METRICS, ("node", "link"), True),
        (catalog.GPU_METRICS, ("node", "gpu", "uuid", "rank"), True),
    ):
        for metric in metrics:
            yield row(metric.name, labels + metric.labels, metric.meaning, metric.combine if combined else "")
    for (name, meaning), further in (
        (catalog.FINDING_OPEN, ()),
        (catalog.FINDING_INFO, ("phase", "cause")),
        (catalog.FINDING_RATIO, ()),
    ):
        yield row(name, catalog.FINDING_LABELS + further, meaning)


@pytest.mark.parametrize(("name", "rows"), [("settings", settings_rows), ("metrics", metrics_rows)])
def test_tables_are_current(name, rows):
    heading, *body = (f"| {' | '.join(row)} |\n" for row in rows())
    table = "".join([heading, "|---" * (heading.count("|") - 1) + "|\n", *body])
    page = ROOT / "docs" / f"{name}.md"
    before, found, after = re.split(rf"(?<=<!-- table: {name} -->\n)|(?=<!-- end -->)", page.read_text(), maxsplit=2)
    if os.environ.get("UPDATE_DOCS"):
        page.write_text(before + table + after)
    else:
        assert found == table


def test_every_kind_and_command_is_described():
    assert set(re.findall(r"^## ([a-z_]+)$", (ROOT / "docs/findings.md").read_text(), re.M)) == {k.value for k in Kind}
    described = set(re.findall(r"^\| `(\w+)", (ROOT / "docs/commands.md").read_text(), re.M))
    assert {command.__name__.rpartition(".")[2] for command in COMMANDS} <= described


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_metric_names_lead_somewhere(page):
    text = page.read_text()
    assert [link for link in re.findall(r"\]\(([^)#:]+)[)#]", text) if not (page.parent / link).exists()] == []
    assert set(re.findall(r"rankwatch_\w+", text)) <= {row[0].strip("`") for row in metrics_rows()}


def test_prometheus_takes_the_configuration():
    command = [need("promtool", "prometheus"), "check", "config", ROOT / "deploy/prometheus.yml"]
    assert subprocess.run(command, capture_output=True).returncode == 0
