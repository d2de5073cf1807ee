"""The loss and the other figures on the page, live and saved, in a real browser."""

import math

import pytest
from support.fleet import Fleet, served

from rankwatch.cli.main import main
from rankwatch.schema.curves import NodePoint

HOSTILE = "<img src=x onerror=alert(1)>"
COUNT_PIXELS = """(canvas, name) => {
  const wanted = colour(name).slice(1).match(/../g).map((part) => parseInt(part, 16));
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height), found = [];
  for (let at = 0; at < data.length; at += 4) {
    if ([...wanted, 255].every((part, index) => data[at + index] === part)) found.push((at / 4) % canvas.width);
  }
  return [found.length, Math.min(...found) / canvas.width];
}"""


def train(fleet, steps, **slow):
    for _ in range(steps):
        step = fleet.step + 1
        loss = 2 + 8 * math.exp(-step / 20)
        figures = {"loss": loss, "gradient_norm": 1 + math.sin(step) / 4, f"value/{HOSTILE}": -5 + step / 20}
        points = [NodePoint(name, step, 0, value, value - 0.2, value + 0.2, 4) for name, value in figures.items()]
        fleet.train(1, **slow).hub.job.curves.add(points, 0, fleet._epoch + fleet.now, 60)
    return fleet


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    fleet = train(train(Fleet(4, tmp_path_factory.mktemp("runs")), 30), 30, who=[2], data=0.4)
    return fleet.report(figures={"loss": 2.5, "gradient_norm": math.inf})


def check(tab):
    tab.shows("#curves figure", "2.398 at step 60")
    assert tab.page.locator("#curves h2").all_inner_texts() == ["Loss", "Step time", "Gradient norm", HOSTILE]
    tab.shows("#curves-legend", "straggler on rank 2")
    for canvas in tab.page.locator("#curves canvas").all():
        assert canvas.evaluate(COUNT_PIXELS, "line")[0] > 100  # The last one's values are all below zero.
        count, left_ratio = canvas.evaluate(COUNT_PIXELS, "warning")
        assert count > 100 and 0.5 < left_ratio < 0.8
    tab.page.locator("#curves canvas").first.hover(position={"x": 340, "y": 60})
    tab.shows("#tip", "highest rank: 2.")
    tab.shows("#tip", "straggler on rank 2")
    tab.page.click("#ranks tbody tr")
    tab.shows("#detail-facts", "loss\n2.5\ngradient norm\nnot finite")
    assert [error for error in tab.errors if "getImageData" not in error] == []  # That hint is about this test.


def test_live(tab, fleet):
    with served(fleet) as (url, _):
        tab.page.goto(url)
        check(tab)


def test_saved_and_then_damaged(tab, fleet, tmp_path, capsys):
    fleet.report(figures={"loss": 2.5, "gradient_norm": math.inf}).hub._saver.tick(fleet.now, 4, final=True)
    fleet.hub.recorder.flush(60)
    page = tmp_path / "run.html"
    assert main(["report", str(fleet.path), "--html", str(page)]) == 0
    tab.page.goto(page.as_uri())
    tab.shows("#curves figure", "2.398 at step 60")
    (fleet.path / "figures.json").write_text('{"curves": {"loss": [[1]]}}')
    assert main(["report", str(fleet.path), "--html", str(page)]) == 0
    assert "figures.json is damaged" in capsys.readouterr().err
    tab.page.reload()
    tab.shows("#throughput", "Throughput")
    assert tab.page.locator("#curves-panel").is_hidden()
