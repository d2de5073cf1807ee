"""A frozen dataclass that is quick to define, for the modules that a rank imports.

`@dataclass(frozen=True)` compiles six methods for each class, which takes half a millisecond. A rank imports dozens of
such classes before its first step, and uses few of them. Subclasses of `Record` share one set of methods instead.
"""

from collections.abc import Callable
from dataclasses import MISSING, Field, FrozenInstanceError, dataclass, field, fields
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform  # `typing` has it from Python 3.11.
else:

    def dataclass_transform(**_options: object) -> Any:
        return lambda cls: cls


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Record:
    """Declare fields as in a dataclass: `class Place(Record, kw_only=True)`.

    `fields`, `replace`, `asdict` and msgspec all take a subclass for a dataclass. Every field is an argument and is
    compared, and `__post_init__` is not called. An instance takes about twice as long to make as a dataclass's, so a
    class that is made in every step should stay a dataclass.
    """

    __match_args__: ClassVar[tuple[str, ...]]  # The fields that can be passed by position. `dataclass` sets it.
    _fields: ClassVar[tuple[Field[Any], ...]]
    _values: ClassVar[Callable[[object], object]]

    def __init_subclass__(cls, *, kw_only: bool = False) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__  # Otherwise `dataclass` makes one from the signature, which is slow.
        cls._fields = fields(dataclass(init=False, repr=False, eq=False, kw_only=kw_only)(cls))  # type: ignore[arg-type]
        cls._values = attrgetter(*(each.name for each in cls._fields))

    def __init__(self, /, *positional: object, **given: object) -> None:
        count = len(positional) + len(given)
        given.update(zip(self.__match_args__, positional, strict=False))
        if len(given) < count:
            raise TypeError(f"{type(self).__name__} got too many positional arguments")
        for each in self._fields:
            if (value := given.pop(each.name, each.default)) is MISSING:
                if each.default_factory is MISSING:
                    raise TypeError(f"{type(self).__name__} needs the argument {each.name!r}")
                value = each.default_factory()
            object.__setattr__(self, each.name, value)
        if given:
            raise TypeError(f"{type(self).__name__} has no field {next(iter(given))!r}")

    def __eq__(self, other: object) -> bool:
        values = type(self)._values
        return values(self) == values(other) if type(other) is type(self) else NotImplemented

    def __hash__(self) -> int:
        return hash(type(self)._values(self))

    def __repr__(self) -> str:
        shown = (f"{each.name}={getattr(self, each.name)!r}" for each in self._fields if each.repr)
        return f"{type(self).__qualname__}({', '.join(shown)})"

    def __setattr__(self, name: str, value: object) -> None:
        raise FrozenInstanceError(f"cannot assign to field {name!r}")

    def __delattr__(self, name: str) -> None:
        raise FrozenInstanceError(f"cannot delete field {name!r}")
