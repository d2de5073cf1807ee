"""Keeps track of the optimizers that are being stepped, and notices when what they train has changed."""

from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary, ref

from rankwatch.probe.checks.weights import parameters_of

MAX_OWNERS = 64  # Optimizers or models whose parameters are looked at. Some scripts have an optimizer per parameter.
IN_USE_STEPS = 32  # A second optimizer is in use for this many steps after its last call.
# Looking at every parameter costs more in a larger model, so it may take only this share of the time. A small model
# is looked at in every round, and one of 5,000 tensors every few seconds.
SURVEY_SHARE = 0.0003
MAX_CREDIT_SECONDS = 0.01  # How much unused time may be saved up.
MAX_DEBT_SECONDS = 0.25  # How much may be spent in advance, to confirm a suspicion without waiting minutes.

_REQUIRES_GRAD = attrgetter("requires_grad")


class Optimizers:
    def __init__(self) -> None:
        self._called_at: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._main: ref[Any] | None = None
        self._credit_seconds, self._credited_at = MAX_CREDIT_SECONDS, 0.0
        self._signature = 0

    def __contains__(self, optimizer: Any) -> bool:
        return optimizer in self._called_at

    def see(self, optimizer: Any, step: int) -> bool:
        """Note a call of an optimizer's `step`. Returns whether it is the first."""
        is_new = optimizer not in self._called_at
        if is_new and len(self._called_at) >= MAX_OWNERS:
            return False
        self._called_at[optimizer] = step
        return is_new

    def see_main(self, optimizer: Any, step: int) -> None:
        """The main optimizer's calls aren't passed to `see`, since it is in use for as long as steps end."""
        self._main, self._called_at[optimizer] = ref(optimizer), step

    def known(self) -> list[Any]:
        return list(self._called_at)

    def in_use(self, step: int) -> list[Any]:
        """The main one comes first."""
        main = self._main() if self._main else None
        others = [each for each, at in self._called_at.items() if each is not main and step - at <= IN_USE_STEPS]
        return others if main is None else [main, *others]

    def can_afford_survey(self, at: float, *, is_urgent: bool) -> bool:
        self._credit_seconds = min(self._credit_seconds + SURVEY_SHARE * (at - self._credited_at), MAX_CREDIT_SECONDS)
        self._credited_at = at
        return self._credit_seconds > (-MAX_DEBT_SECONDS if is_urgent else 0)

    def charge(self, seconds: float) -> None:
        self._credit_seconds -= seconds

    def have_changed(self, owners: list[Any], version: int) -> bool:
        """Whether modules were built, or parameters added, frozen, unfrozen or left unused, since the last call."""
        parts: list[object] = [version]
        for owner in owners:
            parameters = parameters_of(owner)
            without_gradient = sum(each.grad is None for each in parameters)
            parts += [tuple(map(id, parameters)), bytes(map(_REQUIRES_GRAD, parameters)), without_gradient]
        before, self._signature = self._signature, hash(tuple(parts))
        return self._signature != before
