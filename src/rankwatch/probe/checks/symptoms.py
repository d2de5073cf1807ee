"""Keeps the faults that this rank has found by itself in its description, from where they reach the hub."""

from collections.abc import Callable, Hashable

from rankwatch.schema.symptoms import Symptom

MAX_SYMPTOMS = 8  # A script may have an optimizer for each parameter, and the description must fit in its slot.


class Symptoms:
    def __init__(self, publish: Callable[[tuple[Symptom, ...]], object]) -> None:
        self._publish = publish
        self._present: dict[Hashable, Symptom] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._present

    def add(self, key: Hashable, symptom: Symptom) -> None:
        """Add a symptom, unless there is one under this key already."""
        if key not in self._present and len(self._present) < MAX_SYMPTOMS:
            self._present[key] = symptom
            self._publish(tuple(self._present.values()))

    def remove(self, key: Hashable) -> None:
        if self._present.pop(key, None) is not None:
            self._publish(tuple(self._present.values()))
