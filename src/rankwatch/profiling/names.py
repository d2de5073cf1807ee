"""Names the modules that ran by their place in the model, and gives repeated layers a shared, folded name."""

import gc
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import nn

MIN_REPEATS = 3  # Where siblings differ in class. Two linear layers around an activation aren't a repeated layer.
_WRAPPED = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


class Name(NamedTuple):
    exact: str  # As `layers.3.attention`.
    folded: str  # As `layers.*.attention`.

    def inside(self, outer: "Name") -> "Name":
        return Name(f"{outer.exact}.{self.exact}", f"{outer.folded}.{self.folded}") if outer.exact else self


def name_modules(called: Iterable[nn.Module]) -> dict[int, Name]:
    """The name of each called module, by its `id`.

    In the model that holds most of them, a name is the module's path. In any other, it starts with the model's class.
    """
    left = {id(module): module for module in called}
    names: dict[int, Name] = {}
    taken: Counter[str] = Counter()
    for root in _roots(left):
        if not (found := [(module, name) for module, name in _walk(root, Name("", ""), set()) if id(module) in left]):
            continue
        title = _class_name(root)
        taken[title] += any(name.exact for _, name in found)
        title += f"#{taken[title]}" if taken[title] > 1 else ""
        prefix = Name(title, title) if names else Name("", "")
        for module, name in found:
            names[id(module)] = name.inside(prefix) if name.exact else Name(title, title)
            del left[id(module)]
    return names


def _roots(called: dict[int, nn.Module]) -> list[nn.Module]:
    """The modules that contain a called one: those that contain the most first, and among those the smallest.

    It searches the heap, because a module doesn't know its parent and the parent may never be called.
    """
    modules = {id(found): found for found in gc.get_objects() if issubclass(type(found), nn.Module)} | called
    scores = {}
    for key, module in modules.items():
        members = [id(member) for member, _ in _walk(module, None, set())]
        if covered := sum(member in called for member in members):
            scores[key] = -covered, len(members)
    order = {key: index for index, key in enumerate(called)}  # All ranks must break a tie alike.
    return [modules[key] for key in sorted(scores, key=lambda key: (scores[key], order.get(key, len(order))))]


def _children(module: nn.Module) -> dict[str, nn.Module]:
    """A module's children. `named_children` would raise on a module that is only half built."""
    return {key: child for key, child in vars(module).get("_modules", {}).items() if child is not None}


def _wrapped(module: nn.Module) -> nn.Module | None:
    children = _children(module)
    keys = ["module"] if isinstance(module, _WRAPPERS) else _WRAPPED
    return next((children[key] for key in keys if key in children), None)


def _unwrap(module: nn.Module) -> nn.Module:
    return module if (inner := _wrapped(module)) is None else _unwrap(inner)


def _class_name(module: nn.Module) -> str:
    """The name of the class inside any wrappers, without the prefix of the subclass that FSDP2 swaps in."""
    kind = type(_unwrap(module))
    plain = kind.__name__.removeprefix("FSDP")
    return plain if any(base.__name__ == plain for base in kind.__bases__) else kind.__name__


def _walk(module: nn.Module, name: Name | None, seen: set[int]) -> Iterator[tuple[nn.Module, Name]]:
    """Yield a module and all inside it, named unless `name` is None. A wrapper has the name of what it wraps."""
    if id(module) in seen:
        return
    seen.add(id(module))
    yield module, name or Name("", "")
    children, inner = _children(module), _wrapped(module)
    folded = {} if name is None else _fold(children)
    for key, child in children.items():
        own = name if name is None or child is inner else Name(key, folded.get(key, key)).inside(name)
        yield from _walk(child, own, seen)


def _fold(children: dict[str, nn.Module]) -> dict[str, str]:
    """The folded name, such as `*`, of each numbered child whose class repeats."""
    classes = {key: _class_name(child) for key, child in children.items() if key.isdecimal()}
    counts = Counter(classes.values())
    least = MIN_REPEATS if len(counts) > 1 else 2
    repeated = {name for name, count in counts.items() if count >= least}
    return {key: "*" if len(repeated) == 1 else f"*[{name}]" for key, name in classes.items() if name in repeated}
