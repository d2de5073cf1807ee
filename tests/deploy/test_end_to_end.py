"""Real jobs, found by file discovery, scraped by a real Prometheus, and paged by a real Alertmanager."""

import math
import time
import urllib.parse

import pytest
from support import monitoring, nvml
from support.dashboards import BOARDS, View, legend, targets
from support.jobs import Jobs

pytestmark = pytest.mark.real_job

APPLICATION_XID = 13  # It gives the Xid panel a series, and is no fault of the GPU.


class Story:
    """Three jobs: `slow` has a straggler and later crashes, `stuck` hangs and is later killed, and `well` finishes."""

    def __init__(self, folder, prometheus, alerts):
        self.folder, self.prometheus, self.alerts = folder, prometheus, alerts
        self.started_at, self.paged_at = math.floor(time.time()), {}

    def play(self, jobs, nvml_library):
        cards = [nvml.h100(0), nvml.h100(1, xids=APPLICATION_XID), nvml.h100(2)]
        gpus = nvml.play(nvml_library, self.folder / "gpus", cards) | {"RANKWATCH_GPUS": "0,1"}

        def start(run, **env):
            listed = {"RANKWATCH_DISCOVERY_DIR": self.folder / "targets", "RANKWATCH_LINGER": 4}
            return jobs.torchrun("scraped", RANKWATCH_RUN=run, RANKWATCH_NODE="node-a", **listed | gpus | env)

        slow, well = start("slow"), start("well")
        stuck = start("stuck", RANKWATCH_SERIES_RANKS=1, RANKWATCH_HANG_AFTER=8)
        for run, job in {"slow": slow, "stuck": stuck, "well": well}.items():
            scraped = f'count_over_time(rankwatch_job_samples_total{{run="{run}"}}[1m]) >= 4'
            job.until(lambda scraped=scraped: self.prometheus.query(scraped), f"{run} to be scraped")
        self.listed = len(list(self.folder.glob("targets/*.json")))
        slow.tell("slow")
        stuck.tell("hang")
        self._page(slow, "slow")
        slow.tell("well")
        well.tell("end")
        self._page(stuck, "stuck")
        stuck.tell("well")
        self._resolution(slow, "slow")
        slow.tell("crash")
        self._resolution(stuck, "stuck")
        well.finish()
        slow.finish(status=1)
        self.left_listed = len(list(self.folder.glob("targets/*.json")))
        # The other two hubs went first. So once this one's end has paged, theirs would have.
        stuck.stop()
        stuck.until(lambda: len(self.alerts.notifications("stuck")) > 2, "the page for a hub that was killed")
        self.ended_at = time.time()

    def _page(self, job, run):
        job.until(lambda: self.alerts.notifications(run, status="firing"), f"a page for {run}")
        self.paged_at[run] = math.floor(time.time())

    def _resolution(self, job, run):
        job.until(lambda: self.alerts.notifications(run, status="resolved"), f"the resolution for {run}")

    def told(self, run):
        return [
            (n["receiver"], n["status"], a["labels"]["alertname"], a["labels"].get("node"), a["labels"].get("rank"))
            for n in self.alerts.notifications(run)
            for a in n["alerts"]
        ]

    def view(self, name, end, **chosen):
        return View(self.prometheus, name, self.started_at, end, 1, **chosen)


@pytest.fixture(scope="module")
def story(tmp_path_factory, nvml_library):
    folder = tmp_path_factory.mktemp("story")
    with monitoring.alertmanager(folder) as alerts, monitoring.prometheus(folder, alerts) as prometheus:
        with Jobs(folder) as jobs:
            story = Story(folder, prometheus, alerts)
            story.play(jobs, nvml_library)
        yield story


@pytest.mark.parametrize(("run", "alert"), [("slow", "RankwatchStraggler"), ("stuck", "RankwatchHang")])
def test_a_fault_is_one_page_and_its_resolution(story, run, alert):
    assert story.told(run)[:2] == [("page", status, alert, "node-a", "1") for status in ("firing", "resolved")]
    assert [name for _, _, name, _, _ in story.told(run)].count(alert) == 2


def test_the_page_says_what_and_links_to_the_docs(story):
    page = story.alerts.notifications("slow")[0]["commonAnnotations"]
    assert page["summary"].startswith("straggler in run slow: rank 1 on node-a, GPU 1, in forward, costing ")
    link = urllib.parse.urlsplit(page["runbook_url"])
    assert link.netloc == story.prometheus.address
    assert f"\n## {link.fragment}\n" in story.prometheus.ask(link.path)


def test_a_healthy_job_tells_nobody(story):
    assert story.told("well") == []
    assert story.prometheus.query('last_over_time(rankwatch_job_state{run="well", state="finished"}[10m]) == 1')


def test_a_crash_is_scraped_and_pages_once(story):
    assert story.prometheus.query('last_over_time(rankwatch_job_state{run="slow", state="failed"}[10m]) == 1')
    firing = [told for told in story.told("slow")[2:] if told[1] == "firing"]
    assert firing == [("page", "firing", "RankwatchRankLost", "node-a", "1")]


def test_a_killed_job_pages_once(story):
    assert story.told("stuck")[2:] == [("page", "firing", "RankwatchHubVanished", None, None)]


def test_a_hub_is_listed_until_it_ends(story):
    assert (story.listed, story.left_listed) == (3, 1)


def test_no_rule_fails(story):
    assert story.prometheus.query("ALERTS")
    assert "Evaluating rule failed" not in (story.folder / "prometheus.log").read_text()


@pytest.mark.parametrize("name", BOARDS)
@pytest.mark.parametrize(("run", "has_not"), [("slow", "Critical findings"), ("stuck", "Warning findings")])
def test_every_query_returns_data(story, name, run, has_not):
    """In `stuck`, a node stands for its ranks."""
    view = story.view(name, story.paged_at[run], **{} if name == "fleet" else {"run": run})
    empty = []
    for title, target in targets(view.board):
        found = view.ask(target)
        has_numbers = any(math.isfinite(value) for _, values in found for value in values)
        if not (found if title == "Open findings" else has_numbers) and title != has_not:
            empty.append(title)
        if "legendFormat" in target:
            names = [legend(target, labels) for labels, _ in found]
            assert len(set(names)) == len(names), title
    assert empty == []


def test_the_fleet_tells_how_each_run_ended(story):
    view = story.view("fleet", story.ended_at)
    overrides = next(panel for panel in view.board["panels"] if panel["title"] == "Runs")["fieldConfig"]["overrides"]
    words = overrides[0]["properties"][1]["value"][0]["options"]
    health = {labels["run"]: words[f"{value:.0f}"]["text"] for labels, [value] in view.table("Runs")[0]}
    assert health == {"slow": "Failed", "stuck": "Vanished", "well": "Finished"}


def test_a_gpu_that_no_rank_uses_is_left_out(story):
    shown = story.view("gpus", story.paged_at["slow"], run="slow").panel("Temperature")
    assert shown == {"node-a rank 0": 59, "node-a rank 1": 60, "median": 59.5}
