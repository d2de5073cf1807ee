"""Gives a scrape in OpenMetrics to a client that asks for it."""

import re

CONTENT_TYPE = "application/openmetrics-text; version=1.0.0; charset=utf-8"
_HEADING = re.compile(rb"(\S+) ([^\n]*)\n# TYPE \1 (\w+)")
_TEXT_RANGES = ("text/plain", "text/*", "*/*")


def is_wanted(accept: str) -> bool:
    """Whether an Accept header names OpenMetrics, and ranks it no lower than the text format."""
    open_metrics = text = 0.0
    for entry in accept.lower().replace(" ", "").split(","):
        kind, _, parameters = entry.partition(";")
        stated = re.search(r"(?:^|;)q=([01](?:\.[0-9]*)?)", parameters)
        quality = float(stated[1]) if stated else 1.0
        if kind == "application/openmetrics-text":
            open_metrics = max(open_metrics, quality)
        elif kind in _TEXT_RANGES:
            text = max(text, quality)
    return open_metrics > 0 and open_metrics >= text


def from_text(body: bytes) -> bytes:
    """Convert a scrape in the text format. Only the headings and the end differ, so the cached series are reused."""
    parts = []
    for family in (b"\n" + body).split(b"\n# HELP ")[1:]:
        heading = _HEADING.match(family)
        assert heading is not None
        name, meaning, kind = heading.groups()
        name = name.removesuffix(b"_total") if kind == b"counter" else name
        fields = name, meaning.replace(b'"', b'\\"'), name, b"unknown" if kind == b"untyped" else kind
        parts += [b"# HELP %s %s\n# TYPE %s %s" % fields, family[heading.end() :].removesuffix(b"\n"), b"\n"]
    return b"".join([*parts, b"# EOF\n"])
