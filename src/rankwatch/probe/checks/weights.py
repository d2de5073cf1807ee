"""Fingerprints the parameters that should be the same on several ranks, a few in each round."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any
from weakref import ref

import torch

from rankwatch.probe.checks.outbox import Outbox, digest, is_readable
from rankwatch.probe.checks.parameter_index import ParameterIndex, group_of
from rankwatch.schema.checks import Topic

PER_TURN = 16  # Parameters read in one round. The first costs the most, since the code isn't in the CPU's cache.
RUNS, RUN_LENGTH = 16, 256  # A parameter with more elements than these cover is sampled in evenly spread runs.
MAX_INFERRED = 512  # The most inferred parameters of one optimizer, since each is read before the first step.
MAX_FAMILIES = 7  # So that a round has under 128 checks.
# How Megatron and DeepSpeed mark experts and hand-made shards, and how FSDP1 marks its flat ones.
_OWN_MARKS = (
    ("allreduce", False),
    ("tensor_model_parallel", True),
    ("expert", True),
    ("_is_flat_param", True),
    ("_fsdp_flattened", True),
)


@dataclass
class _Member:
    position: int
    identity: int
    name: str
    group: int
    origin: int = 0


@dataclass
class _Family:
    """Parameters of one optimizer, which are read a few at a time. Ranks compare families that have the same key.

    A family is inferred if neither DDP nor a DTensor says that its parameters are replicated. Those are compared only
    if they began equal, which each member's `origin` shows.
    """

    owner: ref[Any]
    key: int
    members: list[_Member]
    inferred: bool


def parameters_of(owner: Any) -> list[Any]:
    """The parameters of an optimizer, or of a model that is stepped by hand."""
    if isinstance(owner, torch.nn.Module):
        return list(owner.parameters())
    return [parameter for group in owner.param_groups for parameter in group["params"]]


class Weights:
    def __init__(self, outbox: Outbox, exempt: Sequence[str]) -> None:
        self._outbox, self._exempt = outbox, exempt
        self._families: list[_Family] = []
        self._met: Counter[int] = Counter()
        self.largest = 0  # The elements of the largest parameter that is watched.

    def meet(self, owner: Any, parameter_index: ParameterIndex, *, unstepped: bool) -> None:
        """Choose which parameters to compare. Some are inferred only if `unstepped`, as that needs initial values."""
        self._families = [family for family in self._families if family.owner() is not None]
        parameters = parameters_of(owner)
        declared, inferred = [], []
        meshes: dict[tuple[Any, ...], int] = {}
        for position, parameter in enumerate(parameters):
            identity = id(parameter)
            name = parameter_index.names.get(identity) or f"parameter {position} of {type(owner).__name__}"
            name = name.replace("_orig_mod.", "")  # So that a name is the same with and without `torch.compile`.
            if not _is_watchable(parameter) or any(fnmatchcase(name, pattern) for pattern in self._exempt):
                continue
            if hasattr(parameter, "placements"):
                if group := _replicas(parameter, meshes):
                    declared.append(_Member(position, identity, name, group))
            elif identity in parameter_index.groups:
                declared.append(_Member(position, identity, name, parameter_index.groups[identity]))
            elif (
                unstepped
                and parameter_index.widest[0] > 1
                and identity not in parameter_index.ignored
                and not _is_own(parameter)
                and not _is_flat_shard(parameter)
            ):
                inferred.append(_Member(position, identity, name, parameter_index.widest[1]))
        for members in (declared, inferred[:MAX_INFERRED]):
            if members and len(self._families) < MAX_FAMILIES:
                self._add_family(owner, members, parameters, inferred=members is not declared)

    def check(self, step: int, *, infer: bool) -> None:
        """Write the fingerprints of the parameters whose turn it is in this step."""
        for family in self._families:
            if (owner := family.owner()) is None or (family.inferred and not infer):
                continue
            # Rounds are a power of two apart. An odd number of turns shares no factor with that, so all come up.
            turns = -(-len(family.members) // PER_TURN) | 1
            parameters = parameters_of(owner)
            members = [m for m in family.members[step % turns :: turns] if _is_in_place(m, parameters)]
            self._measure(members, parameters, partial(self._write, step, family.key))

    def _add_family(self, owner: Any, members: list[_Member], parameters: list[Any], *, inferred: bool) -> None:
        sizes = [_local(parameters[member.position]).numel() for member in members]
        # Inferred parameters' names depend on what else a rank has built, and their origins tell them apart.
        shape = digest([(member.position, inferred or member.name) for member in members], sizes)
        self._met[shape] += 1  # Two models may have the same architecture, and need different keys.
        self._families.append(_Family(ref(owner), digest(shape, self._met[shape]), members, inferred))
        self.largest = max(self.largest, *sizes)
        if inferred:
            self._measure(members, parameters, partial(_note_origins, sizes))

    def _measure(
        self, members: list[_Member], parameters: list[Any], then: Callable[[list[_Member], list[float]], None]
    ) -> None:
        """Call `then` with each member's sum and norm."""
        figures = []
        for member in members:
            sample = _sample(_local(parameters[member.position]))
            figures += [sample.sum(), torch.linalg.vector_norm(sample)]
        if figures:
            one_device = len({figure.device for figure in figures}) == 1
            tensors = [torch.stack(figures)] if one_device else [figure[None] for figure in figures]
            self._outbox.fetch(tensors, lambda copies: then(members, [x for copy in copies for x in copy.tolist()]))

    def _write(self, step: int, key: int, members: list[_Member], figures: list[float]) -> None:
        for member, total, norm in zip(members, figures[::2], figures[1::2], strict=True):
            values = total, norm, member.origin, member.position
            self._outbox.write(Topic.WEIGHT, step, member.group, key + member.position, *values, name=member.name)


def _note_origins(sizes: list[int], members: list[_Member], figures: list[float]) -> None:
    """Record a digest of each member's initial values.

    A constant one, such as an expert's bias of zeros, is equal on all ranks even if it isn't replicated. So it gets
    the digest of all the members, and counts as having begun equal only if they all did.
    """
    for member, size, total, norm in zip(members, sizes, figures[::2], figures[1::2], strict=True):
        is_constant = total * total >= (1 - 1e-9) * min(size, RUNS * RUN_LENGTH) * norm * norm
        member.origin = digest(figures) if is_constant else digest(total, norm)


def _local(parameter: Any) -> Any:
    return getattr(parameter, "_local_tensor", parameter)


def _is_watchable(parameter: Any) -> bool:
    local = _local(parameter)
    return bool(parameter.requires_grad and is_readable(local) and local.is_floating_point() and local.numel())


def _is_own(parameter: Any) -> bool:
    """Whether a framework has marked the parameter as different on each rank."""
    return any(getattr(parameter, mark, None) is value for mark, value in _OWN_MARKS)


def _is_flat_shard(parameter: Any) -> bool:
    """Whether this looks like a sharded optimizer's part of the weights: a vector that is no `nn.Parameter`.

    ZeRO and Megatron give their inner optimizer such tensors. Shards of biases and norms begin equal, and then differ.
    """
    return not isinstance(parameter, torch.nn.Parameter) and parameter.dim() == 1 and parameter.numel() > 1


def _is_in_place(member: _Member, parameters: list[Any]) -> bool:
    """Whether the parameter can still be read. A script may replace it, or free its memory between steps."""
    if member.position >= len(parameters) or id(parameters[member.position]) != member.identity:
        return False
    local = _local(parameters[member.position])
    return is_readable(local) and bool(local.numel() and local.untyped_storage().nbytes())


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    if (count := tensor.numel()) > RUNS * RUN_LENGTH:
        # Sample in memory order, which works for any dense layout, such as channels last.
        tensor = tensor.as_strided((RUNS, RUN_LENGTH), ((count - RUN_LENGTH) // (RUNS - 1), 1))
    return tensor.double()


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
