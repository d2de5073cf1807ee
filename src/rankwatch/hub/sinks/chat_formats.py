"""The webhook's message, in the form that each chat service takes and within its limit on size.

Findings hold the user's text, such as a run's name or an exception's message. It must mention nobody and stay plain.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from urllib.parse import urlsplit

import msgspec

from rankwatch.base.text import PREFIX, line, plural
from rankwatch.schema.finding import Finding, Severity, State
from rankwatch.views.console import finding_block

LISTED_FINDINGS = 10  # More are not read in a chat message, so the rest are only counted.
MAX_BLOCK_LENGTH = 2000  # So that ten stay well under the 40,000 characters at which Slack cuts a message.
MAX_LINE_LENGTH = 400  # So that the run's name and a finding's first line always fit in a Discord message.
DISCORD_LENGTH = 2000
TEAMS_BYTES = 27_000  # Its limit is 28 KB, which includes what it adds to a message.
_BREAK = "\u200b"  # A space of no width, which keeps a service from reading the characters around it as one sign.

_DISCORD_HOST = re.compile(r"(.+\.)?discord(app)?\.com")
_DISCORD_PATH = re.compile(r"/api(/v\d+)?/webhooks/\d+/[^/]+(/slack)?/?$")
_TEAMS_HOST = re.compile(r".+\.(logic\.azure\.\w+|powerplatform\.com|webhook\.office\.com)|outlook\.office(365)?\.com")
_TEAMS_PATH = re.compile(r"/workflows/[^/]+/triggers/[^/]+/paths/invoke|/webhookb2/")

Format = Callable[[str, Sequence[Finding], int], bytes]  # From the run, its findings, and how many others were dropped.
Blocks = list[list[str]]  # The lines of each finding that is shown.


def choose_format(url: str, service: str | None) -> Format:
    """The format of the named service, or else of the one that the URL's host or path shows."""
    parts = urlsplit(url)
    host = (parts.hostname or "").rstrip(".")
    if service == "discord" or (not service and (_DISCORD_HOST.fullmatch(host) or _DISCORD_PATH.search(parts.path))):
        return _discord_as_slack if parts.path.rstrip("/").endswith("/slack") else _discord
    if service == "teams" or (not service and (_TEAMS_HOST.fullmatch(host) or _TEAMS_PATH.search(parts.path))):
        return _teams
    return _slack


def _slack(run: str, findings: Sequence[Finding], dropped: int) -> bytes:
    """`text` is for Slack and similar chats, and `findings` for programs."""
    listed = _most_urgent(findings)
    left_out = dropped + len(findings) - len(listed)
    text = "\n".join([line(run), *(_text(finding)[:MAX_BLOCK_LENGTH] for finding in listed), *_more(left_out)])
    # Slack reads <…> as a link or a mention even with its markup off.
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    brief = [replace(finding, evidence={}, places=()) for finding in listed]
    return msgspec.json.encode({"text": text, "mrkdwn": False, "run": run, "findings": brief, "left_out": left_out})


def _discord(run: str, findings: Sequence[Finding], dropped: int) -> bytes:
    return msgspec.json.encode({"content": _code_block(run, findings, dropped), "allowed_mentions": {"parse": []}})


def _discord_as_slack(run: str, findings: Sequence[Finding], dropped: int) -> bytes:
    """Discord takes Slack's form at a URL that ends in /slack, with its own limit on length."""
    return msgspec.json.encode({"text": _code_block(run, findings, dropped)})


def _code_block(run: str, findings: Sequence[Finding], dropped: int) -> str:
    """Discord shows no markup in a code block. The breaks keep the text from ending the block, or from mentioning."""

    def render(blocks: Blocks) -> str:
        lines = [_cut(line(run)), *(text for block in blocks for text in block)]
        text = "\n".join(lines + _more(dropped + len(findings) - len(blocks))).replace("`", "'")
        return "```\n" + re.sub(r"@(?=everyone|here)|<(?=[@#!])", rf"\g<0>{_BREAK}", text) + "\n```"

    return render(_fitted(findings, lambda blocks: len(render(blocks).encode("utf-16-le")) // 2 <= DISCORD_LENGTH))


def _teams(run: str, findings: Sequence[Finding], dropped: int) -> bytes:
    """An Adaptive Card. A `TextBlock` would render Markdown, so the user's text goes in `TextRun`s."""

    def plain(text: str, **style: str) -> dict[str, object]:
        text = text.replace("{{", "{" + _BREAK + "{")  # Cards evaluate {{DATE(…)}}.
        return {"type": "RichTextBlock", "spacing": "Small", "inlines": [{"type": "TextRun", "text": text, **style}]}

    def render(blocks: Blocks) -> bytes:
        body = [plain(_cut(line(run)), weight="Bolder", size="Medium")]
        for finding, (heading, *rows) in zip(_most_urgent(findings), blocks, strict=False):
            body.append(plain(heading, weight="Bolder", color=_colour(finding)) | {"separator": True})
            body += [plain(re.sub(r"^ +(\S+) +", r"\1: ", row)) for row in rows]
        body += map(plain, _more(dropped + len(findings) - len(blocks)))
        card = {
            "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
            "type": "AdaptiveCard",
            "version": "1.2",
            "msteams": {"width": "Full"},
            "body": body,
        }
        attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "contentUrl": None, "content": card}
        return msgspec.json.encode({"type": "message", "attachments": [attachment]})

    def fits(blocks: Blocks) -> bool:
        body = render(blocks)
        return max(len(body), len(body.decode().encode("utf-16-le"))) <= TEAMS_BYTES  # It may count either.

    return render(_fitted(findings, fits))


def _fitted(findings: Sequence[Finding], fits: Callable[[Blocks], bool]) -> Blocks:
    """As much as fits: the most urgent finding, then the first line of each other one, and then their other lines."""
    whole = [[_cut(text) for text in _text(finding).split("\n")] for finding in _most_urgent(findings)]
    shown: Blocks = []

    def add_rows(index: int) -> None:
        for row in whole[index][1:]:
            shown[index].append(row)
            if not fits(shown):
                shown[index].pop()

    for index, block in enumerate(whole):
        if shown and not fits([*shown, block[:1]]):
            break
        shown.append(block[:1])
        if not index:
            add_rows(0)
    for index in range(1, len(shown)):
        add_rows(index)
    return shown


def _most_urgent(findings: Sequence[Finding]) -> list[Finding]:
    ordered = sorted(findings, key=lambda f: (f.state is State.RESOLVED, f.severity is not Severity.CRITICAL))
    return ordered[:LISTED_FINDINGS]


def _text(finding: Finding) -> str:
    text = finding_block(finding, None).removeprefix(PREFIX)
    return f"RESOLVED {text}" if finding.state is State.RESOLVED else text


def _cut(text: str) -> str:
    return text if len(text) <= MAX_LINE_LENGTH else text[: MAX_LINE_LENGTH - 1] + "…"


def _more(count: int) -> list[str]:
    return [f"{plural(count, 'more finding')} in the report"] if count else []


def _colour(finding: Finding) -> str:
    if finding.state is State.RESOLVED:
        return "Good"
    return "Attention" if finding.severity is Severity.CRITICAL else "Warning"
