"""The webhook's message: `text` for Slack and its kin, and `findings` for programs."""

from collections.abc import Sequence
from dataclasses import replace

import msgspec

from rankwatch.base.text import PREFIX, line, plural
from rankwatch.schema.finding import Finding, Severity, State
from rankwatch.views.console import finding_block

LISTED_FINDINGS = 10
MAX_BLOCK_LENGTH = 2000  # So that ten stay well under the 40,000 characters at which Slack cuts a message.


def notice(run: str, findings: Sequence[Finding], left_out: int = 0) -> bytes:
    ordered = sorted(findings, key=lambda f: (f.state is State.RESOLVED, f.severity is not Severity.CRITICAL))
    listed, left_out = ordered[:LISTED_FINDINGS], left_out + len(ordered[LISTED_FINDINGS:])
    blocks = [line(run)]
    for finding in listed:
        block = finding_block(finding, None).removeprefix(PREFIX)[:MAX_BLOCK_LENGTH]
        blocks.append(f"RESOLVED {block}" if finding.state is State.RESOLVED else block)
    if left_out:
        blocks.append(f"{plural(left_out, 'more finding')} in the report")
    # Slack reads <…> as a link or a mention even with its markup off.
    text = "\n".join(blocks).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    brief = [replace(finding, evidence={}, places=()) for finding in listed]
    return msgspec.json.encode({"text": text, "mrkdwn": False, "run": run, "findings": brief, "left_out": left_out})
