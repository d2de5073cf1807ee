"""The rules of Grafana's dashboard linter, and what else can be checked without a Grafana."""

import re
from itertools import combinations

import promql_parser
import pytest
from grafana_foundation_sdk.models import units
from support.dashboards import BOARDS, fill, targets

DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}
UNITS = {value for name, value in vars(units).items() if name[0].isupper()}
RATE_SECONDS = 1234
each_board = pytest.mark.parametrize("board", BOARDS.values(), ids=BOARDS)


def variables(board):
    return {variable["name"]: variable for variable in board["templating"]["list"]}


def selectors(node, call=None, seconds=None):
    """Each selector, with the function and the range that it is in."""
    if isinstance(node, promql_parser.VectorSelector):
        yield node, call, seconds
    elif isinstance(node, promql_parser.MatrixSelector):
        yield node.vector_selector, call, node.range.total_seconds()
    elif isinstance(node, promql_parser.Call):
        for argument in node.args:
            yield from selectors(argument, node.func.name)
    else:
        for part in ("expr", "lhs", "rhs"):
            if hasattr(node, part):
                yield from selectors(getattr(node, part))


def test_there_are_four():
    assert {name: board["uid"] for name, board in BOARDS.items()} == {
        name: f"rankwatch-{name}" for name in ("fleet", "run", "rank", "gpus")
    }


@each_board
def test_variables(board):
    found = variables(board)
    assert (found["datasource"]["query"], found["datasource"]["label"]) == ("prometheus", "Data source")
    for name in ("job", "instance"):
        assert (found[name]["multi"], found[name]["allValue"], found[name]["label"]) == (True, ".+", name.title())
    for variable in list(found.values())[1:]:
        assert (variable["datasource"], variable["refresh"]) == (DATASOURCE, 2)
    assert board["editable"] is False


@each_board
def test_panels(board):
    panels = board["panels"]
    assert panels[0]["title"] == "Open findings"
    assert len({panel["id"] for panel in panels}) == len({panel["title"] for panel in panels}) == len(panels)
    for panel in panels:
        assert panel["title"] and panel["description"] and panel["datasource"] == DATASOURCE
        assert len({target["refId"] for target in panel["targets"]}) == len(panel["targets"]) > 0
        overridden = [item for override in panel["fieldConfig"]["overrides"] for item in override["properties"]]
        used = {panel["fieldConfig"]["defaults"]["unit"], *(i["value"] for i in overridden if i["id"] == "unit")}
        assert used <= UNITS, panel["title"]
        assert panel["type"] != "timeseries" or panel["options"]["legend"]["showLegend"]


@each_board
def test_panels_fill_the_grid_and_do_not_overlap(board):
    boxes = [panel["gridPos"] for panel in board["panels"]]
    cells = [{(b["x"] + x, b["y"] + y) for x in range(b["w"]) for y in range(b["h"])} for b in boxes]
    assert all(one.isdisjoint(other) for one, other in combinations(cells, 2))
    height = max(box["y"] + box["h"] for box in boxes)
    assert set().union(*cells) == {(x, y) for x in range(24) for y in range(height)}


@each_board
def test_queries(board):
    known = variables(board)
    values = {name: f"${name}" for name in known} | {"__rate_interval": f"{RATE_SECONDS}s", "__range": "1h"}
    for title, target in targets(board):
        assert target["datasource"] == DATASOURCE
        found = list(selectors(promql_parser.parse(fill(target["expr"], values))))
        assert len(found) == target["expr"].count("rankwatch_") > 0
        for selector, call, seconds in found:
            matchers = {m.name: (m.op == promql_parser.MatchOp.Re, m.value) for m in selector.matchers.matchers}
            assert (matchers["job"], matchers["instance"]) == ((True, "$job"), (True, "$instance")), title
            assert "run" not in known or matchers["run"] == (False, "$run"), title
            for is_pattern, value in matchers.values():  # Grafana escapes a value for a pattern if there is an "All".
                assert value[:1] != "$" or is_pattern == known[value[1:]]["includeAll"], title
            assert selector.name.endswith(("_total", "_bucket")) == (call in ("rate", "increase")), title
            assert call != "rate" or seconds == RATE_SECONDS, title


@each_board
def test_links_lead_to_a_dashboard_and_its_variables(board):
    assert board["links"][0]["tags"] == board["tags"]
    links = re.findall(r"/d/rankwatch-(\w+)\?([^']+)", str(board))
    assert links
    for name, parameters in links:
        assert set(re.findall(r"var-(\w+)", parameters)) <= variables(BOARDS[name]).keys()
