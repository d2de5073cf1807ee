"""The guard around every hook: the one place where the probe swallows an exception."""

import functools
import signal
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

T = TypeVar("T")
RAISED = object()  # The result of a call that raised.


class Hook:
    """A named hook, which its first fault turns off."""

    def __init__(self, name: str, on_fault: Callable[[str, Exception], None]) -> None:
        self.name = name
        self.on = True
        self.broken = False
        self._on_fault = on_fault

    def fail(self, error: Exception) -> None:
        """An exception from a signal handler is the script's, though it surfaced in the probe."""
        if is_in_handler(traceback.walk_tb(error.__traceback__), signal.valid_signals()):
            raise error
        self.on = False
        if not self.broken:
            self.broken = True
            self._on_fault(self.name, error)

    def guarded(self, function: Callable[..., T]) -> Callable[..., T | None]:
        """The function, made unable to raise and invisible to `torch.compile`."""

        def call(*args: Any) -> T | None:
            if is_dynamo_compiling() or not self.on:
                return None
            try:
                return function(*args)
            except Exception as error:
                self.fail(error)
                return None

        return call

    def bracket(
        self,
        owner: object,
        name: str,
        before: Callable[[tuple[Any, ...], dict[str, Any]], T | None],
        after: Callable[[T, Any], None] | None = None,
        disguise: Callable[[Any, Any], object] | None = None,
    ) -> None:
        """Wrap `owner.name`. Unless `before` returns None, `after` gets what it returned and the call's result.

        `disguise` makes what is put in place from the wrapper and the original, where torch would notice a function.
        """
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not self.on:
                return original(*args, **kwargs)
            try:
                token = before(args, kwargs)
            except Exception as error:
                self.fail(error)
                token = None
            if token is None or after is None:
                return original(*args, **kwargs)
            result = RAISED
            try:
                result = original(*args, **kwargs)
                return result
            finally:
                try:
                    after(token, result)
                except Exception as error:
                    self.fail(error)

        setattr(owner, name, disguise(wrapper, original) if disguise else wrapper)


def is_in_handler(walk: Iterable[tuple[FrameType, int]], signals: Iterable[int]) -> bool:
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signals}
    return any(frame.f_code in handlers for frame, _ in walk)
