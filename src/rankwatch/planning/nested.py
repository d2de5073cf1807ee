"""Copies nested values with their tensors replaced. Unlike `deepcopy`, it shares whatever it can't copy."""

import copy
from collections.abc import Callable
from functools import partial
from types import MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any

from torch import Tensor, nn

# How deep to follow objects within objects. A key-value cache needs two levels. There is a limit because a model may
# refer to its whole trainer.
_MAX_DEPTH = 4
_ATOMS = frozenset({type(None), bool, int, float, str})


def replace_tensors(value: Any, replace: Callable[[Any], Any], *, modules: bool = False, of: type = Tensor) -> Any:
    """A copy of `value` in which each tensor is replaced by `replace(tensor)`.

    `replace` is called once for each distinct tensor, in a fixed order. Modules are copied only if `modules` is set.
    """
    return _Copier(replace, modules, of).copy(value, 0)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    replace_tensors(value, note)
    return found


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside the wrapper that `torch.compile` returns."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


class _Copier:
    def __init__(self, replace: Callable[[Any], Any], modules: bool, of: type) -> None:
        self._replace = replace
        self._modules = modules
        self._of = of
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any, depth: int) -> Any:
        if type(value) in _ATOMS:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = self._copy_new(value, depth)
        return self._copies[id(value)]

    def _copy_new(self, value: Any, depth: int) -> Any:
        if isinstance(value, self._of):
            return self._replace(value)
        if isinstance(value, nn.Module):
            if not self._modules:
                return value
            inner = uncompiled(value)
            return self._copy_object(value, 0) if inner is value else self.copy(inner, 0)
        if isinstance(value, tuple):
            items = [self.copy(item, depth) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return getattr(type(value), "_make", type(value))(items)
        if isinstance(value, list | dict):
            return self._copy_container(value, depth)
        if isinstance(value, set):
            return value.copy()
        if self._modules and isinstance(value, MethodType):
            return MethodType(value.__func__, self.copy(value.__self__, depth))
        if self._modules and type(value) is partial:
            keywords = {name: self.copy(item, depth) for name, item in value.keywords.items()}
            return partial(self.copy(value.func, depth), *self.copy(value.args, depth), **keywords)
        return self._copy_object(value, depth + 1) if depth < _MAX_DEPTH and _is_plain(value) else value

    def _copy_container(self, value: Any, depth: int) -> Any:
        twin = self._copies[id(value)] = copy.copy(value)
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if (new := self.copy(item, depth)) is not item:
                twin[key] = new
        return twin

    def _copy_object(self, value: Any, depth: int) -> Any:
        kind = type(value)
        twin = self._copies[id(value)] = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
        for name in _fields_in_slots(value):
            object.__setattr__(twin, name, self.copy(getattr(value, name), depth))
        if hasattr(value, "__dict__"):
            vars(twin).update({name: self.copy(item, depth) for name, item in vars(value).items()})
        return twin


def _is_plain(value: Any) -> bool:
    """Whether an object can be copied by copying its attributes.

    An object with no attributes is not copied, since it may be a sentinel that is compared by identity.
    """
    kind: Any = type(value)
    if kind is SimpleNamespace:
        return True
    if kind.__new__ is not object.__new__ or hasattr(kind, "__del__"):
        return False
    return bool(getattr(value, "__dict__", None) or _fields_in_slots(value))


def _fields_in_slots(value: Any) -> list[str]:
    kinds = [kind for kind in type(value).__mro__ if vars(kind).get("__slots__")]
    slots = [name for kind in kinds for name, member in vars(kind).items() if type(member) is MemberDescriptorType]
    return [name for name in slots if hasattr(value, name)]
