"""Fingerprints the parameters that should be the same on several ranks, a few in each round."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any
from weakref import ref

import torch

from rankwatch.probe.checks.fingerprints import RUN_LENGTH, RUNS, Fingerprint, can_measure, local_part, measure, spread
from rankwatch.probe.checks.outbox import Outbox, digest, is_readable
from rankwatch.probe.checks.parameter_index import ParameterIndex, group_of
from rankwatch.schema.checks import Reduction, Topic

PER_TURN = 16  # Parameters read in one round. The first costs the most, since the code isn't in the CPU's cache.
MAX_INFERRED = 512  # The most parameters of one optimizer whose initial values are read, before their first update.
ACROSS_GROUPS = 4  # Parameters compared between data-parallel groups. If the groups drift apart, all of them do.
MAX_FAMILIES = 7  # So that a round has under 128 checks.
# How Megatron and DeepSpeed mark experts and hand-made shards, and how FSDP1 marks its flat ones.
_OWN_MARKS = (("allreduce", False), ("tensor_model_parallel", True), ("expert", True))
_FLAT_MARKS = (("_is_flat_param", True), ("_fsdp_flattened", True))
_NEED_ORIGINS = (Reduction.OUTSIDE, Reduction.SMALL_GROUP)
_DECLARED = (Reduction.REDUCED, Reduction.FROZEN_AT_WRAPPING)  # DDP or a DTensor says that these are replicated.


@dataclass(frozen=True)
class DataParallel:
    """What the wrappers' forward passes have shown of this rank's data-parallel group."""

    group: int = 0
    replicas: int = 0
    expected_ranks: int = 0  # How many should train one model: all, unless the user has stated a layout.


@dataclass(frozen=True)
class _Member:
    position: int
    identity: int
    name: str
    group: int
    reduction: Reduction


@dataclass
class _Watch:
    """The parameters of one optimizer. Ranks compare those that have the same key and position.

    Each family is read a few members at a time. Those that nothing reduces have their own, so that their turn comes
    soon even in a large model.
    """

    owner: ref[Any]
    key: int = 0
    families: list[list[_Member]] = field(default_factory=list)
    across_groups: list[_Member] = field(default_factory=list)
    trained: set[int] = field(default_factory=set)  # The ids of those that have ever been seen unfrozen.
    # Digests of initial values, by id. A parameter that only seems to be replicated is compared if it began equal.
    origins: dict[int, int] = field(default_factory=dict)


def parameters_of(owner: Any) -> list[Any]:
    """The parameters of an optimizer, or of a model that is stepped by hand."""
    if isinstance(owner, torch.nn.Module):
        return list(owner.parameters())
    parameters = []
    for group in owner.param_groups:
        parameters += group["params"]
    return parameters


class Weights:
    def __init__(self, outbox: Outbox, exempt: Sequence[str]) -> None:
        self._outbox, self._exempt = outbox, exempt
        self._watches: list[_Watch] = []
        self._met: Counter[int] = Counter()
        self.data_parallel = DataParallel()
        self.largest = 0  # The elements of the largest parameter that is watched.

    def meet(self, owner: Any, parameter_index: ParameterIndex, *, unstepped: bool) -> None:
        """Choose which parameters to compare, for the first time or after they have changed.

        `unstepped` says that any new ones still have their initial values.
        """
        self._watches = [watch for watch in self._watches if watch.owner() is not None]
        known = next((watch for watch in self._watches if watch.owner() is owner), None)
        watch, parameters = known or _Watch(ref(owner)), parameters_of(owner)
        watch.trained.update(id(parameter) for parameter in parameters if parameter.requires_grad)
        named = [
            _Member(position, id(parameter), name, 0, Reduction.SMALL_GROUP)
            for position, parameter in enumerate(parameters)
            if _is_watchable(parameter) and (name := self._name(owner, position, parameter, parameter_index))
        ]
        meshes: dict[tuple[Any, ...], int] = {}
        members = [
            _Member(each.position, each.identity, each.name, *placed)
            for each in named
            if (placed := self._place(parameters[each.position], parameter_index, meshes))
        ]
        if known is None:
            self._watches.append(watch)
            if unstepped and self._has_small_group(parameters):
                watch.across_groups = _choose_across_groups(named, parameters, parameter_index)
        if unstepped:
            self._read_origins(watch, members, parameters)
        members = [m for m in members if m.identity in watch.trained]
        reduced = [m for m in members if m.reduction is Reduction.REDUCED]
        others = [m for m in members if m.reduction is not Reduction.REDUCED]
        others = [m for m in others if m.reduction is not Reduction.OUTSIDE or m.identity in watch.origins]
        watch.families = [family for family in (reduced, others, watch.across_groups) if family]
        if watch.families:
            sized = named if watch.across_groups else reduced + others
            self.largest = max(self.largest, *(local_part(parameters[m.position]).numel() for m in sized))
            watch.key = watch.key or self._new_key(watch.families[0], parameters)

    def check(self, step: int, *, infer: bool) -> None:
        """Write the fingerprints of the parameters whose turn it is.

        Without `infer`, it leaves out those that neither DDP nor a DTensor says are replicated.
        """
        room = MAX_FAMILIES
        for watch in self._watches:
            if not watch.families or (owner := watch.owner()) is None:
                continue
            parameters = parameters_of(owner)
            for family in watch.families[:room]:
                # Rounds are a power of two apart. An odd number of turns shares no factor with that, so all come up.
                turns = -(-len(family) // PER_TURN) | 1
                members = [m for m in family[step % turns :: turns] if infer or m.reduction in _DECLARED]
                members = [m for m in members if _is_in_place(m, parameters)]
                tensors = [parameters[member.position] for member in members]
                measure(self._outbox, tensors, partial(self._write, step, watch, members))
                room -= 1

    def _name(self, owner: Any, position: int, parameter: Any, parameter_index: ParameterIndex) -> str | None:
        """A parameter's name, or None if the user has exempted it."""
        name = parameter_index.name_of(parameter) or f"parameter {position} of {type(owner).__name__}"
        return None if any(fnmatchcase(name, pattern) for pattern in self._exempt) else name

    def _place(
        self, parameter: Any, parameter_index: ParameterIndex, meshes: dict[tuple[Any, ...], int]
    ) -> tuple[int, Reduction] | None:
        """The ranks that should hold the same values, and what reduces its gradients. None if it may differ."""
        identity = id(parameter)
        if hasattr(parameter, "placements"):
            return (group, Reduction.REDUCED) if (group := _replicas(parameter, meshes)) else None
        if identity in parameter_index.groups:
            return parameter_index.groups[identity], Reduction.REDUCED
        if identity in parameter_index.ignored or _has_mark(parameter, _OWN_MARKS + _FLAT_MARKS):
            return None
        if identity in parameter_index.unreduced:
            return parameter_index.unreduced[identity]
        replicas, group = max(parameter_index.widest, (self.data_parallel.replicas, self.data_parallel.group))
        return (group, Reduction.OUTSIDE) if replicas > 1 and group and not _is_flat_shard(parameter) else None

    def _has_small_group(self, parameters: list[Any]) -> bool:
        """Whether wrappers or meshes join this rank to some of the job's other ranks, and none joins it to all."""
        meshes = {id(each.device_mesh): each.device_mesh for each in parameters if hasattr(each, "device_mesh")}
        reach = max([self.data_parallel.replicas, *(mesh.size() for mesh in meshes.values())])
        return 0 < reach < self.data_parallel.expected_ranks

    def _new_key(self, members: list[_Member], parameters: list[Any]) -> int:
        sizes = [local_part(parameters[member.position]).numel() for member in members]
        # Outside a wrapper, names depend on what else a rank has built, and origins tell the parameters apart.
        shape = digest([(m.position, m.reduction in _NEED_ORIGINS or m.name) for m in members], sizes)
        self._met[shape] += 1  # Two models may have the same architecture, and need different keys.
        return digest(shape, self._met[shape])

    def _read_origins(self, watch: _Watch, members: list[_Member], parameters: list[Any]) -> None:
        """Read the initial values that are needed. Frozen parameters come last, in case they are unfrozen later."""
        outside = [member for member in members if member.reduction is Reduction.OUTSIDE]
        outside.sort(key=lambda member: member.identity not in watch.trained)
        for wanted in (outside[:MAX_INFERRED], watch.across_groups):
            new = [m for m in wanted if m.identity not in watch.origins and _is_in_place(m, parameters)]
            watch.origins |= {member.identity: 0 for member in new}
            tensors = [parameters[member.position] for member in new]
            sizes = [local_part(tensor).numel() for tensor in tensors]
            measure(self._outbox, tensors, partial(_note_origins, watch.origins, new, sizes))

    def _write(self, step: int, watch: _Watch, members: list[_Member], fingerprints: list[Fingerprint]) -> None:
        for member, fingerprint in zip(members, fingerprints, strict=True):
            origin, key = 0, watch.key + member.position
            if member.reduction in _NEED_ORIGINS and not (origin := watch.origins.get(member.identity, 0)):
                continue
            if member.reduction is Reduction.SMALL_GROUP:  # It is compared among all ranks on which it began equal.
                key = digest(key, origin)
            values = *fingerprint, origin, member.position, member.reduction
            self._outbox.write(Topic.WEIGHT, step, member.group, key, *values, name=member.name)


def _choose_across_groups(named: list[_Member], parameters: list[Any], index: ParameterIndex) -> list[_Member]:
    """A few trained parameters to compare with other data-parallel groups. Matrices are seldom constant at first."""
    candidates = [
        member
        for member in named
        if (parameter := parameters[member.position]).requires_grad
        and member.identity not in index.ignored
        and not (_has_mark(parameter, _OWN_MARKS) or _is_flat_shard(parameter))
    ]
    return spread([each for each in candidates if parameters[each.position].dim() > 1] or candidates, ACROSS_GROUPS)


def _note_origins(
    origins: dict[int, int], members: list[_Member], sizes: list[int], fingerprints: list[Fingerprint]
) -> None:
    """Record a digest of each member's initial values.

    A constant one, such as an expert's bias of zeros, is equal on all ranks even if it isn't replicated. So it gets
    the digest of all the members, and counts as having begun equal only if they all did.
    """
    of_all = digest(fingerprints)
    for member, size, (total, norm) in zip(members, sizes, fingerprints, strict=True):
        is_constant = total * total >= (1 - 1e-9) * min(size, RUNS * RUN_LENGTH) * norm * norm
        origins[member.identity] = of_all if is_constant else digest(total, norm)


def _is_watchable(parameter: Any) -> bool:
    local = local_part(parameter)
    return bool(is_readable(local) and local.is_floating_point() and local.numel())


def _has_mark(parameter: Any, marks: tuple[tuple[str, bool], ...]) -> bool:
    """Whether a framework has marked the parameter as different on each rank."""
    return any(getattr(parameter, mark, None) is value for mark, value in marks)


def _is_flat_shard(parameter: Any) -> bool:
    """Whether this looks like a sharded optimizer's part of the weights: a vector that is no `nn.Parameter`.

    ZeRO and Megatron give their inner optimizer such tensors. Shards of biases and norms begin equal, and then differ.
    """
    return not isinstance(parameter, torch.nn.Parameter) and parameter.dim() == 1 and parameter.numel() > 1


def _is_in_place(member: _Member, parameters: list[Any]) -> bool:
    """Whether the parameter can still be read. A script may replace it, or free its memory between steps."""
    if member.position >= len(parameters) or id(parameters[member.position]) != member.identity:
        return False
    return can_measure(parameters[member.position])


def _replicas(parameter: Any, known: dict[tuple[Any, ...], int]) -> int:
    """The group of ranks that hold this rank's part of a DTensor, or 0 if no other does."""
    mesh, placements = parameter.device_mesh, tuple(parameter.placements)
    if (key := (id(mesh), placements)) not in known:
        known[key] = 0
        if (place := mesh.get_coordinate()) is not None and not any(each.is_partial() for each in placements):
            index = tuple(slice(None) if p.is_replicate() else at for p, at in zip(placements, place, strict=True))
            ranks = mesh.mesh[index].flatten().tolist()
            known[key] = group_of(ranks) if len(ranks) > 1 else 0
    return known[key]
