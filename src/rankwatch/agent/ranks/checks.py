"""Reads the results of a rank's consistency checks from the ring buffer in its slot."""

from rankwatch.schema.checks import ENTRY, RING_CHECKS, CheckLive, Topic
from rankwatch.schema.report import Check, Nonfinite
from rankwatch.schema.slot import CHECKS_AT

_MARGIN = 128  # Skip this many of the oldest entries, since the rank may overwrite them while they are read.


class CheckReader:
    def __init__(self, live: "memoryview[float]") -> None:
        self._live = live
        self._read = self._delivered = 0

    def undelivered(self) -> tuple[Check, ...]:
        """The results that the hub has not acknowledged. They stay in the ring until then, so no copy is kept."""
        checks, self._read = self.after(self._delivered)
        return checks

    def after(self, count: int) -> tuple[tuple[Check, ...], int]:
        """The results that follow the first `count`, as far as the ring has them, and the count to ask with next."""
        written = int(self._live[CheckLive.WRITTEN])
        return tuple(map(self._check, range(max(count, written - RING_CHECKS + _MARGIN), written))), written

    @property
    def is_half_full(self) -> bool:
        return self._live[CheckLive.WRITTEN] - self._delivered > RING_CHECKS / 2

    def delivered(self) -> None:
        """Note that the hub has all that the last call of `undelivered` returned."""
        self._delivered = self._read

    def nonfinite(self) -> Nonfinite | None:
        """The step at which the rank found a NaN or an infinity, if it has."""
        live = self._live
        step = int(live[CheckLive.NONFINITE_STEP])
        return Nonfinite(step, bool(live[CheckLive.NONFINITE_LASTS]), bool(live[CheckLive.SCALED])) if step else None

    def _check(self, number: int) -> Check:
        fields = ENTRY.unpack_from(self._live, 8 * CHECKS_AT + number % RING_CHECKS * ENTRY.size)
        name = fields[-1].rstrip(b"\0").decode(errors="ignore")
        return Check(Topic(fields[0]), fields[1], fields[2], fields[3], fields[4:-1], name)
