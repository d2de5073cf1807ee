"""Builds the page as one self-contained file: empty for the hub to serve, or with a saved run in it."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from rankwatch.schema.overview import Overview, Series, Span
from rankwatch.schema.phases import STEP_PHASES
from rankwatch.views.phase_styles import style_of
from rankwatch.views.profile import Table

_SCRIPTS = (
    "text.js",
    "dom.js",
    "storage.js",
    "charts.js",
    "findings.js",
    "advice.js",
    "attempts.js",
    "ranks.js",
    "panels.js",
    "figures.js",
    "network.js",
    "requests.js",
    "stacks.js",
    "profile.js",
    "main.js",
)


def live_page() -> bytes:
    return _page("null", "page.html", _SCRIPTS, connect="'self'")


def saved_page(overview: Overview, ranks: Mapping[int, dict[Span, Series]], profile: Table) -> bytes:
    return page_with({"overview": overview, "ranks": ranks, "profile": profile}, "page.html", _SCRIPTS)


def page_with(content: object, template: str, scripts: Sequence[str]) -> bytes:
    """A page that holds its data, and makes no request."""
    # Escape "<", so that no text of the user's can close the script element that holds the data.
    return _page(msgspec.json.encode(content).decode().replace("<", "\\u003c"), template, scripts, connect="'none'")


def _page(content: str, template: str, scripts: Sequence[str], *, connect: str) -> bytes:
    style = _phase_colours() + _asset("page.css") + _asset("attempts.css")
    script = '"use strict";\n' + "".join(map(_asset, scripts))
    policy = (
        f"default-src 'none'; img-src data:; base-uri 'none'; form-action 'none'; connect-src {connect}; "
        f"style-src {_digest(style)}; script-src {_digest(script)}"
    )
    return _asset(template).format(policy=policy, style=style, script=script, content=content).encode()


def _phase_colours() -> str:
    """CSS that gives each phase a colour variable and a class. It comes before page.css, which may override it."""
    colours = {phase.value: style_of(phase).page for phase in STEP_PHASES}
    return "".join(
        f":root {{ --{name}: {colour}; }} i.{name} {{ background: var(--{name}); }}\n"
        for name, colour in colours.items()
    )


def _asset(name: str) -> str:
    return (Path(__file__).parent / "assets" / name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
