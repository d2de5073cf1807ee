"""Learns the parameters' names, and which of them DDP reduces, without waiting for a model to be called."""

import gc
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, compress, starmap, tee
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rankwatch.probe.checks.outbox import digest
from rankwatch.schema.checks import Reduction

# Names of a mesh's dimension along which ranks share a batch and each work on a part of its sequences.
_SEQUENCE_WORDS = {"cp", "sp", "context", "seq", "sequence", "ring", "ulysses"}


def group_of(ranks: Iterable[int]) -> int:
    """A number that identifies a set of ranks."""
    return digest(sorted(ranks))


def group_of_process_group(group: Any) -> int:
    """The number of a process group's set of ranks. 0 if torch's registry lacks the group, as once it is destroyed."""
    ranks = dist.distributed_c10d._world.pg_group_ranks.get(group)
    return group_of(ranks) if ranks else 0


@dataclass
class ParameterIndex:
    """What is known about each parameter, by its `id`.

    A reference would keep the parameter alive, and a weak one breaks `swap_tensors`.
    """

    names: dict[int, str] = field(default_factory=dict)
    groups: dict[int, int] = field(default_factory=dict)  # For each parameter that DDP reduces, its set of ranks.
    # For each that is inside DDP and that DDP doesn't know of: DDP's set of ranks, and the reason.
    unreduced: dict[int, tuple[int, Reduction]] = field(default_factory=dict)
    ignored: set[int] = field(default_factory=set)  # Those that DDP was told to leave alone.
    widest: tuple[int, int] = (0, 0)  # The size and digest of the largest DDP group.
    splits_sequences: bool = False
    version: int = -1  # `Built.version` when it was made.

    def name_of(self, parameter: Any) -> str | None:
        """A parameter's name, which is the same with and without `torch.compile`."""
        return self.names.get(id(parameter), "").replace("_orig_mod.", "") or None


class Built:
    """The script's modules and meshes, held weakly."""

    def __init__(self) -> None:
        self._items: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self.version = 0  # Goes up whenever a module or a parameter is set on a module.
        # For each DDP wrapper, whether each parameter that it found needed gradients, by id. It reduces only those.
        self.wrapped: WeakKeyDictionary[Any, dict[int, bool]] = WeakKeyDictionary()

    def add(self, item: Any) -> None:
        self._items[id(item)] = item
        self.version += 1

    def add_wrapper(self, wrapper: DistributedDataParallel) -> None:
        self.add(wrapper)
        self.wrapped[wrapper] = {id(each): each.requires_grad for each in getattr(wrapper, "_module_parameters", ())}

    def search(self) -> None:
        """Find those that were built before `init()`. It costs about as much as one full garbage collection."""
        for item in instances_of(nn.Module, dist.DeviceMesh):
            self.add(item)
            if _is_wrapper(item) and item not in self.wrapped:
                self.add_wrapper(item)

    def items(self) -> list[Any]:
        return [item for reference in self._items.valuerefs() if (item := reference()) is not None]

    def roots(self) -> list[nn.Module]:
        """The modules that are no part of another."""
        modules = [item for item in self.items() if isinstance(item, nn.Module) and "_modules" in vars(item)]
        children = {id(child) for module in modules for child in module._modules.values()}
        return [module for module in modules if id(module) not in children]


def index_parameters(built: Built) -> ParameterIndex:
    found = built.items()
    parameter_index = ParameterIndex(
        splits_sequences=any(_splits_sequences(item) for item in found if not isinstance(item, nn.Module)),
        version=built.version,
    )
    for root in built.roots():
        # A lone layer's parameters would be just "weight" and "bias".
        prefix = "" if root._modules else type(root).__name__
        parameter_index.names |= {id(parameter): name for name, parameter in nn.Module.named_parameters(root, prefix)}
    for wrapper in filter(_is_wrapper, found):
        _add_ddp(parameter_index, wrapper, built.wrapped.get(wrapper))
    return parameter_index


def instances_of(*classes: type) -> list[Any]:
    """Every live object of these classes or their subclasses.

    The search is a single call into C, so that no other thread runs during it. The list of all objects refers to any
    tuple that another thread is still building, and that thread would fail to resize it.
    """
    kinds = {id(kind) for root in classes for kind in _with_subclasses(root)}
    items, twins = tee(chain.from_iterable(starmap(gc.get_objects, [()])))
    return list(compress(items, map(kinds.__contains__, map(id, map(type, twins)))))


def _with_subclasses(kind: type) -> list[type]:
    children: list[type] = type.__subclasses__(kind)
    return [kind, *(member for child in children for member in _with_subclasses(child))]


def _splits_sequences(mesh: Any) -> bool:
    names = getattr(mesh, "mesh_dim_names", None) or ()
    return any(
        mesh.size(index) > 1 and not _SEQUENCE_WORDS.isdisjoint(str(name).lower().split("_"))
        for index, name in enumerate(names)
    )


def _is_wrapper(item: Any) -> bool:
    return isinstance(item, DistributedDataParallel) and "reducer" in vars(item)


def _add_ddp(
    parameter_index: ParameterIndex, wrapper: DistributedDataParallel, wrapped: dict[int, bool] | None
) -> None:
    if not (group := group_of_process_group(wrapper.process_group)):
        return
    parameter_index.widest = max(parameter_index.widest, (wrapper.process_group.size(), group))
    for name, parameter in wrapper.module.named_parameters():
        parameter_index.names[id(parameter)] = name
        if name in wrapper.parameters_to_ignore:
            parameter_index.ignored.add(id(parameter))
        elif not wrapped or wrapped.get(id(parameter)):
            parameter_index.groups[id(parameter)] = group
        elif id(parameter) in wrapped:
            parameter_index.unreduced[id(parameter)] = group, Reduction.FROZEN_AT_WRAPPING
        elif "expert" not in name.lower():  # Some scripts attach each rank's experts afterwards, to hide them from DDP.
            parameter_index.unreduced[id(parameter)] = group, Reduction.ADDED_AFTER_WRAPPING
