"""The page in a real browser: on a real job, and on a real hub that is fed larger ones."""

import re
from dataclasses import replace

import aiohttp
import pytest
from aiohttp import web
from support.captures import capture, layer
from support.fleet import GIB, TOKEN, Fleet, served
from support.jobs import rankwatch
from support.receiver import SECRET, receiving
from support.serving import serving

from rankwatch.base.frames import Frame
from rankwatch.cli.main import main
from rankwatch.detectors.store import FindingStore
from rankwatch.hub.http.page_routes import add_page
from rankwatch.runs.profile_files import NEWEST
from rankwatch.runs.run_folder import FINDINGS, as_json
from rankwatch.schema.finding import Finding, Severity
from rankwatch.schema.profile import SavedProfile

MARKUP = "</script><img src=x><!--&amp;"


@pytest.mark.core
def test_a_real_job_in_the_page_top_and_the_webhook(jobs, tab):
    with receiving() as inbox:
        job = jobs.torchrun("steered", ranks=3, RANKWATCH_WEBHOOK=inbox.url, RANKWATCH_LINGER=5, no_proxy="127.0.0.1")
        url = f"http://127.0.0.1:{job.port}/"
        job.until(lambda: job.get("/healthz"), "the hub")
        tab.page.goto(url)
        job.until_steps(10)
        tab.shows("#state", "live")
        job.tell("slow")
        tab.shows("#verdict", "STRAGGLER on rank 2")
        tab.shows("#findings code", "# slow line")
        assert tab.column("#ranks") == ["2", "0", "1"]
        tab.page.click("#ranks tbody tr")
        tab.shows("#detail-facts", f"pid {job.status()['ranks'][2]['pid']}")
        tab.shows("#detail-chart", "its peers")

        top = rankwatch("top", "--url", url).stdout
        assert top.startswith("STRAGGLER on rank 2") and re.search(r"behind.*\n +!2 ", top)
        link = rankwatch("page", "--url", url).stdout.strip()
        assert re.fullmatch(rf"{url}#token=\S{{24,}}", link)

        job.tell("end")
        tab.shows("#state", "finished")
        job.finish()
    tab.shows("#state", "finished")
    assert tab.errors == []
    assert tab.requests.count(url) == 1 and all(request.startswith(url) for request in tab.requests)
    assert any("STRAGGLER: rank 2" in message.body["text"] for message in inbox.messages)
    kept = b"".join(path.read_bytes() for path in job.runs.glob("*/*")) + job.console.encode()
    assert b"straggler" in kept and SECRET.encode() not in kept
    assert link.partition("#token=")[2].encode() not in kept
    hub_log, agents_log = (next(job.runs.glob(f"*/{name}.log")).read_text() for name in ("hub", "agents"))
    assert "straggler-1 opened" in hub_log and "posted a message" in hub_log
    for event in ("agent of rankwatch", "started the hub", "appeared", "the hub answers", "the job has ended"):
        assert event in agents_log


def test_from_starting_to_a_lost_connection(tab):
    fleet = Fleet(64).report()
    with served(fleet) as (url, between_requests):
        tab.page.goto(url)
        tab.shows("#state", "starting")
        tab.shows("#starting", "64 of 64 ranks have reported")
        between_requests(lambda: fleet.train(20))
        tab.shows("#verdict", "Healthy")
        light = tab.page.evaluate("getComputedStyle(document.body).backgroundColor")
        tab.page.click("#theme")
        assert tab.page.evaluate("getComputedStyle(document.body).backgroundColor") != light
        assert tab.errors == []
    tab.shows("#state", "connection lost")
    tab.shows("#notice", "rankwatch report")


def test_one_rank_of_4096_is_found_and_the_document_stays_small(tab):
    with served(Fleet(4096).train(3, who=[2730], data=0.4)) as (url, _):
        tab.page.goto(url)
        tab.shows("#ranks", "1–12 of 4,096")  # noqa: RUF001
        assert tab.column("#ranks")[:3] == ["2730", "0", "1"]
        assert tab.page.locator("*").count() < 1000
        tab.page.click("#heat canvas", position={"x": 600, "y": 8 + 3 * (2730 // 64) + 1})
        tab.shows("#detail-title", "Rank 2730")
        tab.page.keyboard.press("Escape")
        tab.page.click("#ranks >> text=Next")
        assert tab.column("#ranks")[0] == "11"
        tab.page.fill("#filter", "node-511")
        assert tab.column("#ranks") == [str(rank) for rank in range(4088, 4096)]
        assert tab.errors == []


def proxy_to(url):
    """As a notebook's proxy: under a prefix, and with its public name as the Host."""

    async def forward(request):
        headers = {"Host": "cluster.example", "Authorization": request.headers.get("Authorization", "")}
        address = url + (request.path_qs.removeprefix("/proxy/29590") or "/")
        async with aiohttp.request(request.method, address, headers=headers) as reply:
            return web.Response(status=reply.status, body=await reply.read(), content_type=reply.content_type)

    app = web.Application()
    app.router.add_route("*", "/proxy/29590{rest:.*}", forward)
    return app


def test_under_a_proxys_prefix_it_asks_for_the_token(tab):
    with served(Fleet(2, run="private-run").train(5)) as (url, _), serving(proxy_to(url)) as (proxy, _):
        assert tab.page.goto(f"{proxy}/proxy/29590").status == 401
        tab.shows("#token", "needs the job's token")
        assert "private-run" not in tab.page.content()
        tab.page.fill("#token input", TOKEN)
        tab.page.keyboard.press("Enter")
        tab.shows("#run", "private-run")
    assert all(request.startswith(f"{proxy}/proxy/29590") for request in tab.requests)


def test_stacks(tab):
    frame = {"file": f"/src/{MARKUP}.py", "line": 88, "function": "read_shard"}
    stack = {"ranks": [0, 1, 2, 5], "process": "trainer", "thread": "MainThread", "where": frame, "frames": [frame]}
    replies = [{"stacks": [stack], "missing": [3]}]

    async def get(_request):
        return web.json_response(replies.pop()) if replies else web.Response(status=404)

    app = web.Application()
    add_page(app, Fleet(8).train(3).hub, lambda _request: None)
    app.add_routes([web.get("/api/v1/stacks", get)])
    with serving(app) as (url, _):
        tab.page.goto(url)
        tab.page.click("#take-stacks")
        tab.shows("#stacks summary", f"ranks 0-2, 5 · trainer, MainThread · /src/{MARKUP}.py:88")
        tab.shows("#stacks", "No stack came from rank 3")
        assert tab.errors == []
        tab.page.click("#take-stacks")
        tab.shows("#stacks", "doesn't offer that")
        tab.shows("#stacks summary", "ranks 0-2, 5")


def test_a_saved_report_loads_nothing_and_users_text_stays_text(tab, tmp_path):
    fleet = Fleet(2, tmp_path, run=MARKUP, host=MARKUP).train(15).train(30, who=[1], data=0.4).finish()
    (straggler,) = fleet.hub.findings.all
    lines = (("line", MARKUP), ("", MARKUP))
    named = replace(straggler, details=lines, where=Frame(MARKUP, 1, MARKUP), evidence={MARKUP: MARKUP})
    (fleet.path / FINDINGS).write_bytes(as_json({"findings": [named]}))
    profile = SavedProfile(id=1, captures=(capture(0, layer(MARKUP, 0.1)),), notes=(MARKUP,), trace="<b>.json")
    (fleet.path / "<b>.json").touch()
    (fleet.path / NEWEST).write_bytes(as_json(profile))
    assert main(["report", str(tmp_path), "--html", str(tmp_path / "run.html")]) == 0
    tab.page.goto((tmp_path / "run.html").as_uri())
    tab.shows("#verdict", "STRAGGLER on rank 1")
    for place in ("#run", "#findings code", "#ranks", "#gpus", "#profile .layer"):
        tab.shows(place, MARKUP)
    tab.shows("#profile code", "<b>.json")
    tab.shows("#host-memory", "fullest node")
    tab.page.click("#findings >> text=rank 1 >> nth=0")
    tab.shows("#detail-chart", "its peers")
    assert (tab.page.locator("img").count(), tab.errors, len(tab.requests)) == (0, [], 1)


def test_a_leak_has_a_forecast(tab):
    fleet = Fleet(2).train(5)
    evidence = {"bytes_per_second": 2**20 * 35, "seconds_left": 1200, "limit_bytes": 128 * GIB}
    leak = Finding(id="leak-1", kind="memory_leak", severity=Severity.INFO, summary="", advice="")
    fleet.hub.findings = fleet.hub.detectors.findings = FindingStore(
        [replace(leak, cause="workers", evidence=evidence)]
    )
    with served(fleet) as (url, _):
        tab.page.goto(url)
        tab.shows("#host-memory", "At 35 MiB a second, it reaches the limit of 128 GiB in 20 min.")
        assert "forecast" not in tab.page.inner_text("#gpu-memory")
