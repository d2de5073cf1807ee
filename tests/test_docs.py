"""Checks the manual against the code and against itself. UPDATE_DOCS=1 rewrites the generated tables."""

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
from rankwatch.views.run_metrics import RUN_METRICS

DOCS = ROOT / "docs"
PAGES = sorted([ROOT / "README.md", *DOCS.rglob("*.md"), *ROOT.glob("grafana/*.md")])


def prose(page):
    """Returns a page without its code blocks, in which `#` starts a comment and not a heading."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def links(page):
    """Returns the target of each link to a file of this repository."""
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]


def anchors(page):
    """Returns the anchor that GitHub gives each heading."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def resolves(link, page):
    """Whether a link on `page` names an existing file and, if it has an anchor, a heading in that file."""
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def settings_rows():
    yield "Variable", "Default", "Meaning"
    for setting in fields(Settings):
        yield f"`RANKWATCH_{setting.name.upper()}`", setting.metadata["default"], setting.metadata["meaning"]


def metrics_rows():
    def row(name, labels, meaning, combine=""):
        return f"`rankwatch_{name}`", ", ".join(f"`{label}`" for label in labels), meaning, combine

    yield "Metric", "Labels", "Meaning", "By node"
    yield row(catalog.STEP_DURATION[0], (), catalog.STEP_DURATION[1] + " A histogram.")
    yield from (row(*metric) for metric in RUN_METRICS)
    for metrics, labels, combined in (
        (catalog.JOB_METRICS, (), False),
        (catalog.ADVICE_METRICS, (), False),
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
    page = DOCS / "reference" / f"{name}.md"
    before, found, after = re.split(rf"(?<=<!-- table: {name} -->\n)|(?=<!-- end -->)", page.read_text(), maxsplit=2)
    if os.environ.get("UPDATE_DOCS"):
        page.write_text(before + table + after)
    else:
        assert found == table


def test_every_kind_and_command_is_described():
    sections = re.findall(r"^## ([a-z_]+)$", (DOCS / "reference/findings.md").read_text(), re.M)
    assert set(sections) == {kind.value for kind in Kind}
    described = set(re.findall(r"^\| `(\w+)", (DOCS / "reference/commands.md").read_text(), re.M))
    assert {command.__name__.rpartition(".")[2] for command in COMMANDS} <= described


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_metric_names_lead_somewhere(page):
    assert [link for link in links(page) if not resolves(link, page)] == []
    assert set(re.findall(r"(?<![\w-])rankwatch_\w+", page.read_text())) <= {
        row[0].strip("`") for row in metrics_rows()
    }


def test_the_index_lists_every_page():
    listed = {(DOCS / link.partition("#")[0]).resolve() for link in links(DOCS / "README.md")}
    assert {page.resolve() for page in PAGES if page.name != "README.md"} - listed == set()


def test_pages_that_code_and_configuration_mention_exist():
    folders = ("src", "deploy", "grafana", "examples", "benchmarks")
    suffixes = {".py", ".js", ".html", ".json", ".yml", ".yaml", ".sbatch"}
    files = [file for folder in folders for file in (ROOT / folder).rglob("*") if file.suffix in suffixes]
    mentioned = {path for file in files for path in re.findall(r"\bdocs/([\w/-]+\.md(?:#[\w-]+)?)", file.read_text())}
    assert mentioned
    assert [path for path in mentioned if not resolves(path, DOCS / "README.md")] == []


def test_runbook_links_lead_somewhere():
    """An alert links to its kind's section, or to a fixed section if it has no kind."""
    [template] = re.findall(r"&runbook >-\n(.*?\{\{ end \}\})", (ROOT / "deploy/rules.yml").read_text(), re.S)
    by_kind, without_kind = re.findall(r"[\w/-]+\.md#[\w-]*", template)
    runbooks = [without_kind, *(by_kind + kind.value for kind in Kind)]
    assert [link for link in runbooks if not resolves(link, DOCS / "README.md")] == []


def test_prometheus_takes_the_configuration():
    command = [need("promtool", "prometheus"), "check", "config", ROOT / "deploy/prometheus.yml"]
    assert subprocess.run(command, capture_output=True).returncode == 0
