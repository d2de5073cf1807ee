"""Stand-ins for torch's native callables, for where a plain Python wrapper would change what torch does."""

from collections.abc import Callable
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling


class SameOperator:
    """Replaces an operator's `_op`, and keeps the original's hash and equality.

    An operator hashes as its `_op`. With another hash it would be missing from every table built before `init()`,
    such as Inductor's lowerings, and compiled code would compute wrong results.
    """

    def __init__(self, wrapper: Callable[..., Any], original: Any) -> None:
        self._wrapper, self._original = wrapper, original
        if builtin := torch.jit._builtins._find_builtin(original):  # TorchScript knows it by identity.
            torch.jit._builtins._register_builtin(self, builtin)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(*args, **kwargs)

    def __hash__(self) -> int:
        return hash(self._original)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def unless_traced(wrapper: Callable[..., Any], original: Any) -> Callable[..., Any]:
    """Replaces a function, but is the original while Dynamo traces it."""

    @wraps(original)
    def choose(*args: Any, **kwargs: Any) -> Any:
        return (original if is_dynamo_compiling() else wrapper)(*args, **kwargs)

    return choose


class NativeOnly:
    """Replaces a virtual method of a C++ class, but leaves the original in place for Python subclasses.

    In a subclass, pybind would take the wrapper for an override, and the two would call each other without end.
    An instance of a Python subclass is recognised by its `__dict__`.
    """

    def __init__(self, wrapper: Callable[..., Any], original: Any) -> None:
        self._wrapper, self._original = wrapper, original

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self._original
        if is_dynamo_compiling():  # Dynamo can't trace `MethodType`, and would leave the whole caller uncompiled.
            return partial(self._original, instance)
        return MethodType(self._original if hasattr(instance, "__dict__") else self._wrapper, instance)
