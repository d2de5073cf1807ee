"""The probe's optional C extension, which shortens short steps and collectives.

It is compiled at install time if there is a compiler. Without it the hooks in Python do the same work, more slowly.

A class whose attributes the extension uses inherits from one of the `*Fields` here. With the extension, those
attributes are then fields of a C struct, which `fields.h` declares. Each takes only values of its own type, and a
`__slots__` entry of the same name would hide it.
"""

from functools import cache
from importlib import import_module
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

try:
    _module: Any = import_module(f"{__name__}._native")
except ImportError:
    _module = None
IS_BUILT = _module is not None

if TYPE_CHECKING or not IS_BUILT:
    BatchesFields = object
    CallsFields = object
    ClockFields = object
    ContextFields = object
    GroupsFields = object
    HookFields = object
    KnownGroupFields = object
    MethodFields = object
    RoutineFields = object
    SlotFields = object
    TimelineFields = object
else:
    globals().update((name, kind) for name, kind in vars(_module).items() if name.endswith("Fields"))


@cache
def extension() -> Any:
    """The extension, or None if it wasn't built. Call it once the probe's modules are imported."""
    if IS_BUILT:
        _module.bind(resolve_name)
    return _module
