"""The inquiry that is under way, and what the last one found."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from rankwatch.schema.inquiry import Answer, Inquiry, Sighting, StackGroup, Stacks, merged

ANSWER_SECONDS = 8.0  # An agent needs 3 at most, unless its node is overloaded.


@dataclass(frozen=True)
class Suspicion:
    reached: int  # Stands for how far the job has got. One that has moved since is asked again.
    ask_devices: bool  # Not where a rank is merely stopped, since its peers may be at work.


class Inquiries:
    def __init__(self) -> None:
        self.current: Inquiry | None = None
        self.stacks: tuple[StackGroup, ...] = ()
        self.sightings: dict[int, Sighting] = {}  # By rank. Empty unless they are of the present hang.
        self._hang: Suspicion | None = None
        self._asked_at = 0.0
        self._awaited: set[str] = set()
        self._answers: list[Answer] = []

    @property
    def is_hang_pending(self) -> bool:
        return self._hang is not None and self.current is not None and not self.sightings

    def ask(self, agents: Iterable[str], now: float) -> None:
        """Join the inquiry that is under way, or start one."""
        if self.current is None:
            self.current = Inquiry(repr(now), hung=self._hang is not None and self._hang.ask_devices)
            self._asked_at, self._awaited, self._answers = now, set(agents), []

    def track_hang(self, suspicion: Suspicion | None, agents: Callable[[], Iterable[str]], now: float) -> None:
        if suspicion != self._hang:
            self._hang, self.sightings = suspicion, {}
            if suspicion is not None:
                self.current = None
                self.ask(agents(), now)

    def last_stacks(self, world_size: int) -> Stacks:
        seen = {rank for group in self.stacks for rank in group.ranks}
        return Stacks(self.stacks, tuple(rank for rank in range(world_size) if rank not in seen))

    def wanted_of(self, agent: str) -> Inquiry | None:
        return self.current if agent in self._awaited else None

    def take(self, agent: str, answer: Answer) -> None:
        if self.current is not None and answer.id == self.current.id and agent in self._awaited:
            self._awaited.remove(agent)
            self._answers.append(answer)

    def advance(self, now: float) -> None:
        if self.current is None or (self._awaited and now - self._asked_at < ANSWER_SECONDS):
            return
        self.stacks = merged(group for answer in self._answers for group in answer.stacks)
        if self._hang is not None:
            self.sightings = {rank: seen for answer in self._answers for rank, seen in answer.sightings.items()}
        self.current, self._awaited, self._answers = None, set(), []
