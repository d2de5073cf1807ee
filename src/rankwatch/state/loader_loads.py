"""How busy the ranks' loaders are, from stack samples that the hub asks for when a rank seems slow in `data`."""

from dataclasses import dataclass, field
from statistics import fmean

from rankwatch.schema.phases import Phase
from rankwatch.schema.requests import SampleStacks, StackSamples
from rankwatch.state.broker import Broker
from rankwatch.state.rank_record import RankRecord

# Loaders that are both busy for this share of the time are equally slow. The one that is ahead still rests whenever its
# queue is full, which with jitter is for up to a fifth of the time.
BUSY_RATIO = 0.7
IDLE_RATIO = 0.4  # Under this, one round of samples is enough to tell that they differ. Otherwise it takes two.
ROUND_SECONDS, MAX_SECONDS, MAX_ROUNDS = 2, 60, 3  # A round covers at least two steps.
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
    peer_busy: list[float] = field(default_factory=list)  # In each round that found the slow rank's loader busy.
    looked_at: float = 0.0
    ended_at: float | None = None


def has_workers(record: RankRecord) -> bool:
    """Whether a rank has children or has had some. Loader workers may end with each epoch."""
    return bool((workers := record.report.workers) and (workers.memory_bytes or workers.cpu_seconds))


class LoaderLoads:
    def __init__(self) -> None:
        self.were_equal = False  # The last answer, however old.
        self._survey: _Survey | None = None

    def are_equal(self, broker: Broker, now: float, slow: RankRecord, peer: RankRecord, pace: float) -> bool | None:
        """Whether both ranks' loaders work nearly all the time. None until their samples are in, so call it again.

        `pace` is the step time. If the samples don't tell, the last answer stands, which at first is False.
        """
        survey = self._survey
        if any(record.report.leaving or not record.report.alive for record in (slow, peer)):  # It is too late to ask.
            return None if survey is not None and survey.ended_at is None else self.were_equal
        if not (has_workers(peer) or peer.info.loop.data_lines):  # Those lines may read a thread's queue.
            return False
        if survey is None or self._is_stale(survey, now, slow, pace):
            survey = self._survey = _Survey((slow, peer), pace)
        survey.looked_at = now
        if survey.ended_at is None and not any(map(broker.is_pending, survey.requests)):
            if (answer := self._judge_round(broker, survey) if survey.rounds else None) is None:
                _ask(broker, survey)
            else:
                survey.ended_at, survey.step_seconds, self.were_equal = now, pace, answer
        return None if survey.ended_at is None else self.were_equal

    def _is_stale(self, survey: _Survey, now: float, slow: RankRecord, pace: float) -> bool:
        if survey.ended_at is None:  # The suspicion may have passed before the samples were in.
            return now - survey.looked_at > LATE_SECONDS
        if not self.were_equal:
            return now - survey.ended_at > UNEQUAL_SECONDS or slow is not survey.records[0]
        is_same_pace = survey.step_seconds / SAME_PACE <= pace <= survey.step_seconds * SAME_PACE
        return now - survey.ended_at > EQUAL_SECONDS or not is_same_pace

    def _judge_round(self, broker: Broker, survey: _Survey) -> bool | None:
        """Whether the loaders are equally busy, or None if it takes another round to tell."""
        slow, peer = (_samples(broker, request) for request in survey.requests)
        if slow.loader_busy_ratio is None or peer.loader_busy_ratio is None:
            # py-spy can fail on a worker that is just starting, so that gets a second try.
            return self.were_equal if survey.rounds > has_workers(survey.records[1]) else None
        if slow.loader_busy_ratio >= BUSY_RATIO:
            survey.peer_busy.append(peer.loader_busy_ratio)
            busy = fmean(survey.peer_busy)
            if busy >= BUSY_RATIO or len(survey.peer_busy) > 1 or (busy < IDLE_RATIO and not self.were_equal):
                return busy >= BUSY_RATIO
        elif slow.loader_busy_ratio < sum(
            share for line, share in slow.shares if line.phase is Phase.DATA and not line.inner
        ):
            return False  # The rank's time in `data` isn't spent waiting for its loader.
        # An idle loader may only mean that the samples fell into an evaluation or a checkpoint.
        return self.were_equal if survey.rounds >= MAX_ROUNDS else None


def _ask(broker: Broker, survey: _Survey) -> None:
    seconds = min(max(ROUND_SECONDS + survey.rounds, round(2 * survey.step_seconds)), MAX_SECONDS)
    survey.rounds += 1
    survey.requests = [
        broker.ask([each.agent], SampleStacks(rank=each.rank, seconds=seconds), expires_seconds=seconds + LATE_SECONDS)
        for each in survey.records
    ]


def _samples(broker: Broker, request_id: str) -> StackSamples:
    answer = next(iter(broker.answers(request_id).values()), None)
    return answer if isinstance(answer, StackSamples) else StackSamples()
