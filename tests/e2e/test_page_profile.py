"""The page's profile panel and its token form, in a real browser on a real hub."""

import json

import pytest
from playwright.sync_api import expect
from support.browser import Tab
from support.scenarios import CULPRIT, TOKEN
from support.watched import LONG_NAME, WatchedJob


@pytest.fixture
def job(tmp_path):
    return WatchedJob(tmp_path).run(10)


def names(tab):
    return tab.page.locator("#profile .layer").all_inner_texts()


def test_the_table_by_rank_in_the_models_order_and_sorted(tab, job):
    order, page = job.answer(job.ask()), tab.page
    with job.served() as url:
        page.goto(url)
        page.click("#last-profile")
        first = order.after_step + 2
        tab.shows("#profile", f"Times are sums over the 5 steps {first}\N{EN DASH}{first + 4} of rank {CULPRIT}.")
        assert names(tab)[:4] == ["model", "model.norm", LONG_NAME, "model.block_0"]
        outer, inner, long = (page.locator("#profile .layer").nth(index) for index in range(3))
        expect(outer).to_have_css("padding-left", "0px")
        expect(inner).to_have_css("padding-left", "14px")
        expect(long).to_have_attribute("title", LONG_NAME)
        assert tab.column("#profile", 3)[2] == "2.5 s"
        page.select_option("#profile-rank", "0")
        assert tab.column("#profile", 3)[2] == "500 ms"
        assert tab.column("#profile", 4)[1:4] == ["<0.01%", "9.6%", "0.10%"]

        page.click("#profile >> text=Next")
        page.click("[data-order=cpu_total_seconds]")
        assert names(tab)[:2] == [LONG_NAME, "model.block_29"]
        page.click("[data-order=cpu_total_seconds]")
        assert names(tab)[:2] == ["model.norm", "model.block_0"]
        page.click("#profile >> text=Next")
        page.fill("#profile-filter", "block")
        tab.shows("#profile .pager", "1\N{EN DASH}40 of 60")
        page.fill("#profile-filter", "")
        page.click("#profile-order")
        assert names(tab)[0] == "model"

        with page.expect_download() as download:
            page.click("#get-trace")
        (trace,) = job.path.glob("trace-*")
        assert download.value.suggested_filename == trace.name
        assert json.loads(download.value.path().read_text()) == json.loads(trace.read_text())
        assert tab.errors == []


def test_a_pending_profile_survives_a_reload_a_network_cut_and_a_second_viewer(tab, browser, job):
    other = Tab(browser)
    with job.served() as url:
        for viewer in (tab, other):
            viewer.page.goto(f"{url}/#token={TOKEN}")
            viewer.shows("#state", "live")
        tab.page.click("#take-profile")
        tab.shows("#profile", "Profiling")
        other.page.click("#take-profile")  # The job's clock stands still, so this viewer has heard nothing of it.
        job.run(1)
        other.shows("#profile", "Profiling 5 steps after step")
        assert tab.page.url == f"{url}/"
        tab.page.reload()
        tab.shows("#profile", "Profiling 5 steps after step")
        tab.page.context.set_offline(True)
        tab.shows("#state", "connection lost")
        job.answer()
        tab.page.context.set_offline(False)
        for viewer in (tab, other):
            viewer.shows("#profile", "model.norm")
            assert viewer.page.inner_text("#profile-news") == ""
            expect(viewer.page.locator("#take-profile")).to_be_enabled()
    other.page.close()


def test_in_a_hung_job_the_request_says_why_and_the_last_profile_stays(tab, job):
    job.answer(job.ask())
    with job.hang(30).served() as url:
        tab.page.goto(f"{url}/#token={TOKEN}")
        tab.page.click("#take-profile")
        tab.shows("#profile", "the job is hung")
        tab.page.click("#last-profile")
        tab.shows("#profile", "model.norm")
        job.hang(61)
        tab.shows("#profile", "the request expired")
        tab.shows("#profile", "model.norm")
        expect(tab.page.locator("#take-profile")).to_be_enabled()


def test_the_table_stays_after_the_job_has_ended(tab, job):
    job.answer(job.ask())
    with job.served() as url:
        tab.page.goto(url)
        tab.page.click("#last-profile")
        tab.shows("#profile", "model.norm")
        job.end()
        tab.shows("#state", "finished")
    tab.page.click("#last-profile")
    tab.shows("#profile", "The job has ended")
    tab.shows("#profile", "model.norm")
    tab.shows("#profile code", str(job.path))


def test_a_wrong_token_is_refused_visibly(tab, job):
    with job.served() as url:
        tab.page.goto(url)
        tab.page.click("#take-profile")
        for wrong in ("not-the-token", "not a token é"):
            tab.page.fill("#token input", wrong)
            tab.page.keyboard.press("Enter")
            tab.shows("#token", "That is not this job's token.")
        tab.page.fill("#token input", TOKEN)
        tab.page.keyboard.press("Enter")
        expect(tab.page.locator("#token")).to_be_hidden()
        tab.page.click("#take-profile")
        tab.shows("#profile", "Profiling")
        tab.page.goto(f"{url}/#token=an-older-jobs")
        tab.shows("#token", "That is not this job's token.")
