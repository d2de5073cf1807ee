"""The guard around every hook. It catches a hook's exception and turns that hook off, so that training goes on."""

import functools
import signal
import traceback
from collections.abc import Callable, Iterable
from types import CodeType, FrameType
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

from rankwatch.probe import native

T = TypeVar("T")
RAISED = object()  # What `after` gets as the result, if the wrapped call raised.


class Hook(native.HookFields):
    """Guards the functions of one named hook. The first exception from any of them turns them all off."""

    def __init__(self, name: str, on_fault: Callable[[str, Exception], None]) -> None:
        self.name = name
        self.on = True
        self.broken = False
        self._on_fault = on_fault

    def fail(self, error: Exception) -> None:
        """Turn the hook off, and report its first fault.

        An exception from a signal handler is raised again. It is the script's own, and only passed through the probe.
        """
        if is_in_handler(traceback.walk_tb(error.__traceback__), signal.valid_signals()):
            raise error
        self.on = False
        if not self.broken:
            self.broken = True
            self._on_fault(self.name, error)

    def guarded(self, function: Callable[..., T]) -> Callable[..., T | None]:
        """Wrap a function so that it returns None if it raises, if the hook is off, or while Dynamo traces it."""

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
        """Replace `owner.name` with a wrapper that calls `before(args, kwargs)` first and `after(token, result)` last.

        `token` is what `before` returned. If that is None, `after` is skipped. Where a plain function would change
        what torch does, pass a `disguise`: `disguise(wrapper, original)` is then put in place of the wrapper.
        """
        original = getattr(owner, name)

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

        self.replace(owner, name, wrapper, disguise)

    def replace(
        self,
        owner: object,
        name: str,
        wrapper: Callable[..., Any],
        disguise: Callable[[Any, Any], object] | None = None,
    ) -> None:
        """Put a wrapper that guards itself in place of `owner.name`. That saves the calls that `bracket` makes.

        Like `bracket`'s, it must do nothing while Dynamo traces it or the hook is off, and pass its errors to `fail`.
        """
        original = getattr(owner, name)
        functools.update_wrapper(wrapper, original)
        setattr(owner, name, disguise(wrapper, original) if disguise else wrapper)


def without_brackets(function: Any) -> Any:
    """The function inside the wrappers that `bracket` has put around it."""
    while getattr(function, "__globals__", None) is globals():
        function = function.__wrapped__
    return function


def is_in_handler(walk: Iterable[tuple[FrameType, int]], signals: Iterable[int]) -> bool:
    """Whether any of these frames runs the Python handler of one of these signals."""
    handlers = set(map(handler_code, signals))
    return any(frame.f_code in handlers for frame, _ in walk)


def handler_code(number: int) -> CodeType | None:
    """The code of a signal's handler, which may be a function, a method, a `partial` or a callable object."""
    handler: Any = signal.getsignal(number)
    while isinstance(handler, functools.partial):
        handler = handler.func
    return (
        getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)
        if callable(handler)
        else None
    )
