"""What becomes of a request for a profile when the job hangs or ends, and who may fetch the trace."""

import json
import re
import urllib.error
import urllib.request

import pytest
from support.captures import layer
from support.jobs import LOCAL
from support.scenarios import CULPRIT, TOKEN
from support.watched import WatchedJob, model

from rankwatch.cli.main import main
from rankwatch.hub.hub import Hub
from rankwatch.runs.profile_files import KEPT, open_saved
from rankwatch.schema.settings import Settings

CUT_OFF = {"steps": 2, "notes": ("stopped after 2 of 5 steps, as the job ended",)}


@pytest.fixture
def job(tmp_path):
    return WatchedJob(tmp_path).run(10)


@pytest.fixture
def good(job):
    return job.answer(job.ask())


def get(url, **headers):
    try:
        with LOCAL.open(urllib.request.Request(url, headers=headers)) as reply:
            return reply.status, reply.read()
    except urllib.error.HTTPError as refusal:
        with refusal:
            return refusal.code, refusal.read()


def test_a_request_in_a_hung_job_says_why_it_waits_and_expires(job, good):
    order, profiles = job.hang(30).ask(), job.hub.profiles
    job.hang(50)
    assert profiles.table().state == "pending"
    job.hang(11)
    assert profiles.order is None
    answer = profiles.table(order.id)
    assert answer.state == "none" and "expired, as the job made no step for 9" in answer.notes[0]
    assert profiles.table().id == good.id
    job.recover().answer(order)  # The ranks still had the order.
    assert (profiles.table().state, profiles.table().id) == ("ready", order.id)


def test_a_request_outlasts_a_long_pause_that_is_no_hang_but_not_for_ever(job):
    job.ask()
    assert job.run(120, training=False).hub.profiles.table().state == "pending"
    assert job.run(490, training=False).hub.profiles.order is None


def test_the_last_profile_can_be_had_while_another_is_pending(job, good):
    job.hang(30).ask()
    with job.served() as url:
        pending, last = (json.loads(get(f"{url}/api/v1/profile{query}")[1]) for query in ("", "?last=1"))
    assert (last["state"], last["id"]) == ("ready", good.id)
    assert pending["state"] == "pending" and "the job is hung" in pending["waiting"]
    assert pending["expires_in_seconds"] == 60


@pytest.mark.parametrize("captures", [CUT_OFF, None], ids=["some steps", "none"])
def test_a_profile_that_the_end_cuts_off_leaves_the_good_one(job, good, captures):
    order = job.ask()
    if captures:
        job.answer(**captures)
    job.end()
    assert job.hub.profiles.table().id == open_saved(job.path)[0].id == good.id
    assert job.hub.profiles.table(order.id).state == ("ready" if captures else "none")


def test_the_good_one_outlasts_many_that_are_cut_off_and_a_restart_of_the_hub(job, good):
    for _ in range(KEPT + 1):
        job.answer(job.ask(), **CUT_OFF)
    assert (job.path / open_saved(job.path)[0].trace).name.endswith(f"{good.id}.json")
    assert len(list(job.path.glob(f"trace-*-{good.id}.json"))) == 1 and len(list(job.path.glob("trace-*"))) == KEPT
    (later := Hub(Settings(), "golden")).record_in(job.path)
    assert later.profiles.table().id == good.id


def test_one_that_is_cut_off_is_better_than_none_and_one_that_a_fork_shortened_is_good(job):
    first = job.answer(job.ask(), **CUT_OFF)
    assert job.hub.profiles.table().id == first.id
    job.answer(job.ask())
    forked = job.answer(job.ask(), steps=2, notes=("stopped after 2 of 5 steps, as the process forked",))
    assert job.hub.profiles.table().id == forked.id


def test_the_trace_route_serves_only_the_runs_traces_and_only_to_readers(job, good, tmp_path):
    (trace,) = job.path.glob("trace-*")
    (tmp_path / "private.json").write_text("{}")
    (job.path / "trace-step-1-7.json").symlink_to(tmp_path / "private.json")
    with job.served() as url:
        route, remote = f"{url}/api/v1/profile/trace", {"Host": "cluster.example"}
        assert get(route) == get(f"{route}?id={good.id}") == (200, trace.read_bytes())
        assert get(route, **remote)[0] == get(route, **{"Sec-Fetch-Site": "cross-site"})[0] == 401
        assert get(route, Authorization=f"Bearer {TOKEN}", **remote)[0] == 200
        assert [get(f"{route}?id={wanted}")[0] for wanted in ("7", "8", "../run.json", "*", "")] == [404] * 2 + [
            400
        ] * 3


def test_the_command_says_why_it_waits_and_shows_no_small_layer_as_zero(job, capsys, monkeypatch):
    job.answer(job.ask(), layers=(layer("large", 1.0), layer("small", 1e-5)))
    assert main(["profile", "--show", str(job.path), "--filter", "small"]) == 0
    assert re.search(r"small +forward +<0\.01%", capsys.readouterr().out)
    monkeypatch.setenv("RANKWATCH_TOKEN", TOKEN)
    with job.hang(30).served() as url:
        assert main(["profile", "--url", url, "--timeout", "0.3"]) == 2
    assert capsys.readouterr().err.count("the job is hung") == 1


def test_a_saved_report_keeps_the_slower_rank_of_a_large_profile(job, good, tmp_path, monkeypatch):
    monkeypatch.setattr("rankwatch.cli.html_report.PROFILE_ROWS", 2 * len(model()))
    assert main(["report", str(job.path), "--html", str(tmp_path / "run.html")]) == 0
    table = json.loads(re.search(r'id="saved">(.*)</script>', (tmp_path / "run.html").read_text())[1])["profile"]
    assert {row["rank"] for row in table["rows"]} == {window["rank"] for window in table["windows"]} == {0, CULPRIT}
    assert table["notes"][0].startswith("ranks 1-4, 6-7: left out")
