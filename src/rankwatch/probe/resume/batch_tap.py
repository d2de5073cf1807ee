"""Catches the batch that each step trains on, during the few steps in which that is wanted.

It is set on the loaders' iterators themselves and taken off again, so the other steps pay nothing.
"""

from collections.abc import Callable
from typing import Any
from weakref import WeakSet, ref

import torch

from rankwatch.probe.context import HookContext
from rankwatch.probe.guard import Hook

_INPUT_METHODS = ("see_wrapper", "see_model")  # Of `Inputs`. They get the model's input, whatever made it.


class BatchTap:
    def __init__(self, context: HookContext, hook: Hook) -> None:
        self._context = context
        self._iterators: WeakSet[Any] = WeakSet()
        self._hold_batch, self._hold_input = hook.guarded(self._keep_batch), hook.guarded(self._keep_input)
        self._is_on = False
        self._batch: Any = None
        self._source: ref[Any] | None = None

    def add(self, iterator: Any) -> None:
        """Note an iterator that a `DataLoader` has returned."""
        if hasattr(type(iterator), "_next_data"):
            self._iterators.add(iterator)
            if self._is_on:
                self._attach(iterator)

    def turn_on(self) -> None:
        if not self._is_on:
            self._is_on, inputs = True, self._context.inputs
            for iterator in list(self._iterators):
                self._attach(iterator)
            for name in _INPUT_METHODS:
                setattr(inputs, name, self._watching(getattr(inputs, name)))

    def turn_off(self) -> None:
        if self._is_on:
            self._is_on, self._batch, self._source = False, None, None
            for iterator in list(self._iterators):
                vars(iterator).pop("_next_data", None)
            for name in _INPUT_METHODS:
                vars(self._context.inputs).pop(name, None)

    def take(self) -> tuple[Any, Any]:
        """The last batch since the previous call and the iterator that gave it. Either may be None."""
        batch, source, self._batch, self._source = self._batch, self._source, None, None
        return batch, source and source()

    def _attach(self, iterator: Any) -> None:
        # A strong reference would make a cycle, and the loader's workers would outlive the loop that used them.
        source, hold = ref(iterator), self._hold_batch

        def next_data() -> Any:
            alive: Any = source()
            batch = type(alive)._next_data(alive)
            hold(batch, source)
            return batch

        vars(iterator)["_next_data"] = next_data

    def _watching(self, method: Callable[..., None]) -> Callable[..., None]:
        def see(inputs: object, **keywords: object) -> None:
            self._hold_input(inputs)
            method(inputs, **keywords)

        return see

    def _keep_batch(self, batch: Any, source: "ref[Any]") -> None:
        if torch.is_grad_enabled() and not self._context.info.infers:
            self._batch, self._source = batch, source

    def _keep_input(self, inputs: Any) -> None:
        if self._source is None and torch.is_grad_enabled() and not self._context.info.infers:
            self._batch = inputs


def has_batches_left(iterator: Any) -> bool:
    """Whether an epoch is under way. A wrapper such as Accelerate's fetches one batch ahead, which errs towards no."""
    if iterator is None:
        return False
    try:
        return bool(iterator._num_yielded < len(iterator._index_sampler))
    except (TypeError, NotImplementedError):  # It has no length, and the script hasn't let go of it.
        return True
