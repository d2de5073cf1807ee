"""The stack request that is under way, and what the last one found."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from rankwatch.schema.stack_request import RankSnapshot, StackAnswer, StackGroup, StackRequest, Stacks, merged

ANSWER_SECONDS = 8.0  # An agent needs 3 at most, unless its node is overloaded.


@dataclass(frozen=True)
class HangSuspicion:
    reached: int  # Stands for how far the job has got. One that has moved since is asked again.
    ask_devices: bool  # Not where a rank is merely stopped, since its peers may be at work.


class StackRequests:
    def __init__(self) -> None:
        self.current: StackRequest | None = None
        self.stacks: tuple[StackGroup, ...] = ()
        self.snapshots: dict[int, RankSnapshot] = {}  # By rank. Empty unless they are of the present hang.
        self._hang: HangSuspicion | None = None
        self._asked_at = 0.0
        self._awaited: set[str] = set()
        self._answers: list[StackAnswer] = []

    @property
    def is_hang_pending(self) -> bool:
        return self._hang is not None and self.current is not None and not self.snapshots

    def ask(self, agents: Iterable[str], now: float) -> None:
        """Join the stack request that is under way, or start one."""
        if self.current is None:
            self.current = StackRequest(repr(now), hung=self._hang is not None and self._hang.ask_devices)
            self._asked_at, self._awaited, self._answers = now, set(agents), []

    def track_hang(self, suspicion: HangSuspicion | None, agents: Callable[[], Iterable[str]], now: float) -> None:
        if suspicion != self._hang:
            self._hang, self.snapshots = suspicion, {}
            if suspicion is not None:
                self.current = None
                self.ask(agents(), now)

    def last_stacks(self, world_size: int) -> Stacks:
        seen = {rank for group in self.stacks for rank in group.ranks}
        return Stacks(self.stacks, tuple(rank for rank in range(world_size) if rank not in seen))

    def wanted_of(self, agent: str) -> StackRequest | None:
        return self.current if agent in self._awaited else None

    def take(self, agent: str, answer: StackAnswer) -> None:
        if self.current is not None and answer.id == self.current.id and agent in self._awaited:
            self._awaited.remove(agent)
            self._answers.append(answer)

    def advance(self, now: float) -> None:
        if self.current is None or (self._awaited and now - self._asked_at < ANSWER_SECONDS):
            return
        self.stacks = merged(group for answer in self._answers for group in answer.stacks)
        if self._hang is not None:
            self.snapshots = {rank: seen for answer in self._answers for rank, seen in answer.sightings.items()}
        self.current, self._awaited, self._answers = None, set(), []
