"""The live job's advice: in the summary, the metrics and its route."""

import json
import urllib.error
from unittest import mock

import pytest
from support.advice import ODD_REPORT, wasteful
from support.fleet import Fleet, served
from support.jobs import LOCAL
from support.metrics import Metrics

from rankwatch.advice.advisor import Advisor
from rankwatch.hub.advice_cache import FRESH_SECONDS
from rankwatch.schema.overview import OVERVIEW_ROUTE
from rankwatch.schema.status import ADVICE_ROUTE


def get(url):
    with LOCAL.open(url) as reply:
        return reply.read()


def summary_of(fleet):
    with mock.patch.object(fleet.hub.lines, "add") as add:
        fleet.finish()
    return add.call_args.args[0].splitlines()


def test_the_gauges_have_no_series_until_the_job_can_be_judged():
    fleet = Fleet(1).train(3, data=0.25)
    assert b"speedup_ratio" not in fleet.hub.scrape()
    metrics = Metrics(fleet.train(30, data=0.25).hub.scrape().decode())
    [entry] = fleet.hub.advice.current().advice
    assert metrics.get("advice_speedup_ratio", kind="input") == entry.speedup_ratio > 1.15
    assert metrics.get("possible_speedup_ratio") == pytest.approx(entry.speedup_ratio)


def test_nothing_to_gain_is_1_and_adds_nothing_to_the_summary():
    fleet = Fleet(1).train(30, data=-0.05)
    scrape = fleet.hub.scrape().decode()
    assert Metrics(scrape).get("possible_speedup_ratio") == 1 and "advice_speedup_ratio" not in scrape
    assert [line.split()[0] for line in summary_of(fleet)[1:]] == ["training", "step", "in"]


def test_advice_is_no_finding():
    hub = wasteful(data=0.2, checkpoint=5).hub
    assert len(hub.advice.current().advice) == 2 and hub.findings.all == []


def test_ticks_never_work_it_out_and_readers_share_one_answer():
    with mock.patch.object(Advisor, "for_job", return_value=ODD_REPORT) as work:
        fleet = wasteful(rounds=2)
        assert work.call_count == 0
        with served(fleet) as (url, _):
            for route in ("/metrics", ADVICE_ROUTE, OVERVIEW_ROUTE) * 3:
                get(url + route)
            assert work.call_count == 1
            fleet.now += FRESH_SECONDS
            get(url + "/metrics")
        assert work.call_count == 2


def test_the_summary_judges_the_last_steps_too():
    fleet = Fleet(1).train(30)
    assert fleet.hub.advice.current().steps == 29
    fleet.train(2).finish()
    assert fleet.hub.advice.current().steps == 31


def test_the_summary_has_the_top_entries_above_the_gravest_finding(monkeypatch, tmp_path):
    monkeypatch.setattr(Advisor, "for_job", lambda *_: ODD_REPORT)
    fleet = Fleet(4, tmp_path).train(15).train(30, who=[2], forward=0.4)
    lines = summary_of(fleet)
    first = next(index for index, line in enumerate(lines) if line.startswith("  to gain  1.50x from input, at load, "))
    assert lines[first + 3] == f"           3.00x with all 5 changes: rankwatch advise {fleet.path}"
    assert lines[first + 5].startswith("[rankwatch] STRAGGLER") and "\x1b" not in "".join(lines)


@pytest.mark.breaks_a_part
def test_a_fault_turns_off_advice_alone_and_says_so_once(monkeypatch):
    monkeypatch.setattr(Advisor, "for_job", lambda *_: 1 / 0)
    fleet = wasteful(data=0.25, rounds=2)
    with served(fleet) as (url, _), mock.patch.object(fleet.hub.lines, "add") as add:
        for _ in range(2):
            fleet.now += FRESH_SECONDS
            scrape = get(url + "/metrics")
            assert b"rankwatch_steps_total" in scrape and b"speedup_ratio" not in scrape
        assert json.loads(get(url + OVERVIEW_ROUTE))["advice"] is None
        with pytest.raises(urllib.error.HTTPError, match="503") as refusal:
            get(url + ADVICE_ROUTE)
        with refusal.value:
            assert b"advice failed (ZeroDivisionError" in refusal.value.read()
    assert ["advice failed" in call.args[0] for call in add.call_args_list] == [True]
    assert "finished after 21 steps" in summary_of(fleet)[0]
