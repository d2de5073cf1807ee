"""The documented rules of Slack's, Discord's and Teams' webhooks, for the local receiver to enforce.

Each takes a message's JSON and its bytes. It returns the text that the channel would show, or raises `Refused`.
"""

import re


class Refused(Exception):
    pass


def require(condition, why):
    if not condition:
        raise Refused(why)


def slack(body, _raw):
    require(isinstance(body.get("text"), str) and body["text"], "no_text")
    require(not re.search("[<>]", body["text"]) and body.get("mrkdwn") is False, "it would link, mention or format")
    return body["text"][:40_000]


def _discord_text(text, allowed_mentions):
    require(isinstance(text, str) and text.strip(), "Cannot send an empty message")
    require(len(text.encode("utf-16-le")) // 2 <= 2000, "Must be 2000 or fewer in length")
    mentions = re.search(r"@everyone|@here|<@[!&]?\d+>", text)
    require(not mentions or allowed_mentions == {"parse": []}, "it would mention someone")
    require(re.fullmatch("```\n[^`]*\n```", text), "text outside a code block would be formatted")
    return text


def discord(body, _raw):
    return _discord_text(body.get("content"), body.get("allowed_mentions"))


def discord_as_slack(body, _raw):
    require("mrkdwn" not in body, "mrkdwn is not supported")
    return _discord_text(body.get("text"), None)


def teams(body, raw):
    require(len(raw) <= 28_000, "the message is over 28 KB")
    require(body.get("type") == "message" and body.get("attachments"), "a workflow needs attachments")
    shown = []
    for attachment in body["attachments"]:
        card = attachment["content"]
        require(attachment["contentType"] == "application/vnd.microsoft.card.adaptive", "not an Adaptive Card")
        require(card["type"] == "AdaptiveCard" and "1.2" <= card["version"] <= "1.5", "not a version that Teams shows")
        for block in card["body"]:
            require(block["type"] == "RichTextBlock", "a TextBlock would render Markdown")
            require(all(run["type"] == "TextRun" and run["text"] for run in block["inlines"]), "an empty TextRun")
            shown.append("".join(run["text"] for run in block["inlines"]))
    require(not re.search(r"{{(DATE|TIME)\(", "".join(shown)), "the card would evaluate a function")
    return "\n".join(shown)
