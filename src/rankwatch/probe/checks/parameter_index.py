"""Learns the parameters' names, and which of them DDP reduces, without waiting for a model to be called."""

import gc
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, compress, starmap, tee
from typing import Any
from weakref import WeakValueDictionary

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from rankwatch.probe.checks.outbox import digest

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
    ignored: set[int] = field(default_factory=set)  # Those that DDP was told to leave alone.
    widest: tuple[int, int] = (0, 0)  # The size and digest of the largest DDP group.
    splits_sequences: bool = False


class Built:
    """The script's modules and meshes, held weakly."""

    def __init__(self) -> None:
        self._items: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def add(self, item: Any) -> None:
        self._items[id(item)] = item

    def search(self) -> None:
        """Find those that were built before `init()`. It costs about as much as one full garbage collection."""
        for item in instances_of(nn.Module, dist.DeviceMesh):
            self.add(item)

    def items(self) -> list[Any]:
        return [item for reference in self._items.valuerefs() if (item := reference()) is not None]


def index_parameters(built: Built) -> ParameterIndex:
    found = built.items()
    parameter_index = ParameterIndex(
        splits_sequences=any(_splits_sequences(item) for item in found if not isinstance(item, nn.Module))
    )
    modules = [item for item in found if isinstance(item, nn.Module) and "_modules" in vars(item)]
    children = {id(child) for module in modules for child in module._modules.values()}
    for root in modules:
        if id(root) not in children:
            # A lone layer's parameters would be just "weight" and "bias".
            prefix = "" if root._modules else type(root).__name__
            parameter_index.names |= {
                id(parameter): name for name, parameter in nn.Module.named_parameters(root, prefix)
            }
    for wrapper in modules:
        if isinstance(wrapper, DistributedDataParallel) and "reducer" in vars(wrapper):
            _add_ddp(parameter_index, wrapper)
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


def _add_ddp(parameter_index: ParameterIndex, wrapper: DistributedDataParallel) -> None:
    if not (group := group_of_process_group(wrapper.process_group)):
        return
    parameter_index.widest = max(parameter_index.widest, (wrapper.process_group.size(), group))
    for name, parameter in wrapper.module.named_parameters():
        parameter_index.names[id(parameter)] = name
        if name in wrapper.parameters_to_ignore:
            parameter_index.ignored.add(id(parameter))
        else:
            parameter_index.groups[id(parameter)] = group
