import time
from dataclasses import replace
from email.utils import formatdate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.fleet import Fleet
from support.jobs import free_port, wait_for
from support.receiver import SECRET, receiving

from rankwatch.base.errors import SettingError
from rankwatch.detectors.store import Change
from rankwatch.hub.sinks import runner, webhook
from rankwatch.hub.sinks.sink import SinkContext
from rankwatch.hub.sinks.webhook import seconds_to_wait
from rankwatch.schema.finding import Finding, Kind, Severity, State
from rankwatch.schema.settings import Settings, read_settings

DATE_PARTS = ["Fri,", "25", "Dec", "2026", "9" * 30, "0", "08:00:00", "99:99", "GMT", "+9999", "-0000", "é", ""]
HANG = Finding(id="hang-1", kind=Kind.HANG, severity=Severity.CRITICAL, ranks=(3,), summary="no step", advice="Look.")


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(webhook, "RETRY_SECONDS", (0.01,) * 3)
    monkeypatch.setattr(webhook, "GAP_SECONDS", 0.0)


def send(url, *findings, run="llama-7"):
    """One message for each, if it is worth one. Returns what was said on the console."""
    said, last = [], {}
    sinks = runner.Sinks(SinkContext(Settings(webhook=url), run, said.append))
    for finding in findings:
        sinks.announce(Change(last.get(finding.id), finding))
        last[finding.id] = finding
        sinks.drain(60)
    return said


def test_a_hub_tells_of_an_opening_and_a_resolution_and_never_waits():
    with receiving() as inbox:
        inbox.open.clear()
        fleet = Fleet(4, webhook=inbox.url).train(15).train(30, who=[2], data=0.4)
        wait_for(lambda: inbox.messages, "the opening")
        fleet.train(60)
        assert ([finding.state for finding in fleet.hub.findings.all], len(inbox.messages)) == ([State.RESOLVED], 1)
        inbox.open.set()
        fleet.hub.sinks.drain(60)
    opened, resolved = (message.body for message in inbox.messages)
    assert opened["text"].startswith("[rankwatch] llama-7\nSTRAGGLER: rank 2 spends")
    assert "RESOLVED STRAGGLER" in resolved["text"]
    assert [(f["id"], f["state"], f["ranks"]) for f in opened["findings"] + resolved["findings"]] == [
        ("straggler-1", state, [2]) for state in ("open", "resolved")
    ]


def test_only_news_is_sent():
    note = replace(HANG, id="stall-1", severity=Severity.INFO)
    with receiving() as inbox:
        send(inbox.url, note, replace(note, state=State.RESOLVED), HANG, replace(HANG, summary="still none"))
    assert [message.body["findings"][0]["summary"] for message in inbox.messages] == ["no step"]


def test_a_warning_that_has_become_a_note_is_still_said_to_be_resolved():
    with receiving() as inbox:
        send(inbox.url, HANG, replace(HANG, severity=Severity.INFO, state=State.RESOLVED))
    assert [message.body["findings"][0]["state"] for message in inbox.messages] == ["open", "resolved"]


def test_users_text_mentions_nobody():
    with receiving() as inbox:
        send(inbox.url.replace("//", "//me:p%40ss@"), replace(HANG, summary="<!channel> & \x1b[2J"), run="<@U1>")
    (message,) = inbox.messages
    assert message.body["text"].startswith("[rankwatch] &lt;@U1&gt;\nHANG: &lt;!channel&gt; &amp; \\x1b[2J")
    assert (message.body["mrkdwn"], message.body["run"]) == (False, "<@U1>")
    assert (message.path, message.headers["Authorization"]) == (SECRET, "Basic bWU6cEBzcw==")


def test_retry_after_is_honoured():
    with receiving((429, {"Retry-After": "1"})) as inbox:
        assert send(inbox.url, HANG) == []
    first, second = inbox.messages
    assert second.at - first.at >= 1 and first.body == second.body


@pytest.mark.parametrize(("status", "tries"), [(503, 4), (404, 1), (307, 1)])
def test_tries_are_bounded_and_a_failure_is_said_once(status, tries):
    with receiving(*[(status, {"Location": "/elsewhere"})] * 99) as inbox:
        (said,) = send(inbox.url, HANG, replace(HANG, id="hang-2"))
    assert [message.path for message in inbox.messages] == [SECRET] * 2 * tries
    assert f"it answered {status}" in said and SECRET not in said


def test_a_receiver_that_is_down():
    (said,) = send(f"http://127.0.0.1:{free_port()}{SECRET}", HANG)
    assert "ConnectionRefusedError" in said and "127.0.0.1" not in said


def test_a_flood_becomes_a_few_messages_that_count_it_all(monkeypatch):
    monkeypatch.setattr(runner, "MAX_QUEUED_CHANGES", 500)
    with receiving() as inbox:
        sinks = runner.Sinks(SinkContext(Settings(webhook=inbox.url), "run", print))
        for number in range(1000):
            sinks.announce(Change(None, replace(HANG, id=f"hang-{number}")))
            wait_for(lambda number=number: len(inbox.messages) > min(number, webhook.BURST - 1), "a message")
            time.sleep(0.0002)  # Lets a sender that has no limit run.
        sinks.close(60)
    assert len(inbox.messages) == webhook.BURST + 1
    assert sum(len(message.body["findings"]) + message.body["left_out"] for message in inbox.messages) == 1000


def test_retry_after_as_a_date():
    assert 100 < seconds_to_wait(formatdate(time.time() + 600, usegmt=True)) <= 600


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(DATE_PARTS)).map(" ".join) | st.floats().map(str))
def test_any_retry_after_gives_a_bounded_wait(text):
    assert 0 <= seconds_to_wait(text) <= webhook.MAX_RETRY_AFTER_SECONDS


@pytest.mark.parametrize("url", ["example.org/s3cret", "file:///s3cret", "http://h:99999/s3cret", "http://h/s3cret x"])
def test_a_bad_url_is_refused_and_not_shown(url):
    with pytest.raises(SettingError, match="RANKWATCH_WEBHOOK must be an http") as refusal:
        read_settings({}, {"RANKWATCH_WEBHOOK": url})
    assert "s3cret" not in str(refusal.value)


def test_the_settings_dont_show_it():
    chosen = read_settings({"webhook": " https://hooks.example.org/a/s3cret?x=1\n"}, {})
    assert chosen.webhook == "https://hooks.example.org/a/s3cret?x=1" and "s3cret" not in repr(chosen)
