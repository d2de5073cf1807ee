"""Reads the dashboards, and asks Prometheus what Grafana would."""

import json
import re

from support.jobs import ROOT

BOARDS = {path.stem: json.loads(path.read_text()) for path in sorted(ROOT.glob("grafana/dashboards/*.json"))}


def targets(board):
    """Each query with its panel's title. An annotation's has the name of the annotation."""
    yield from ((panel["title"], target) for panel in board["panels"] for target in panel["targets"])
    yield from ((annotation["name"], annotation) for annotation in board["annotations"]["list"])


def fill(text, values):
    """A variable with no value is an error. `$1` is Prometheus's own."""
    return re.sub(r"\$([a-z_]+)", lambda match: values[match[1]], text)


class View:
    """A dashboard as it opens on a time range, with some variables chosen."""

    def __init__(self, prometheus, name, start, end, step, **chosen):
        self._prometheus, self.board = prometheus, BOARDS[name]
        self._range = {"start": start, "end": end}
        self._step = step
        self.values = {"__rate_interval": f"{4 * step}s", "__range": f"{round(end - start)}s"}
        for variable in self.board["templating"]["list"]:
            if variable["type"] == "query":
                selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
                match = {"match[]": fill(selector, self.values)}
                options = prometheus.api(f"label/{label}/values", **match, **self._range)
                assert label not in chosen or chosen[label] in options, (label, options)
                self.values[label] = chosen.get(label) or variable.get("allValue") or options[0]

    def ask(self, target):
        """The labels and the values of each series."""
        query = fill(target["expr"], self.values)
        if target.get("instant"):
            found = self._prometheus.api("query", query=query, time=self._range["end"])["result"]
            return [(series["metric"], [float(series["value"][1])]) for series in found]
        found = self._prometheus.api("query_range", query=query, step=self._step, **self._range)["result"]
        return [(series["metric"], [float(value) for _, value in series["values"]]) for series in found]

    def panel(self, title):
        """The last value of each series, by the name that it has in the legend."""
        shown = [
            (legend(target, labels), values[-1])
            for name, target in targets(self.board)
            if name == title
            for labels, values in self.ask(target)
        ]
        assert len(dict(shown)) == len(shown), f"{title} has two series of one name: {shown}"
        return dict(shown)

    def table(self, title):
        return [self.ask(target) for name, target in targets(self.board) if name == title]


def legend(target, labels):
    return re.sub(r"{{(\w+)}}", lambda match: labels[match[1]], target["legendFormat"])
