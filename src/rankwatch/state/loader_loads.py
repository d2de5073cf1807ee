"""How busy the ranks' loaders are, from stack samples that the hub asks for when a rank seems slow in `data`."""

from dataclasses import dataclass, field

from rankwatch.schema.requests import SampleStacks, StackSamples
from rankwatch.state.broker import Broker
from rankwatch.state.rank_record import RankRecord

# Loaders that are both busy for this share of the time are equally slow. The one that is ahead still rests whenever its
# queue is full, which with jitter is for up to a fifth of the time.
BUSY_RATIO = 0.7
IDLE_RATIO = 0.35  # Under this, one round of samples is enough to tell that they differ.
ROUND_SECONDS, MAX_SECONDS, MAX_ROUNDS = 2, 60, 3  # A round covers at least two steps, and is longer than the last.
LATE_SECONDS = 20.0  # How long an answer may take after its round.
# Equal loaders are taken to stay so for this long, while step time is within this factor of what it was.
EQUAL_SECONDS, SAME_PACE = 120.0, 1.2
UNEQUAL_SECONDS = 20.0  # And unequal ones this long, while the same rank waits most.


@dataclass
class _Survey:
    """The samples of a rank that waits for data and of a peer that doesn't."""

    records: tuple[RankRecord, RankRecord]
    step_seconds: float
    requests: list[str] = field(default_factory=list)
    rounds: int = 0
    busy: tuple[list[float], list[float]] = field(default_factory=lambda: ([], []))
    looked_at: float = 0.0
    ended_at: float | None = None


def has_workers(record: RankRecord) -> bool:
    return bool(record.report.workers and record.report.workers.memory_bytes)


class LoaderLoads:
    def __init__(self) -> None:
        self.were_equal = False  # The last answer, however old.
        self._survey: _Survey | None = None

    def are_equal(self, broker: Broker, now: float, slow: RankRecord, peer: RankRecord, pace: float) -> bool | None:
        """Whether both ranks' loaders work nearly all the time. None until their samples are in, so call it again.

        `pace` is the step time. If the samples don't tell, the answer is False.
        """
        survey = self._survey
        if survey is None or self._is_stale(survey, now, slow, pace):
            survey = self._survey = _Survey((slow, peer), pace)
        survey.looked_at = now
        if survey.ended_at is None and not any(map(broker.is_pending, survey.requests)):
            _take(broker, survey)
            if (answer := _answer(survey)) is None:
                _ask(broker, survey)
            else:
                survey.ended_at, survey.step_seconds, self.were_equal = now, pace, answer
        return None if survey.ended_at is None else self.were_equal

    def _is_stale(self, survey: _Survey, now: float, slow: RankRecord, pace: float) -> bool:
        if survey.ended_at is None:  # The suspicion passed before the samples were in.
            return now - survey.looked_at > LATE_SECONDS
        if not self.were_equal:
            return now - survey.ended_at > UNEQUAL_SECONDS or (slow is not survey.records[0] and all(survey.busy))
        is_same_pace = survey.step_seconds / SAME_PACE <= pace <= survey.step_seconds * SAME_PACE
        return now - survey.ended_at > EQUAL_SECONDS or not is_same_pace


def _ask(broker: Broker, survey: _Survey) -> None:
    seconds = min(max(ROUND_SECONDS, round(2 * survey.step_seconds)) * (survey.rounds + 1), MAX_SECONDS)
    survey.rounds += 1
    survey.requests = [
        broker.ask([each.agent], SampleStacks(rank=each.rank, seconds=seconds), expires_seconds=seconds + LATE_SECONDS)
        for each in survey.records
    ]


def _take(broker: Broker, survey: _Survey) -> None:
    answers = [next(iter(broker.answers(request).values()), None) for request in survey.requests]
    for answer, busy in zip(answers, survey.busy, strict=False):
        if isinstance(answer, StackSamples) and answer.loader_busy_ratio is not None:
            busy.append(answer.loader_busy_ratio)


def _answer(survey: _Survey) -> bool | None:
    """Whether the loaders are equally busy, or None if it takes another round to tell."""
    if not all(survey.busy):  # py-spy can fail on a worker that is just starting, so it gets a second try.
        tries = 2 if has_workers(survey.records[1]) else 1
        return False if survey.rounds >= tries else None
    least = min(sum(busy) / len(busy) for busy in survey.busy)
    if least >= BUSY_RATIO:
        return True
    return False if least < IDLE_RATIO or survey.rounds >= MAX_ROUNDS else None
