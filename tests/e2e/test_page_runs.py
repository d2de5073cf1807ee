"""`rankwatch page DIR` in a real browser: the list of runs and nodes, and a run's attempts on one timeline."""

import shutil
import urllib.error

import pytest
from support.history import DAY, EPOCH, attempt, blame, launch
from support.jobs import LOCAL, TESTS
from support.served_page import served

from rankwatch.cli.main import main
from rankwatch.schema.history import Origin

MARKUP = "<img src=x onerror=alert(1)></script>"


@pytest.fixture
def folder(tmp_path):
    runs, slow = tmp_path / "runs", [blame("node-1")]
    about = {"command": "torchrun train.py", "commit": "4e2a41f" * 5, "tags": {"team": "speech"}}
    first = attempt("a", DAY, steps=201, checkpoint_seconds=4, waiting_seconds=20, save_seconds=4)
    origin = Origin(attempt="a", step=121, at=EPOCH + DAY + 130, later_checkpoint_seconds=4)
    launch(runs, "llama", first, findings=slow, **about)
    launch(runs, "llama", attempt("b", DAY + 300, steps=91, outcome="finished", origin=origin), **about)
    launch(runs, "vit", attempt("c", 1000, outcome="hung", idle=60), findings=slow, user="bob")
    launch(runs, MARKUP, attempt("d", 0, outcome="cancelled"), findings=slow, command=MARKUP, tags={"a": MARKUP})
    shutil.copytree(TESTS / "released_runs/format-1", runs / "demo")
    (runs / "photos").mkdir()
    return runs


def test_it_opens_on_the_runs_and_nodes_and_leads_to_a_timeline_and_a_launch(tab, folder):
    shutil.rmtree(folder / "photos")
    with served(folder, on_terminal=True) as link:
        (folder / "photos").mkdir()
        tab.page.goto(link)
        tab.shows("#verdict", "4 runs")
        assert tab.column("#runs") == ["demo", "llama", "vit", MARKUP]
        assert tab.column("#runs", 5) == ["finished", "finished", "hung", "cancelled"]
        assert (tab.column("#nodes"), tab.column("#nodes", 2)) == (["node-1", "node-0"], ["yes", "no"])
        tab.shows("#nodes", "--exclude=node-1")
        tab.shows("#skipped", "1 folder skipped")
        tab.page.fill("#filter", "team=speech")
        assert tab.column("#runs") == ["llama"]

        tab.page.click("#runs a")
        tab.shows("#goodput", "redone 80 s")
        tab.shows("#goodput", "save a checkpoint every")
        assert tab.column("#attempts", 5) == ["the beginning", "attempt 1, step 121"]
        spans = [(each.get_attribute("class"), each.bounding_box()) for each in tab.page.locator(".spans i").all()]
        whole = tab.page.locator(".spans").bounding_box()
        seconds = [(name, round(400 * box["width"] / whole["width"])) for name, box in spans]
        uses = ["startup", "useful", "redone", "stopped", "startup", "useful"]
        assert seconds == list(zip((f"use-{use}" for use in uses), [10, 120, 84, 86, 10, 90], strict=True))

        tab.page.click("#attempts a >> text=llama-2")
        tab.shows("#attempts", "The rest of this page is about one launch")
        assert tab.page.locator(".spans i").count() == len(uses) and "torchrun train.py" not in tab.page.content()
        tab.page.goto(f"{link}#run-4")
        tab.shows("#one h1", f"{MARKUP} was cancelled")
        assert tab.errors == [] and tab.page.locator("img").count() == 0
        for other in (f"{link}launch/..", f"{link}launch/photos", link.rsplit("/", 2)[0] + "/launch/llama"):
            with pytest.raises(urllib.error.HTTPError, match="404") as refusal:
                LOCAL.open(other)
            refusal.value.close()


def test_piped_it_is_a_file_that_links_to_the_launches(tab, folder, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert main(["page", str(folder)]) == 0
    out, errors = capsys.readouterr()
    assert "photos: it has no run.json" in errors
    tab.page.goto(out.strip())
    tab.page.click("#runs a >> text=demo")
    tab.page.click("#attempts a")
    tab.shows("#findings", "rank 1 spends 36 ms more in data")
    assert tab.page.locator("#ranks").is_visible() and tab.page.locator("#attempts").is_hidden() and tab.errors == []
