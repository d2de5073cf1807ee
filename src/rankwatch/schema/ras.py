"""A report of NCCL's RAS subsystem, which says for every communicator who answers and how far each rank has got."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

MAX_RAS_BYTES = 64 << 20  # The JSON of 16,384 ranks with six communicators each.


@dataclass(frozen=True, kw_only=True)
class Member:
    """A rank of a communicator. The text form may give only its number, or only its process."""

    rank: int | None = None  # It counts within the communicator.
    job_rank: int | None = None  # Its number in a communicator of all ranks, which is the one that torch gives it.
    host: str | None = None
    pid: int | None = None
    gpu: int | None = None

    @property
    def key(self) -> tuple[object, ...]:
        """The same in every communicator, as far as the report allows."""
        return (self.host, self.pid, self.gpu) if self.pid is not None else (self.job_rank, self.rank)


@dataclass(frozen=True, kw_only=True)
class Tally:
    """The ranks of a communicator that have launched the same number of one kind of collective."""

    operation: str
    launched: int
    size: int
    members: tuple[Member, ...] = ()  # The text form lists only a minority.


@dataclass(frozen=True, kw_only=True)
class Communicator:
    hash: str
    tallies: tuple[Tally, ...] = ()
    unresponsive: tuple[Member, ...] = ()
    absent: tuple[Member, ...] = ()  # They answer, but have not made this communicator yet or have destroyed it.
    is_changing: bool = False  # Its ranks differ in whether they have made or ended it.
    errors: tuple[tuple[str, tuple[Member, ...]], ...] = ()

    def uneven(self) -> list[list[Tally]]:
        """The tallies of each operation whose counts differ, lowest first."""
        by_operation: dict[str, list[Tally]] = {}
        for tally in sorted(self.tallies, key=lambda tally: tally.launched):
            by_operation.setdefault(tally.operation, []).append(tally)
        return [tallies for tallies in by_operation.values() if len(tallies) > 1]


@dataclass(frozen=True, kw_only=True)
class RasReport:
    communicators: tuple[Communicator, ...] = ()  # The text form has only those with something wrong.
    unresponsive: tuple[Member, ...] = ()  # Processes that the text form lists apart from any communicator.
    unresponsive_count: int = 0  # At least this many, listed or not.
    has_dead: bool = False  # RAS has given up on a process, which it does after 60 seconds.
    is_complete: bool = False  # It has every rank's counts, as JSON does.
    is_cut_short: bool = False  # Its table flags a communicator, and the details are missing.
    timestamp: str = ""
    launched: int = 0  # The sum of all counts that it gives. It stays the same only if no collective is launched.

    def members(self) -> Iterator[Member]:
        yield from self.unresponsive
        for each in self.communicators:
            yield from (*each.unresponsive, *each.absent)
            for members in (*(tally.members for tally in each.tallies), *(members for _, members in each.errors)):
                yield from members

    def condensed(self) -> "RasReport":
        """Without the counts on which all ranks agree, which are most of a large job's report."""
        kept = (
            replace(each, tallies=tuple(tally for tallies in each.uneven() for tally in tallies))
            for each in self.communicators
        )
        odd = (each for each in kept if each.tallies or each.unresponsive or each.is_changing or each.errors)
        return replace(self, communicators=tuple(odd))
