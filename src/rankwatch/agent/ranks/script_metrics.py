"""Reads the Prometheus metrics that a rank has saved, and writes them as lines that the hub only has to join.

prometheus_client takes about 10 µs for a line, which is too long for the hub to spend on every rank's series.
"""

import json
import math
import re
from collections.abc import Iterable

from rankwatch.agent.ranks.rank_view import RankView
from rankwatch.base.node_folder import NodeFolder
from rankwatch.base.text import encodable
from rankwatch.schema.figures import FigureArea, metrics_file
from rankwatch.schema.script_metrics import OWN_LABELS, SUFFIXES, Family, RankMetrics

RENAMED = "exported_"  # What Prometheus itself puts before a label that clashes with one of its own.
REPORT_BYTES = 2 * 1024 * 1024  # Once a report has this much, further ranks' metrics wait for the next.
NO_MEANING = "Registered by the training script."  # `promtool check metrics` wants a help text.
_TAKEN_LABELS = ("run", "node", "rank", "job", "instance")
_TAKEN_NAMES = re.compile(r"rankwatch(_|$)|up$")  # Alerts on the job's endpoint read Prometheus's own `up`.
# The types of OpenMetrics that the text format lacks.
_TEXT_TYPES = {"gaugehistogram": "histogram", "info": "gauge", "stateset": "gauge"}
_ESCAPES = str.maketrans({"\\": "\\\\", "\n": "\\n", '"': '\\"', OWN_LABELS: "\ufffd"})


class ScriptMetricsReader:
    def __init__(self, folder: NodeFolder) -> None:
        self._folder = folder
        self._delivered: dict[int, float] = {}  # By the inode of a rank's slot, the version that the hub has.
        self._sent: dict[int, float] = {}

    def undelivered(self, views: Iterable[RankView]) -> tuple[RankMetrics, ...]:
        """The metrics of each rank whose metrics have changed, those that have waited longest first."""
        changed = [
            (self._delivered.get(view.slot.inode, 0.0) - version, version, view)
            for view in views
            if (version := view.figures.area[FigureArea.METRICS_VERSION]) != self._delivered.get(view.slot.inode, 0.0)
        ]
        found, size, self._sent = [], 0, {}
        for _, version, view in sorted(changed, key=lambda entry: entry[0]):
            pid = view.info.launch.process.pid
            if size < REPORT_BYTES and (content := self._folder.read(metrics_file(pid))) is not None:
                size, self._sent[view.slot.inode] = size + len(content), version
                found.append(RankMetrics(view.info.rank.rank, pid, families_of(content)))
        return tuple(found)

    def delivered(self, *, hub_is_new: bool) -> None:
        self._delivered = {} if hub_is_new else self._delivered | self._sent


def families_of(content: bytes) -> tuple[Family, ...]:
    """Parse a rank's file. Whatever the script's names and labels are, the lines are valid and none is repeated."""
    found: dict[tuple[str, str], tuple[str, dict[str, float]]] = {}
    for family, kind, meaning, series in json.loads(content):
        text_kind = _TEXT_TYPES.get(kind, kind if kind in (*SUFFIXES, "gauge") else "untyped")
        names = [family + suffix for suffix in SUFFIXES.get(text_kind, ("",))]
        own_name = _metric_name(family)
        for name, labels, value in series:
            if name in names:
                key, name = (own_name, text_kind), own_name + name.removeprefix(family)
            else:  # Such as an info metric's `_info`. It becomes a metric of its own, as in the library's output.
                key = (name := _metric_name(name)), "gauge" if kind in _TEXT_TYPES else "untyped"
            found.setdefault(key, (meaning, {}))[1][f"{name}{{{OWN_LABELS}{_label_text(labels)}}}"] = value
    return tuple(
        Family(
            name,
            kind,
            encodable(meaning.strip() or NO_MEANING).translate(_ESCAPES).replace('\\"', '"'),
            encodable("".join([f"{series} {_number(value)}\n" for series, value in values.items()])),
        )
        for (name, kind), (meaning, values) in found.items()
    )


def _valid_name(name: str) -> str:
    """Newer releases of the library allow any text. Colons are valid, but are meant for recording rules."""
    name = re.sub(r"[^A-Za-z0-9_:]", "_", name)
    return name if name and not name[0].isdigit() else f"_{name}"


def _metric_name(name: str) -> str:
    name = _valid_name(name)
    return RENAMED + name if _TAKEN_NAMES.match(name) else name


def _label_text(labels: dict[str, str]) -> str:
    renamed: dict[str, str] = {}
    for label, text in sorted(labels.items()):
        label = _valid_name(label).replace(":", "_")
        while label in _TAKEN_LABELS or label in renamed or label.startswith("__"):
            label = RENAMED + label
        renamed[label] = text
    return "".join([f',{label}="{text.translate(_ESCAPES)}"' for label, text in renamed.items() if text])


def _number(value: float) -> str:
    return repr(value) if math.isfinite(value) else "NaN" if math.isnan(value) else "+Inf" if value > 0 else "-Inf"
