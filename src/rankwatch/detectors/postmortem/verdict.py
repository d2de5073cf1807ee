"""Joins the findings from several kinds of file into one verdict."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rankwatch.schema.finding import Finding


def one_verdict(by_source: Mapping[str, Sequence[Finding]]) -> list[Finding]:
    return numbered([finding for findings in by_source.values() for finding in findings])


def numbered(findings: Sequence[Finding]) -> list[Finding]:
    """Gives each finding an id such as `hang-1`, as the hub would."""
    counts: Counter[str] = Counter()
    result = []
    for finding in findings:
        counts[finding.kind.value] += 1
        result.append(replace(finding, id=f"{finding.kind.value}-{counts[finding.kind.value]}"))
    return result
