"""The metrics that a script has registered with prometheus_client, as an agent sends them."""

from rankwatch.schema.message import Message

OWN_LABELS = "\0"  # Stands in each line for the labels `run`, `node` and `rank`, which the hub fills in.
# By type, what the names of a metric's series may end in. A counter is named without its ending.
SUFFIXES = {"counter": ("_total",), "histogram": ("_bucket", "_count", "_sum"), "summary": ("", "_count", "_sum")}


class Family(Message, frozen=True):
    """One metric of one rank."""

    name: str
    kind: str  # A type of Prometheus's text format.
    meaning: str  # Escaped for that format.
    lines: str  # One for each series, in that format.


class RankMetrics(Message, frozen=True):
    rank: int
    pid: int
    families: tuple[Family, ...]
