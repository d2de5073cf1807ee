import json
import re
import shutil

import pytest
from msgspec.structs import replace
from support.agents import GPUS, Agent, Training
from support.jobs import LOCAL, TESTS
from support.scenarios import CULPRIT
from support.watched import WatchedJob

from rankwatch.cli.main import main
from rankwatch.schema.ending import Ending
from rankwatch.schema.phases import Phase
from rankwatch.schema.slot import Column


@pytest.fixture
def job(tmp_path):
    return WatchedJob(tmp_path).run(60)


def paused_seconds(status):
    return status.rank_seconds["pauses"] / GPUS


def total_rate(status):
    return status.throughput.samples_per_second.total


def counters(job):
    lines = job.hub.scrape().decode().splitlines()
    return [float(line.split()[-1]) for line in lines if line.startswith("rankwatch_job_rank_seconds_total")]


def test_a_hang_counts_while_it_lasts_and_only_once_when_it_ends(job):
    healthy, scrapes = job.status(), [counters(job)]
    hung = job.hang(55).status()
    scrapes.append(counters(job))
    assert paused_seconds(hung) == pytest.approx(55, abs=1.1)
    assert hung.samples_per_second == hung.tokens_per_second == 0
    counted = healthy.throughput.seconds
    assert total_rate(hung) == pytest.approx(total_rate(healthy) * counted / (counted + 55), rel=0.02)
    assert job.status(recent=False).samples_per_second == total_rate(hung)
    assert hung.throughput.samples_per_second.training == healthy.throughput.samples_per_second.training

    recovered = job.recover().status()
    scrapes.append(counters(job))
    assert paused_seconds(recovered) == pytest.approx(paused_seconds(hung), abs=0.1)
    assert total_rate(recovered) == pytest.approx(total_rate(hung), rel=0.03)
    assert recovered.paused_seconds == 0
    assert scrapes[0] and all(list(series) == sorted(series) for series in zip(*scrapes, strict=True))


def test_a_hang_of_fewer_than_ten_long_steps_stays_a_pause_once_it_ends(tmp_path):
    job = WatchedJob(tmp_path)
    usual = job.training.next_step

    def five_seconds():
        change = usual()
        change[:, Column.SECONDS] *= 5
        change[:, Column.PHASES : Column.HOST_BOUND] *= 5
        return change

    job.training.next_step = five_seconds
    hung = job.run(60).hang(35).status()
    assert paused_seconds(hung) > 30
    assert paused_seconds(job.recover().status()) == pytest.approx(paused_seconds(hung), abs=0.1)


def test_a_hang_stops_counting_when_the_job_is_killed(job, capsys):
    job.hang(55).kill().run(30, training=False)
    assert paused_seconds(job.status()) == pytest.approx(55, abs=1.1)
    assert main(["report", str(job.path)]) == 0
    share = f"pauses {paused_seconds(job.status()) * GPUS / sum(job.status().rank_seconds.values()):.0%}"
    assert share in capsys.readouterr().out and share in job.console


def test_a_hang_counts_though_the_finding_is_ignored_and_victims_wait(tmp_path):
    job = WatchedJob(tmp_path, ignore=frozenset({"hang", "stall"})).run(20)
    job.edit_rank = lambda rank: rank if rank.rank == CULPRIT else replace(rank, waiting_in="all_reduce")
    status = job.hang(40).status()
    assert paused_seconds(status) == pytest.approx(40, abs=1.1)
    assert [rank.rank for rank in status.ranks if rank.phase is not Phase.WAIT] == [CULPRIT]


def test_a_hang_counts_though_the_ranks_then_exit_cleanly_on_sigterm(job):
    job.hang(55).end(lambda _rank: Ending(status=0, asked_to_stop=True))
    assert paused_seconds(job.status()) == pytest.approx(55, abs=1.1)


def test_an_ordinary_long_step_is_no_pause(job):
    status = job.run(8, training=False).status()
    assert paused_seconds(status) == 0 and status.samples_per_second > 0


@pytest.mark.parametrize("leaving", [False, True], ids=["in the script", "in its exit handlers"])
def test_the_time_after_the_last_step_of_a_finished_job_is_no_pause(job, leaving):
    before = job.status(recent=False)
    job.edit_rank = lambda rank: replace(rank, leaving=leaving)
    job.run(40, training=False)
    assert not leaving or paused_seconds(job.status()) == 0
    job.end()
    assert (paused_seconds(job.status()), job.status().samples_per_second) == (0, before.samples_per_second)


def test_top_and_the_live_charts_count_a_hang(job, capsys):
    with job.hang(55).served() as url:
        with LOCAL.open(f"{url}/page/overview") as reply:
            overview = json.load(reply)
        assert main(["top", "--url", url]) == 0
    pace = overview["pace"]["run"]
    rates = pace["lines"]["samples_per_second"]
    assert pace["start"] + len(rates) * pace["width_seconds"] >= overview["status"]["updated_at"]
    assert rates[-50:] == [0] * 50 and rates[10] > 0
    assert [row[-1] for row in overview["heat"]["run"]["percent"]] == [100 * (r == CULPRIT) for r in range(GPUS)]
    top = capsys.readouterr().out
    assert re.search(r"\d\d% of the run lost to pauses", top)
    assert len(re.findall(r"node-0 +wait", top)) == GPUS - 1


def saved_rates(job, folder):
    assert main(["report", str(job.path), "--html", str(folder / "run.html")]) == 0
    saved = re.search(r'id="saved">(.*)</script>', (folder / "run.html").read_text())[1]
    return json.loads(saved)["overview"]["pace"]["run"]["lines"]["steps_per_second"]


def test_a_last_step_that_only_the_victims_ended_is_charted_before_the_hang(job, tmp_path):
    """The hub waits for the culprit's record of that step, and so takes it some seconds into the hang."""
    step = job.training.step
    job.edit_rank = lambda rank: replace(rank, records=(), newest=None, steps=step) if rank.rank == CULPRIT else rank
    rates = saved_rates(job.run(1).hang(40), tmp_path)
    assert job.training.step == step + 1
    assert None not in rates and rates[-36:] == [0] * 36


def test_a_hang_that_a_restart_ended_is_charted_at_zero(job, tmp_path):
    job.hang(40).run(3, training=False)
    job.training = Training(GPUS, bare=True)
    job.training.step_at, job.agents = job.now, [Agent(job.training, 0)]
    job.edit_rank = lambda rank: replace(rank, pid=rank.pid + 100, process_age_seconds=job.now - began_at)
    began_at = job.now
    rates = saved_rates(job.run(10), tmp_path)
    assert None not in rates and rates.count(0) >= 40 and rates[-2] > 0


def test_a_released_folder_of_a_hang_gets_its_pause_from_the_finding(tmp_path, capsys):
    run = shutil.copytree(TESTS / "released_runs/format-1-hang", tmp_path / "run")
    status = json.loads((run / "status.json").read_text())
    hang = json.loads((run / "findings.json").read_text())["findings"][-1]
    assert main(["report", str(run)]) == 0
    lost = hang["evidence"]["seconds"] * status["world_size"]
    share = (lost + status["rank_seconds"]["pauses"]) / (lost + sum(status["rank_seconds"].values()))
    assert int(re.search(r"pauses (\d+)%", capsys.readouterr().out)[1]) == pytest.approx(100 * share, abs=1)
