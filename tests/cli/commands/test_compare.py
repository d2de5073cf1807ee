import re
import shutil

import numpy as np
import pytest
from support.fleet import GIB, Fleet
from support.jobs import TESTS

from rankwatch.cli.main import main
from rankwatch.schema.overview import Gauges
from rankwatch.schema.status import JobPhase, Status
from rankwatch.state.window import COLUMNS
from rankwatch.views.comparison import compare, measure


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")

    def start(name, seed):
        return Fleet(2, folder, run=name, seed=seed, noise=0.02).train(1, forward=10 * seed)  # Compiling.

    start("base", 1).train(60).finish()
    start("again", 2).train(30).train(1, who=[0], checkpoint=40).train(30).finish()
    start("doubled", 3).train(60, samples=16, forward=0.3, backward=0.5).finish()
    start("brief", 4).train(2, data=0.3).finish()
    start("empty", 5).finish()
    (slow := start("slow", 6)).rank_bytes[1] = 9 * GIB
    slow.train(60, who=[1], data=0.2).finish()
    return folder


@pytest.mark.parametrize(
    ("after", "limit", "status", "words"),
    [
        ("again", "0", 0, r"^No change in speed"),
        ("slow", "5%", 1, r"^Slower: a sample takes (19|20)\.\d% more time. Look at data."),
        ("slow", "25 %", 0, r"peak of largest rank +6 GiB +9 GiB +\+50.0% .* more"),
        ("doubled", "5", 0, r"^Faster: a sample takes (9|10)\.\d% less"),
        ("brief", "2,5%", 1, r"^Too few steps"),
    ],
)
def test_the_gate(runs, capsys, after, limit, status, words):
    assert main(["compare", str(runs / "base"), str(runs / after), "--fail-slower", limit]) == status
    assert re.search(words, capsys.readouterr().out)


def test_without_a_limit_slower_is_no_failure(runs):
    assert main(["compare", str(runs / "base"), str(runs / "slow")]) == 0


def test_a_released_run_with_a_cut_off_record(tmp_path, capsys):
    run = TESTS / "released_runs/format-1"
    log = shutil.copytree(run, tmp_path / "cut") / "steps.msgpack"
    log.write_bytes(log.read_bytes()[:-9])
    assert main(["compare", str(run), str(log.parent), "--fail-slower", "0"]) == 0
    assert capsys.readouterr().out.startswith("No change")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["empty"], "no step past its first"),
        (["nowhere"], "is not a folder"),
        *[(["base", f"--fail-slower={limit}"], "such as 5%") for limit in ("0.05", "-5%", "nan", "")],
    ],
)
def test_bad_input(runs, capsys, monkeypatch, arguments, words):
    monkeypatch.chdir(runs)
    assert main(["compare", "base", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def test_noise_seldom_passes_for_a_change_and_a_change_is_seldom_missed():
    random, status = np.random.default_rng(0), Status(run="", state=JobPhase.FINISHED, started_at=0, updated_at=0)

    def run(seconds):
        tables = np.zeros((120, 1, len(COLUMNS)))
        tables[:, 0, 0] = seconds * (1 + 0.1 * np.convolve(random.standard_normal(123), [0.5] * 4, "valid"))
        return measure(status, Gauges(), list(COLUMNS), ((1, table) for table in tables))

    before = [run(1.0) for _ in range(50)]
    assert sum(compare(each, run(1.0)).basis.is_real for each in before) <= 5
    assert sum(compare(each, run(1.15)).fails(0.05) for each in before) >= 48
