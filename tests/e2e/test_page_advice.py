"""Advice on the page, in a real browser, from a real hub that is fed reports."""

from support.advice import MARKUP, ODD_REPORT, wasteful
from support.fleet import Fleet, served

from rankwatch.advice.advisor import Advisor
from rankwatch.cli.main import main


def test_from_too_short_to_nothing_to_gain_to_a_change_to_copy(tab):
    fleet = Fleet(1).train(3, data=-0.05)
    with served(fleet) as (url, between_requests):
        tab.page.context.grant_permissions(["clipboard-read", "clipboard-write"], origin=url)
        tab.page.goto(url)
        tab.shows("#advice", "Too short to judge")
        between_requests(lambda: fleet.train(15, data=-0.05))
        tab.shows("#advice", "Nothing to gain")
        between_requests(lambda: fleet.train(60, data=0.2))
        [entry] = between_requests(fleet.hub.advice.current).advice
        tab.shows("#advice h2", f"This job could run {entry.speedup_ratio:.2f}x as fast")
        tab.shows("#advice li", entry.summary)
        tab.page.click("#advice button")
        tab.shows("#advice button", "Copied")
        assert tab.page.evaluate("navigator.clipboard.readText()") == entry.change
        assert tab.errors == []


def test_while_a_rank_is_at_fault_the_advice_is_folded(tab):
    with served(Fleet(4).train(15).train(30, who=[2], data=0.4)) as (url, _):
        tab.page.goto(url)
        tab.shows("#verdict", "STRAGGLER on rank 2")
        assert tab.page.locator("#advice li:visible").count() == 0
        tab.page.click("#advice summary")
        tab.shows("#advice li", "rank 2")


def test_in_a_saved_page_users_text_stays_text_and_fits_a_phone(tab, tmp_path, monkeypatch):
    monkeypatch.setattr(Advisor, "for_run", lambda *_: ODD_REPORT)
    fleet = wasteful(tmp_path, rounds=2).finish()
    assert main(["report", str(fleet.path), "--html", str(tmp_path / "run.html")]) == 0
    tab.page.set_viewport_size({"width": 390, "height": 800})
    tab.page.goto((tmp_path / "run.html").as_uri())
    tab.shows("#advice summary", "2 smaller gains")
    assert tab.page.locator("#advice li:visible").count() == 3
    assert tab.page.text_content("#advice").count(MARKUP) == 4 * 5 + 1
    assert tab.page.text_content("#advice pre") == ODD_REPORT.advice[0].change
    assert tab.page.evaluate("[document.images.length, document.documentElement.scrollWidth]") == [0, 390]
    assert tab.errors == []
