"""Builds the page that lists the runs and the nodes of a folder, as one self-contained file."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from rankwatch.base.text import encodable
from rankwatch.runs.goodput import summarize
from rankwatch.runs.launches import Launch, Listing
from rankwatch.runs.node_record import rank_nodes
from rankwatch.schema.finding import Severity
from rankwatch.views.history import checkpoint_advice_text, exclude_flag
from rankwatch.views.page import page_with

SHOWN_FINDINGS = 20  # Of one run. Each launch's own page has them all.
SHOWN_NODES = 8  # Of one finding.
_SCRIPTS = "text.js", "dom.js", "storage.js", "attempts.js", "history.js"


def history_page(folder: Path, listing: Listing, links: Mapping[Path, str]) -> bytes:
    """`links` has the addresses of the launches' own pages, by their folders."""
    nodes = rank_nodes(listing.runs)
    content = {
        "folder": encodable(str(folder)),
        "at": time.time(),
        "runs": [_entry(launches) for launches in listing.runs],
        "nodes": nodes,
        "exclude": exclude_flag(nodes),
        "skipped": listing.skipped,
        "links": {encodable(str(path)): link for path, link in links.items()},
    }
    return page_with(content, "history.html", _SCRIPTS)


def _entry(launches: Sequence[Launch]) -> dict[str, object]:
    run = summarize(launches)
    findings = [
        {
            "folder": encodable(launch.path.name),
            "kind": finding.kind,
            "severity": finding.severity,
            "summary": finding.summary,
            "nodes": finding.nodes[:SHOWN_NODES],
        }
        for launch in launches
        for finding in launch.findings
        if finding.severity is not Severity.INFO
    ]
    advice = checkpoint_advice_text(run.checkpoint_advice) if run.checkpoint_advice else None
    return {"run": run, "advice": advice, "findings": findings[-SHOWN_FINDINGS:], "finding_count": len(findings)}
