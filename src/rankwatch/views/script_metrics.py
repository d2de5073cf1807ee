"""Keeps the metrics that the ranks have registered with prometheus_client, and renders them for `/metrics`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from heapq import heappop, heappush

from rankwatch.base.text import SayOnce
from rankwatch.schema.figures import MAX_JOB_SERIES
from rankwatch.schema.rank import MAX_RANKS
from rankwatch.schema.script_metrics import OWN_LABELS, SUFFIXES, Family, RankMetrics
from rankwatch.state.job import Job
from rankwatch.state.rank_record import RankRecord
from rankwatch.views.exposition import label_text, labels


@dataclass(frozen=True, slots=True)
class _Kept:
    record: RankRecord  # Of the process that sent them.
    labels: str
    families: tuple[Family, ...]
    series: int


class ScriptMetrics:
    """Each rank's latest metrics. Past `MAX_JOB_SERIES`, those of the highest ranks are dropped."""

    def __init__(self, job: Job, run: str, say: Callable[[str], None]) -> None:
        self._job, self._run, self._say_once = job, run, SayOnce(say)
        self._attempt = job.attempt
        self._kept: dict[int, _Kept] = {}
        self._highest: list[int] = []  # A heap of the kept ranks, negated.
        self._series, self._first_refused = 0, MAX_RANKS
        self._text: bytes | None = None

    def take(self, agent: str, reported: Iterable[RankMetrics]) -> None:
        self._follow_attempt()
        for each in reported:
            record = self._job.ranks.get(each.rank)
            if record is None or record.process[:2] != (agent, each.pid) or each.rank >= self._first_refused:
                continue
            if (old := self._kept.get(each.rank)) is None:
                heappush(self._highest, -each.rank)
            is_known = old is not None and old.record is record
            own = (
                old.labels if old and is_known else label_text(labels(run=self._run, node=record.node, rank=each.rank))
            )
            new = _Kept(record, own, each.families, sum(family.lines.count("\n") for family in each.families))
            self._kept[each.rank], self._text = new, None
            self._series += new.series - (old.series if old else 0)
        while self._series > MAX_JOB_SERIES:
            self._first_refused = -heappop(self._highest)
            self._series -= self._kept.pop(self._first_refused).series
            problem = f"the script's own metrics are over the limit of {MAX_JOB_SERIES:,} series for the job"
            self._say_once("limit", f"{problem}. /metrics has only those of the lowest ranks.")

    def render(self) -> bytes:
        self._follow_attempt()
        if self._text is None:
            self._text = "".join(self._parts()).encode()
        return self._text

    def _follow_attempt(self) -> None:
        """After a restart, drop the series of the processes that are gone."""
        if self._job.attempt is not self._attempt:
            kept = {rank: each for rank, each in self._kept.items() if self._job.ranks.get(rank) is each.record}
            self._attempt, self._first_refused, self._text = self._job.attempt, MAX_RANKS, None
            self._kept, self._highest = kept, sorted(-rank for rank in kept)
            self._series = sum(each.series for each in kept.values())

    def _parts(self) -> Iterable[str]:
        """Each metric's heading and lines. One scrape can't give a name two types, so the lowest rank's stands."""
        parts: dict[tuple[str, str], list[str]] = {}
        taken: set[str] = set()
        for rank in sorted(self._kept):
            kept = self._kept[rank]
            for family in kept.families:
                if (lines := parts.get((family.name, family.kind))) is None:
                    names = {family.name, *(family.name + suffix for suffix in SUFFIXES.get(family.kind, ()))}
                    if not taken.isdisjoint(names):
                        problem = f"rank {rank}'s {family.kind} {family.name} has the name of another metric"
                        self._say_once("clash", f"{problem} of the script, so /metrics leaves it out.")
                        continue
                    taken |= names
                    name = family.name + "_total" * (family.kind == "counter")
                    heading = f"# HELP {name} {family.meaning}\n# TYPE {name} {family.kind}\n"
                    lines = parts[family.name, family.kind] = [heading]
                lines.append(family.lines.replace(OWN_LABELS, kept.labels))
        return (text for lines in parts.values() for text in lines)
