"""Reads the checks in one rank's slot. The ring is their backlog until the hub has them."""

from rankwatch.schema.checks import ENTRY, RING_CHECKS, CheckLive, Topic
from rankwatch.schema.report import Check, Nonfinite
from rankwatch.schema.slot import CHECKS_AT

_MARGIN = 128  # The oldest checks may be overwritten by a round while they are read.


class CheckReader:
    def __init__(self, live: "memoryview[float]") -> None:
        self._live = live
        self._read = self._delivered = 0

    def undelivered(self) -> tuple[Check, ...]:
        self._read = int(self._live[CheckLive.WRITTEN])
        return tuple(map(self._check, range(max(self._delivered, self._read - RING_CHECKS + _MARGIN), self._read)))

    def delivered(self) -> None:
        self._delivered = self._read

    def nonfinite(self) -> Nonfinite | None:
        live = self._live
        step = int(live[CheckLive.NONFINITE_STEP])
        return Nonfinite(step, bool(live[CheckLive.NONFINITE_LASTS]), bool(live[CheckLive.SCALED])) if step else None

    def _check(self, number: int) -> Check:
        fields = ENTRY.unpack_from(self._live, 8 * CHECKS_AT + number % RING_CHECKS * ENTRY.size)
        name = fields[-1].rstrip(b"\0").decode(errors="ignore")
        return Check(Topic(fields[0]), fields[1], fields[2], fields[3], fields[4:-1], name)
