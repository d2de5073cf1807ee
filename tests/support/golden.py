"""Compares output with the files in tests/golden. UPDATE_GOLDEN=1 rewrites them."""

import difflib
import json
import os
from itertools import islice

import pytest

from support.jobs import TESTS

DIGITS = 5  # Step times are float32, whose last digits depend on the order in which numpy adds them.
MAX_DIFF_LINES = 80
LINE_LENGTH = 160


def check(name, text):
    """Fails with a diff unless `text` equals the golden file of that name."""
    path = TESTS / "golden" / name
    text = "".join(f"{line.rstrip()}\n" for line in text.splitlines())
    if os.environ.get("UPDATE_GOLDEN"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
        return
    expected = path.read_text(encoding="utf-8") if path.exists() else ""
    if text != expected:
        diff = difflib.unified_diff(expected.splitlines(), text.splitlines(), name, "actual", n=2, lineterm="")
        advice = "If the change is intended, run UPDATE_GOLDEN=1 pytest tests/golden, and review the diff."
        pytest.fail("\n".join([*islice(diff, MAX_DIFF_LINES), advice]), pytrace=False)


def check_json(name, content):
    check(name, _format(_rounded(content)))


def metrics_text(scrape, keep=lambda _labels: True):
    """A scrape's families and samples, sorted. Order and the spelling of numbers are left to whatever wrote it."""
    from prometheus_client.parser import text_string_to_metric_families

    lines = []
    for family in sorted(text_string_to_metric_families(scrape), key=lambda family: family.name):
        if samples := sorted(_sample_line(sample) for sample in family.samples if keep(sample.labels)):
            lines += [f"{family.name} ({family.type}) {family.documentation}"]
            lines += [f"  {sample.removeprefix(family.name).strip()}" for sample in samples]
    return "\n".join(lines)


def _sample_line(sample):
    labels = sample.labels | ({"le": f"{float(sample.labels['le']):g}"} if "le" in sample.labels else {})
    pairs = " ".join(f"{label}={json.dumps(value)}" for label, value in sorted(labels.items()))
    return f"{sample.name} {pairs} {_rounded(float(sample.value)):g}"


def _rounded(value):
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_rounded(item) for item in value]
    return float(f"{round(value, 9):.{DIGITS}g}") + 0.0 if isinstance(value, float) else value


def _format(value, indent=""):
    """JSON with sorted keys. Short values and lists of numbers take one line."""
    flat, inner = json.dumps(value, ensure_ascii=False, sort_keys=True), indent + " "
    if len(flat) <= LINE_LENGTH:
        return flat
    if isinstance(value, dict):
        items = [f"{inner}{json.dumps(key)}: {_format(item, inner)}" for key, item in sorted(value.items())]
        return "{\n" + ",\n".join(items) + f"\n{indent}}}"
    if isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        return "[\n" + ",\n".join(inner + _format(item, inner) for item in value) + f"\n{indent}]"
    return flat
