"""Sorts the events of console logs into jobs and attempts, and gives each the global rank that it is about."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from rankwatch.base.text import name_ranks
from rankwatch.detectors.postmortem.launches import TRAINED_LINES, Launch, launches_of
from rankwatch.schema.logs import DEFAULT_GROUP, Event, Exited, Log, Raised, Stopped, Waited, Writer
from rankwatch.schema.rank import MAX_RANKS

MAX_ATTEMPTS = 10  # Of a job that restarts in a loop, the first attempt and this many last ones are judged.


@dataclass
class Attempt:
    """One start of a job's ranks, on all its nodes."""

    number: int  # From 0.
    logs: dict[str, Log]
    heard: set[int]  # The ranks whose output would be in these logs.
    world_size: int  # A lower bound, unless a log states it.
    processes: dict[int, Writer]  # Each rank's host and pid, where known.
    events: list[Event] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)
    was_restarted: bool = False
    is_whole: bool = True  # None of its events was left out, so a rank's silence is evidence.
    ends: dict[str, Event] = field(default_factory=dict)  # Where it ends in each stream, if a launcher says so.

    def progress_after(self, event: Event) -> int:
        """How many lines of training progress follow an event, before the attempt's end."""
        end = self.ends.get(event.writer.stream)
        last = end.progress if end is not None and end.file == event.file else self.logs[event.file].progress
        return max(last - event.progress, 0)

    def unheard(self) -> list[int]:
        return [rank for rank in range(self.world_size) if rank not in self.heard]

    def locate(self, ranks: tuple[int, ...]) -> str:
        """Names ranks and where they ran, as in `rank 3 (node-1, pid 4121)`."""
        known = [self.processes[rank] for rank in ranks if rank in self.processes]
        hosts = self.hosts(ranks)
        parts = [hosts[0]] if len(hosts) == 1 and len(known) == len(ranks) else []
        parts += [f"pid {known[0].pid}"] if len(ranks) == 1 and known and known[0].pid else []
        return name_ranks(ranks) + (f" ({', '.join(parts)})" if parts else "")

    def hosts(self, ranks: Sequence[int]) -> tuple[str, ...]:
        return tuple(sorted({host for rank in ranks if (known := self.processes.get(rank)) and (host := known.host)}))


def split_jobs(logs: Sequence[Log]) -> list[list[Log]]:
    """The logs of each job. All are of one job, unless Slurm's ids differ or two files start the same ranks."""
    jobs: dict[str, list[Log]] = {}
    for log in logs:
        jobs.setdefault(log.job, []).append(log)
    pids: dict[int, dict[str, set[int | None]]] = {}  # By a node's first rank, and by job.
    folders: dict[int, set[str]] = {}
    for log in logs:
        for event in log.events:
            rank, local_rank = event.writer.rank, event.writer.local_rank
            if rank is None or local_rank is None:
                continue
            if isinstance(event, Exited):
                pids.setdefault(rank - local_rank, {}).setdefault(log.job, set()).add(event.writer.pid)
            elif log.attempt is not None:
                folders.setdefault(rank - local_rank, set()).add(log.job)
    are_several = (
        sum(log.is_named_by_slurm for log, *_ in jobs.values()) > 1
        or any(not set.intersection(*by_job.values()) for by_job in pids.values())
        or any(len(names) > 1 for names in folders.values())
    )
    return list(jobs.values()) if are_several else [list(logs)]


def attempts_of(logs: Sequence[Log]) -> list[Attempt]:
    """The attempts in which anything happened, in order."""
    is_only_log = len({log.job for log in logs}) == 1
    launches = {log.file: launches_of(log, is_only_log=is_only_log) for log in logs}
    names = _RankNames(logs, [launch for each in launches.values() for launch in each])
    attempts: dict[int, Attempt] = {}
    by_file = {log.file: log for log in logs}

    def attempt(number: int) -> Attempt:
        if number not in attempts:
            attempts[number] = Attempt(number, by_file, names.heard, names.world_size, {})
        return attempts[number]

    for log in logs:
        for number, event in _numbered(log, launches[log.file], names):
            attempt(number).events.append(event)
        for launch in launches[log.file]:
            own = attempt(launch.number)
            own.launches.append(launch)
            own.ends[launch.stream] = launch.end
            own.was_restarted |= not launch.gave_up and log.progress - launch.end.progress >= TRAINED_LINES
    last = max([*attempts, *(log.attempt or 0 for log in logs)])
    for each in attempts.values():
        gave_up = any(launch.gave_up for launch in each.launches)
        each.was_restarted = each.number < last or (each.was_restarted and not gave_up)
    for log in logs:
        if log.whole_from:
            ends = [launch for launch in launches[log.file] if launch.end.order >= log.whole_from]
            first_whole = min((launch.number + 1 for launch in ends), default=last + 1)
            for each in attempts.values():
                each.is_whole &= each.number >= first_whole
    numbers = sorted(number for number, each in attempts.items() if each.is_whole) or sorted(attempts)
    chosen = [attempts[number] for number in sorted({*numbers[:1], *numbers[-MAX_ATTEMPTS:]})]
    for each in chosen:
        names.find_processes(each)
    return chosen


class _RankNames:
    """Turns local ranks, Slurm's tasks and Ray's pids into global ranks."""

    def __init__(self, logs: Sequence[Log], launches: list[Launch]) -> None:
        writers = sorted({writer for log in logs for writer in log.writers}, key=repr)
        events = [event for log in logs for event in log.events]
        self._first_ranks = {each.stream: each.first_rank for each in launches if each.first_rank is not None}
        self._pids: dict[tuple[str | None, int], int] = {}
        self._hosts: dict[int, Writer] = {}
        for writer in writers:
            if writer.rank is not None and writer.local_rank is not None and writer.rank >= writer.local_rank:
                self._first_ranks.setdefault(writer.stream, writer.rank - writer.local_rank)
            if writer.rank is not None and writer.pid is not None:
                self._pids[writer.host, writer.pid] = self._pids[None, writer.pid] = writer.rank
        # A label counts only if errors have it too, since a script's own `100: loss 2.1` looks the same.
        local_streams = {event.writer.stream for event in events if event.writer.local_rank is not None}
        if not any(self._first_ranks.values()) and len(local_streams - set(self._first_ranks)) == 1:
            self._first_ranks = dict.fromkeys(local_streams, 0) | self._first_ranks
        self._local_streams = local_streams | {log.job for log in logs if log.attempt is not None}
        has_launcher = (
            any(log.has_torchrun for log in logs)
            or bool(launches or local_streams)
            or any(isinstance(event, Stopped) and not event.by_scheduler for event in events)
        )
        agree = all(writer.rank in (None, writer.task) for writer in writers if writer.task is not None)
        self._tasks_are_ranks = agree and not has_launcher and any(event.writer.task is not None for event in events)
        self._labels_count = any(event.writer.task is not None and not isinstance(event, Exited) for event in events)
        self._group_ranks_are_global = all(
            event.group in (None, DEFAULT_GROUP) and event.writer.rank in (None, event.group_rank)
            for event in events
            if isinstance(event, Waited) and event.group_rank is not None
        )
        self.heard = {rank for launch in launches for rank in launch.ranks}
        for writer in writers:
            if (rank := self.rank_of(writer if self._labels_count else writer._replace(task=None))) is not None:
                self.heard.add(rank)
                self._hosts |= {rank: writer} if writer.host or writer.pid else {}
        self.heard |= {rank for event in events if (rank := self.named(event).writer.rank) is not None}
        self.world_size = max(max(self.heard, default=-1) + 1, *(log.world_size for log in logs))

    def rank_of(self, writer: Writer) -> int | None:
        if writer.rank is not None:
            return writer.rank
        if writer.local_rank is not None:
            first = self._first_ranks.get(writer.stream) if writer.stream in self._local_streams else None
            return None if first is None else min(first + writer.local_rank, MAX_RANKS - 1)
        if writer.pid is not None and not (writer.task is not None and self._tasks_are_ranks):
            return self._pids.get((writer.host, writer.pid), self._pids.get((None, writer.pid)))
        return writer.task if self._tasks_are_ranks else None

    def named(self, event: Event) -> Event:
        rank = self.rank_of(event.writer)
        if rank is None and isinstance(event, Waited) and self._group_ranks_are_global:
            rank = event.group_rank
        return event if rank == event.writer.rank else replace(event, writer=event.writer._replace(rank=rank))

    def find_processes(self, attempt: Attempt) -> None:
        found = attempt.processes
        found |= self._hosts
        for launch in attempt.launches:
            # Nodes have equal numbers of ranks. If this one seems to have fewer, one of its ranks had finished.
            pids = {} if attempt.world_size % launch.size else launch.pids_by_rank()
            found |= {rank: Writer(launch.stream, rank, host=launch.host, pid=pids.get(rank)) for rank in launch.ranks}
        for event in attempt.events:
            if isinstance(event, Exited) and (rank := event.writer.rank) is not None:
                before = found.get(rank, event.writer)
                found[rank] = event.writer._replace(host=event.writer.host or before.host)


def _numbered(log: Log, launches: list[Launch], names: _RankNames) -> Iterator[tuple[int, Event]]:
    """Each event with its attempt's number. Nodes restart one after another, so each is counted by itself."""
    launch_of = {id(event): launch for launch in launches for event in launch.events}
    series: dict[int, list[Launch]] = {}
    for launch in launches:
        if launch.first_rank is not None:
            series.setdefault(launch.first_rank, []).append(launch)
    first_ranks = sorted(series)
    for event in log.events:
        if (ended := launch_of.get(id(event))) is not None:
            local_rank, first = event.writer.local_rank, ended.first_rank
            rank = None if local_rank is None or first is None else first + local_rank
            yield ended.number, replace(event, writer=event.writer._replace(rank=rank))
            continue
        event = names.named(event)
        rank, own = event.writer.rank, launches
        if rank is not None and (index := bisect_right(first_ranks, rank)):
            own = series[first_ranks[index - 1]]
        before = bisect_right(own, event.order, key=lambda launch: launch.end.order)
        if log.attempt is not None or not before:
            yield log.attempt or 0, event
            continue
        last = own[before - 1]
        is_elsewhere = rank is not None and rank not in last.ranks
        is_quoted = isinstance(event, Raised) and event.is_quoted  # In the launcher's closing table.
        trained = event.progress - last.end.progress >= TRAINED_LINES and not is_elsewhere
        yield last.number + (not is_quoted and (last.has_next or trained)), event
