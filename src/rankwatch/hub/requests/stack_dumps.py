"""Asks for every rank's stacks: when the job looks hung, and when a user wants them."""

import asyncio

from rankwatch.detectors.liveness import hang
from rankwatch.schema.finding import Kind
from rankwatch.schema.requests import DumpStacks, NodeStacks
from rankwatch.schema.stack_request import Stacks, merged
from rankwatch.state.job import Job

ANSWER_SECONDS = 8.0  # An agent needs 5 at most, unless its node is overloaded.
POLL_SECONDS = 0.1
RAS_NODES = 3  # A query to NCCL's RAS reaches every rank, so only a few nodes ask. The first may be the stuck one.


class StackDumps:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._request_id = ""  # Of the latest request.
        self._collected_id = ""
        self._suspicion: hang.HangSuspicion | None = None
        self.of_hang: Stacks | None = None  # The latest stacks of the present hang.

    def follow_hang(self) -> bool:
        """Request stacks whenever the job looks hung at a new point, and pass the answers to the hang detector.

        Returns whether the detector must still wait for them.
        """
        job = self._job
        suspicion = None if Kind.HANG in job.settings.ignore else hang.suspicion(job)
        if suspicion != self._suspicion:
            self._suspicion, self.of_hang, job.attempt.snapshots, job.attempt.ras = suspicion, None, {}, None
            if suspicion is not None:
                job.broker.cancel(self._request_id)
                self._ask()
        if suspicion is None:
            return False
        if job.broker.is_pending(self._request_id):
            return not job.attempt.snapshots
        if self._collected_id != self._request_id:
            self._collected_id, answers = self._request_id, self._answers()
            snapshots = {rank: seen for answer in answers for rank, seen in answer.snapshots.items()}
            if snapshots and len(snapshots) >= len(job.attempt.snapshots):  # Some agents may have missed this request.
                job.attempt.snapshots, self.of_hang = snapshots, self._merged(answers)
                job.attempt.ras = next((answer.ras for answer in answers if answer.ras), job.attempt.ras)
        return False

    async def read(self) -> Stacks:
        """Every rank's stacks now. Calls that overlap share one request."""
        if not self._job.broker.is_pending(self._request_id):
            self._ask()
        while self._job.broker.is_pending(self._request_id):
            await asyncio.sleep(POLL_SECONDS)
        return self._merged(self._answers())

    def _ask(self) -> None:
        suspicion, last = self._suspicion, self._job.world_size - 1
        ras_ranks = {last * part // (RAS_NODES - 1) for part in range(RAS_NODES)} if suspicion else ()
        request = DumpStacks(hung=suspicion is not None and suspicion.ask_devices, ras_ranks=tuple(ras_ranks))
        self._request_id = self._job.broker.ask(self._job.heard_agents(), request, expires_seconds=ANSWER_SECONDS)

    def _answers(self) -> list[NodeStacks]:
        return [each for each in self._job.broker.answers(self._request_id).values() if isinstance(each, NodeStacks)]

    def _merged(self, answers: list[NodeStacks]) -> Stacks:
        stacks = merged(group for answer in answers for group in answer.stacks)
        seen = {rank for group in stacks for rank in group.ranks}
        return Stacks(stacks, tuple(rank for rank in range(self._job.world_size) if rank not in seen))
