"""Each chat service gets its own form, on a local server that enforces the service's rules."""

import json
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import chats
from support.receiver import receiving

from rankwatch.base.errors import SettingError
from rankwatch.detectors.store import Change
from rankwatch.hub.sinks import webhook
from rankwatch.hub.sinks.chat_formats import choose_format
from rankwatch.hub.sinks.sink import SinkContext, Update
from rankwatch.schema.finding import Finding, Kind, Severity, State
from rankwatch.schema.settings import read_settings

HANG = Finding(
    id="hang-1",
    kind=Kind.HANG,
    severity=Severity.CRITICAL,
    summary="no step for 45 s",
    advice="Look at rank 3.",
    details=(("where", "train.py:41, in __getitem__"),),
)
HOSTILE = "@everyone <@123> <!channel> ``` **[a](b)** {{DATE(2020-01-01T00:00:00Z)}} \x1b"
WORKFLOW = "/workflows/1f2e/triggers/manual/paths/invoke?api-version=1&sig=s3cret"
PATHS = {
    chats.slack: "/services/T0/B0/s3cret",
    chats.discord: "/api/webhooks/1234/s3cret",
    chats.discord_as_slack: "/api/v10/webhooks/1234/s3cret/slack",
    chats.teams: WORKFLOW,
}
each_service = pytest.mark.parametrize("rules", PATHS, ids=lambda rules: rules.__name__)


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(webhook, "RETRY_SECONDS", (0.01,) * 3)


def post(rules, path, *findings, run="llama-7", answers=(), **chosen):
    """Returns the messages that the server got, and what the console said."""
    said = []
    with receiving(*answers, rules=rules, path=path) as inbox:
        sink = webhook.create(SinkContext(read_settings({"webhook": inbox.url, **chosen}, {}), run, said.append))
        sink.send(Update(changes=tuple(Change(None, finding) for finding in findings)))
    return inbox.messages, said


@each_service
def test_a_finding_arrives_whole_with_the_users_text_as_text(rules):
    [message], said = post(rules, PATHS[rules], HANG, replace(HANG, id="hang-2", summary=HOSTILE), run=HOSTILE)
    assert (message.refusal, message.path, said) == (None, PATHS[rules], [])
    for text in ("HANG: no step for 45 s", "train.py:41, in __getitem__", "Look at rank 3.", "**[a](b)**", "\\x1b"):
        assert text in message.shown


@each_service
def test_of_many_long_findings_the_urgent_one_is_shown_and_the_rest_are_counted(rules):
    long = replace(
        HANG, kind=Kind.STRAGGLER, severity=Severity.WARNING, summary="é" * 900, details=(("a", "😀" * 900),) * 9
    )
    [message], _ = post(rules, PATHS[rules], *(replace(long, id=str(number)) for number in range(30)), HANG)
    assert message.refusal is None and "Look at rank 3." in message.shown
    assert message.shown.count("STRAGGLER: ") + int(re.search(r"(\d+) more findings", message.shown)[1]) == 30


@pytest.mark.parametrize(("rules", "service"), [(chats.discord, "discord"), (chats.teams, "Teams")])
def test_behind_a_proxy_the_service_can_be_named(rules, service):
    [unnamed], _ = post(rules, "/relay/7", HANG)
    [named], said = post(rules, "/relay/7", HANG, webhook_service=service)
    assert unnamed.refusal and (named.refusal, said) == (None, [])


def test_a_refusal_suggests_naming_the_service():
    _, [said] = post(chats.discord, "/relay/7", HANG)
    assert "it answered 400" in said and "RANKWATCH_WEBHOOK_SERVICE" in said


def test_a_program_at_a_path_like_a_chats_can_keep_the_generic_form():
    [message], _ = post(chats.slack, WORKFLOW, HANG, webhook_service="generic")
    assert message.body["findings"][0]["id"] == "hang-1"


def test_discords_rate_limit_is_waited_for():
    (first, second), said = post(chats.discord, PATHS[chats.discord], HANG, answers=[(429, {"Retry-After": "0.2"})])
    assert second.at - first.at >= 0.2 and (second.refusal, said) == (None, [])


@pytest.mark.parametrize(
    ("url", "field"),
    [
        ("https://discord.com/api/webhooks/1/a?thread_id=2", "content"),
        ("https://Canary.DiscordApp.com./anything", "content"),
        ("https://proxy.example/discord/api/webhooks/1/a/", "content"),
        (f"https://prod-1.westus.logic.azure.com:443{WORKFLOW}", "attachments"),
        ("https://a.b.environment.api.powerplatform.com/anything", "attachments"),
        ("https://corp.webhook.office.com/webhookb2/a@b/IncomingWebhook/c/d", "attachments"),
        ("https://hooks.slack.com/workflows/T0/A0/1/a", "findings"),
        ("https://notdiscord.com/api/webhooks/training?from=discord.com", "findings"),
    ],
)
def test_the_service_is_known_by_host_or_path(url, field):
    """Nothing is sent."""
    assert field in json.loads(choose_format(url, None)("run", [HANG], 0))


TEXTS = st.tuples(st.sampled_from([HOSTILE, "😀", "@here", '"', "\0", "{{{", "a "]), st.integers(1, 700)).map(
    lambda pair: pair[0] * pair[1]
)
FINDINGS = st.builds(
    lambda summary, details, state: replace(HANG, summary=summary, details=tuple(details), state=state),
    TEXTS,
    st.lists(st.tuples(st.just("where"), TEXTS), max_size=5),
    st.sampled_from(State),
)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(TEXTS, st.lists(FINDINGS, max_size=12), st.integers(1, 5000))
def test_any_message_keeps_every_services_rules(run, findings, dropped):
    for rules, path in PATHS.items():
        raw = choose_format(f"http://127.0.0.1{path}", None)(run[:200], findings, dropped)
        shown = rules(json.loads(raw), raw)
        assert not findings or "HANG: " in shown


def test_an_unknown_service_is_refused():
    with pytest.raises(SettingError, match="WEBHOOK_SERVICE must be one of slack, discord, teams, generic, not 'irc'"):
        read_settings({}, {"RANKWATCH_WEBHOOK_SERVICE": "irc"})
