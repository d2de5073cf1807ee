"""Tells whether the ranks' new learning rates and checks plainly agree. Anything else is for the hub to judge."""

import math
from collections.abc import Iterator, Sequence

from rankwatch.agent.ranks.rank_view import RankView
from rankwatch.schema.checks import Shard, Topic
from rankwatch.schema.slot import Column

MAX_KEPT = 2048  # Values that wait for the other ranks' values. It is many looks' worth.

Fact = tuple[tuple[object, ...], object]  # What it is about, and a value that must be equal wherever that is the same.


class AgreementWatch:
    def __init__(self) -> None:
        self._first: dict[tuple[object, ...], object] = {}  # The first value of each fact, oldest first.
        self._read: dict[int, tuple[float, int]] = {}  # By rank: its last step and its number of checks.

    def is_in_doubt(self, views: Sequence[RankView]) -> bool:
        """Whether anything that the ranks have written since the last call needs the hub."""
        if len(views) == 1:
            return False
        in_doubt = False
        for view in views:
            for subject, value in self._new_facts(view):
                in_doubt |= value is None or self._first.setdefault(subject, value) != value
        if len(self._first) > 2 * MAX_KEPT:
            self._first = dict(list(self._first.items())[-MAX_KEPT:])
        return in_doubt

    def _new_facts(self, view: RankView) -> Iterator[Fact]:
        """A value of None stands for a check that only the hub can judge."""
        rank, backlog = view.info.rank.rank, view.slot.backlog
        last_step, read = self._read.get(rank, (0.0, 0))
        checks, read = view.checks.after(read)
        self._read[rank] = backlog[-1].totals[Column.STEP] if backlog else last_step, read
        for record in reversed(backlog):
            if (step := record.totals[Column.STEP]) <= last_step:
                break
            yield ("rates", step), tuple(filter(math.isfinite, record.rates))
        for check in checks:
            if check.topic is Topic.BATCH:
                yield ("holder", check.step, check.key), rank
                yield ("seed", check.step), check.values[Shard.SEED]
            elif check.topic is not Topic.AVERAGED:
                is_shared = check.topic in (Topic.WEIGHT, Topic.COUNTS)
                yield (check.topic, check.step, check.group, check.key), check.values if is_shared else None
