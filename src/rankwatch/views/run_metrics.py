"""The metrics about a run as a whole, across its launches."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from rankwatch.runs.node_record import blamed_nodes
from rankwatch.schema.finding import Finding
from rankwatch.schema.history import LaunchRecord, RunSummary
from rankwatch.schema.tags import label_of
from rankwatch.views.exposition import Labels, family, labels

MAX_BLAMED_NODES = 64  # A fault on more nodes than this is not the fault of any one of them.


class RunMetric(NamedTuple):
    name: str  # Without the prefix `rankwatch_`.
    labels: tuple[str, ...]  # Besides `run`.
    meaning: str


RUN_INFO = RunMetric("run_info", ("user",), "1, with the user who launched the run. Each tag is a label too.")
TAG_INFO = RunMetric(
    "run_tag_info", ("user", "tag"), "1 for each tag, written as `NAME=VALUE`, for a dashboard's list of tags."
)
ATTEMPTS = RunMetric("run_attempts", (), "The run's attempts, in this launch and in earlier ones.")
GOODPUT = RunMetric(
    "run_goodput_ratio", (), "The share of the run's time, over all its attempts, that trained the model."
)
LOST = RunMetric("run_lost_seconds", ("cause",), "The rest of that time, by what it was lost to.")
NODE_FAULTS = RunMetric(
    "node_faults",
    ("node",),
    "This launch's findings that count against the node. Other nodes have no series.",
)
RUN_METRICS = RUN_INFO, TAG_INFO, ATTEMPTS, GOODPUT, LOST, NODE_FAULTS


@dataclass(frozen=True)
class RunFacts:
    launch: LaunchRecord = field(default_factory=LaunchRecord)
    summary: RunSummary | None = None
    node_count: int = 0


def run_families(facts: RunFacts, findings: Iterable[Finding], *, run: str, world_size: int) -> list[str]:
    own, user, tags = labels(run=run), labels(run=run, user=facts.launch.user), facts.launch.tags
    faults = Counter(node for finding in findings for node in blamed_nodes(finding, facts.node_count, world_size))
    samples: dict[RunMetric, list[tuple[Labels, float]]] = {
        RUN_INFO: [(user + tuple((label_of(name), text) for name, text in tags.items()), 1)],
        TAG_INFO: [(user + labels(tag=f"{name}={text}"), 1) for name, text in tags.items()],
        NODE_FAULTS: [(own + labels(node=node), count) for node, count in faults.most_common(MAX_BLAMED_NODES)],
    }
    if (summary := facts.summary) is not None:
        samples[ATTEMPTS] = [(own, summary.attempts)]
        samples[GOODPUT] = [] if summary.goodput_ratio is None else [(own, summary.goodput_ratio)]
        samples[LOST] = [(own + labels(cause=use), seconds) for use, seconds in summary.lost_seconds.items()]
    return [family(each.name, each.meaning, samples[each]) for each in RUN_METRICS if samples.get(each)]
