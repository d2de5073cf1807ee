"""Works out from a launcher's lines which ranks it had started, and how often.

torchrun names the pid of every rank that it ends, but gives global ranks only in its closing table. From those two
follow the ranks of its node, including the one that never printed anything.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

from rankwatch.schema.logs import Closed, Event, Exited, Log

TRAINED_LINES = 5  # This many lines of progress show that training went on. Peers may print fewer as they die.


@dataclass(eq=False)
class Launch:
    """One start of a node's ranks, known from how it ended."""

    launcher: str
    end: Event
    events: list[Closed | Exited] = field(default_factory=list)
    first_rank: int | None = None
    host: str | None = None
    gave_up: bool = False  # It printed its closing table, so it didn't restart the ranks.
    number: int = 0  # How many launches of the same ranks came before it in the file.
    has_next: bool = False  # The same ranks are launched again later in the file.

    @property
    def stream(self) -> str:
        return self.end.writer.stream

    @cached_property
    def pids(self) -> set[int]:
        return {event.writer.pid for event in self.events if event.writer.pid is not None}

    @cached_property
    def size(self) -> int:
        """At least how many ranks it started. One that had finished leaves no line."""
        return max(len(self.pids), *((event.writer.local_rank or 0) + 1 for event in self.events))

    @property
    def ranks(self) -> range:
        return range(0) if self.first_rank is None else range(self.first_rank, self.first_rank + self.size)

    def pids_by_rank(self) -> dict[int, int]:
        """Ranks are started in order, so their pids rise. Empty if the known pids don't bear that out."""
        ordered = sorted(self.pids)
        known = {event.writer.local_rank: event.writer.pid for event in self.events}
        if len(ordered) != self.size or any(rank is not None and ordered[rank] != pid for rank, pid in known.items()):
            return {}
        return dict(zip(self.ranks, ordered, strict=False))


def launches_of(log: Log, *, is_only_log: bool) -> list[Launch]:
    """The launches that ended in this log, in order."""
    launches = _from_launcher_lines(log)
    launches += _add_closing_tables(log, launches)
    launches.sort(key=lambda launch: launch.end.order)
    _guess_first_ranks(log, launches, is_only_log)
    previous: dict[object, Launch] = {}
    for launch in launches:
        series = launch.launcher if launch.first_rank is None else launch.first_rank
        if (before := previous.get(series)) is not None:
            before.has_next, launch.number = True, before.number + 1
        previous[series] = launch
    return launches


def _from_launcher_lines(log: Log) -> list[Launch]:
    launches: list[Launch] = []
    ending: dict[str, Launch] = {}
    for event in log.events:
        if not isinstance(event, Closed | Exited) or event.launcher is None:
            continue
        launch = ending.get(event.launcher)
        if launch is None or (isinstance(event, Closed) and event.progress - launch.end.progress >= TRAINED_LINES):
            launches.append(launch := Launch(event.launcher, event, host=event.writer.host))
        launch.events.append(event)
        launch.end, ending[event.launcher] = event, launch
        if isinstance(event, Exited):
            del ending[event.launcher]
    return sorted(launches, key=lambda launch: launch.end.order)


def _add_closing_tables(log: Log, launches: list[Launch]) -> list[Launch]:
    """Adds each table's entries to their launch. Returns new launches for the tables whose other lines are missing."""
    tables: list[dict[int, Exited]] = []
    latest: dict[tuple[str, int], dict[int, Exited]] = {}
    for event in log.events:
        writer = event.writer
        if isinstance(event, Exited) and writer.rank is not None and writer.local_rank is not None:
            key = writer.stream, writer.rank - writer.local_rank
            table = latest.get(key)
            if table is None or writer.rank in table or event.progress - _last(table).progress >= TRAINED_LINES:
                tables.append(table := {})
            table[writer.rank], latest[key] = event, table
    # A table follows the launcher's last line, which names one of its pids. In containers, pids repeat.
    ended: dict[tuple[str, int | None], Launch] = {}
    waiting, new = launches[::-1], []
    for table in tables:
        first = next(iter(table.values()))
        while waiting and waiting[-1].end.order < _last(table).order:
            ended[waiting[-1].stream, waiting[-1].end.writer.pid] = waiting[-1]
            waiting.pop()
        keys = [own for entry in table.values() if (own := (entry.writer.stream, entry.writer.pid)) in ended]
        launch = ended.pop(keys[0]) if keys else Launch(f"{first.writer.stream} {first.order}", first)
        new += [] if keys else [launch]
        launch.events += table.values()
        launch.first_rank = max((first.writer.rank or 0) - (first.writer.local_rank or 0), 0)
        launch.host, launch.gave_up = first.writer.host, True
    return new


def _last(table: dict[int, Exited]) -> Exited:
    return next(reversed(table.values()))


def _guess_first_ranks(log: Log, launches: list[Launch], is_only_log: bool) -> None:
    """Finds the first rank of each launch that has no closing table."""
    stated = {launch.launcher: launch for launch in launches if launch.first_rank is not None}
    launchers = Counter(stream for stream, _ in {(launch.stream, launch.launcher) for launch in launches})
    lowest: dict[str, int] = {}
    for writer in log.writers:
        if writer.rank is not None:
            rank = writer.rank - (writer.local_rank or 0)
            lowest[writer.stream] = max(min(lowest.get(writer.stream, rank), rank), 0)
    for launch in launches:
        if launch.first_rank is not None:
            continue
        if (later := stated.get(launch.launcher)) is not None:
            launch.first_rank, launch.host = later.first_rank, later.host
        elif launchers[launch.stream] > 1 and log.progress - launch.end.progress < TRAINED_LINES:
            continue  # Several nodes write to this file, with no labels.
        elif launch.stream in lowest:
            launch.first_rank = lowest[launch.stream] // launch.size * launch.size
        elif is_only_log and len(launchers) == 1:
            launch.first_rank = 0
