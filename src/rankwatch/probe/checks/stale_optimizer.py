"""Finds an optimizer that steps parameters which the model no longer uses.

That takes two things, each of which is innocent alone. Some of a model's parameters get gradients and are in no
optimizer, as a backbone that is frozen by leaving it out is. And an optimizer holds parameters outside that model
which get no new gradients, as a head that isn't trained yet does. Their values then confirm it: a framework that
trains master copies changes the model's weights by other means.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import nn

from rankwatch.probe.checks.fingerprints import Fingerprint, can_measure, measure, spread
from rankwatch.probe.checks.outbox import Outbox
from rankwatch.probe.checks.parameter_index import Built, ParameterIndex
from rankwatch.probe.checks.symptoms import Symptoms
from rankwatch.probe.checks.weights import parameters_of
from rankwatch.schema.symptoms import Cause, Symptom

MIN_STEPS = 48  # Between the two looks. A part that is trained only now and then is trained within this many steps.
READ_PER_SET = 4  # Of each set of parameters, this many are read.
MAX_SETS = 8  # Of an optimizer's parameters, by the model that they are in.
MAX_NAME_LENGTH = 200  # The name is a part of the rank's description, which must fit in its slot.

_Key = tuple[str, int]  # "weight" or "gradient", and a parameter's id.


@dataclass
class _Suspicion:
    """It holds ids and fingerprints only, so that it keeps no parameter alive."""

    symptom: Symptom
    untrained: list[int]  # A few of the parameters that get gradients and are in no optimizer.
    # For each set of an optimizer's parameters that may be unused: its optimizer, its size, and what would change if
    # it weren't.
    unused: list[tuple[str, int, list[_Key]]]
    trainable: int  # How many parameters the optimizers train.
    has_gradients: bool  # Whether any of those has a gradient.
    values: dict[_Key, Fingerprint] = field(default_factory=dict)

    @property
    def subject(self) -> tuple[object, ...]:
        return self.untrained, self.unused


class StaleOptimizer:
    def __init__(self, outbox: Outbox, symptoms: Symptoms, built: Built) -> None:
        self._outbox, self._symptoms, self._built = outbox, symptoms, built
        self._first: _Suspicion | None = None
        self._confirmed: tuple[object, ...] | None = None
        self.lacks_model = False  # Nothing known has a gradient, so the model may be one that was copied or unpickled.

    def is_due(self, step: int) -> bool:
        """Whether a suspicion is waiting for its second look, and old enough for it."""
        return self._first is not None and step - self._first.symptom.since_step >= MIN_STEPS

    def look(self, step: int, stepped: Sequence[Any], known: Sequence[Any], parameter_index: ParameterIndex) -> None:
        """`stepped` are the optimizers in use, and `known` all that have ever made a step."""
        tensors: dict[_Key, Any] = {}
        suspicion = self._suspect(step, stepped, known, parameter_index, tensors)
        subject = suspicion.subject if suspicion else None
        first = self._first if self._first is not None and self._first.subject == subject else None
        if suspicion is None:
            self._first = self._confirmed = None
            self._symptoms.remove(Cause.STALE_OPTIMIZER)
        elif subject != self._confirmed and (first is None or self.is_due(step)):
            self._first = None if first else suspicion
            measure(self._outbox, list(tensors.values()), partial(self._take, suspicion, list(tensors), first))

    def _take(self, now: _Suspicion, keys: list[_Key], first: _Suspicion | None, values: list[Fingerprint]) -> None:
        now.values = dict(zip(keys, values, strict=True))
        if first is None:
            return
        same = {key for key, value in now.values.items() if first.values.get(key) == value}
        unused = [(name, size) for name, size, own in now.unused if same.issuperset(own)]
        stays_put = all(("weight", each) in same for each in now.untrained)
        # Gradients that never change are left over from an earlier phase, and the loss doesn't depend on those weights.
        is_used = not now.has_gradients or any(("gradient", each) not in same for each in now.untrained)
        if not (unused and stays_put and is_used):
            self._confirmed = None
            self._symptoms.remove(Cause.STALE_OPTIMIZER)
            return
        self._confirmed = now.subject
        is_partial = sum(size for _, size in unused) < now.trainable
        found = replace(first.symptom, found_step=now.symptom.since_step, optimizer=unused[0][0], is_partial=is_partial)
        self._symptoms.add(Cause.STALE_OPTIMIZER, found)

    def _suspect(
        self, step: int, stepped: Sequence[Any], known: Sequence[Any], index: ParameterIndex, tensors: dict[_Key, Any]
    ) -> _Suspicion | None:
        """What may be wrong, going by which parameters have gradients. The tensors to read are added to `tensors`."""
        held = {id(parameter) for optimizer in known for parameter in parameters_of(optimizer)}
        models = [list(nn.Module.parameters(root)) for root in self._built.roots()]
        orphans: dict[int, Any] = {}  # Parameters that get gradients and are in no optimizer, by id.
        in_use: set[int] = set()  # All parameters of the models that have orphans.
        for model in models:
            if own := {id(each): each for each in model if id(each) not in held and _has_gradient(each)}:
                orphans |= own
                in_use.update(map(id, model))
        trainable = [
            (type(optimizer).__name__, parameter)
            for optimizer in stepped
            for parameter in parameters_of(optimizer)
            if parameter.requires_grad or parameter.grad is not None
        ]
        has_gradients = any(parameter.grad is not None for _, parameter in trainable)
        self.lacks_model = bool(stepped) and not has_gradients and not orphans
        if not stepped or not (untrained := spread([p for p in orphans.values() if can_measure(p)], READ_PER_SET)):
            return None
        if has_gradients:
            sets = _sets_outside([pair for pair in trainable if id(pair[1]) not in in_use], models, orphans)
        else:
            sets = [(type(stepped[0]).__name__, [parameter for _, parameter in trainable])]
        unused = [(name, len(own), keys) for name, own in sets if (keys := _choose_tensors(own, tensors)) is not None]
        if not unused:
            return None
        for parameter in untrained:
            tensors["weight", id(parameter)] = parameter
            if can_measure(parameter.grad):
                tensors["gradient", id(parameter)] = parameter.grad
        example = next((each for each in reversed(orphans.values()) if each.dim() > 1), untrained[-1])
        symptom = Symptom(
            cause=Cause.STALE_OPTIMIZER,
            since_step=step,
            found_step=step,
            count=len(orphans),
            parameter=(index.name_of(example) or "")[-MAX_NAME_LENGTH:],
        )
        return _Suspicion(symptom, list(map(id, untrained)), unused, len(trainable), has_gradients)


def _has_gradient(parameter: Any) -> bool:
    return bool(parameter.requires_grad and parameter.is_leaf and parameter.grad is not None)


def _sets_outside(
    outside: list[tuple[str, Any]], models: list[list[Any]], orphans: dict[int, Any]
) -> list[tuple[str, list[Any]]]:
    """Of the optimizers' parameters outside the models with orphans, the sets that the orphans may have replaced."""
    model_of = {id(parameter): number for number, model in enumerate(models) for parameter in model}
    sets: dict[tuple[str, int | None, bool], list[Any]] = {}
    for name, parameter in outside:
        model = model_of.get(id(parameter))
        sets.setdefault((name, model, model is None and parameter.grad is None), []).append(parameter)
    replaced = [
        (name, own)
        for (name, model, _), own in sets.items()
        # A lone number may be a temperature that isn't used yet. A model that still exists must look like the orphans.
        if (any(each.numel() > 1 for each in own) if model is None else _inputs(list(orphans.values())) <= _inputs(own))
    ]
    return replaced[:MAX_SETS]


def _inputs(parameters: list[Any]) -> Counter[tuple[int, ...]]:
    """The parameters' shapes without their outputs, which is what a head keeps when its classes change."""
    return Counter(tuple(parameter.shape[1:]) for parameter in parameters)


def _choose_tensors(parameters: list[Any], tensors: dict[_Key, Any]) -> list[_Key] | None:
    """Add the tensors that would change if these parameters were being trained. None if they can't be read."""
    # Old gradients stay if the script clears only the new model's, and the optimizer then applies them again and again.
    chosen = {
        ("gradient", id(each)): each.grad
        for each in spread([p for p in parameters if p.grad is not None], READ_PER_SET)
    }
    if not all(map(can_measure, chosen.values())):
        return None
    chosen = chosen or {
        ("weight", id(each)): each for each in spread(list(filter(can_measure, parameters)), READ_PER_SET)
    }
    tensors |= chosen
    return list(chosen)
