"""Works out which rank each process of a job is, and how large the job is."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from rankwatch.agent.collectors import stacks
from rankwatch.attach.discovery import Process
from rankwatch.base.frames import is_users
from rankwatch.schema.rank import MAX_RANKS

_WORLD_SIZES = {
    "RANK": ("WORLD_SIZE",),
    "LOCAL_RANK": ("WORLD_SIZE",),
    "OMPI_COMM_WORLD_RANK": ("OMPI_COMM_WORLD_SIZE",),
    "PMI_RANK": ("PMI_SIZE",),
    "PMIX_RANK": ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
    "SLURM_PROCID": ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"),
}
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_SPAWN_INDEX = "spawn index"  # No variable of a script can have this name.


@dataclass(frozen=True)
class Numbering:
    ranks: tuple[int, ...]  # In the order of the processes.
    world_size: int | None = None
    local_size: int | None = None  # How many ranks the launcher started on this node.
    is_guessed: bool = False


@dataclass(frozen=True)
class _Local:
    name: str
    repr: str | None = None


@dataclass(frozen=True)
class _Frame:
    name: str
    filename: str
    locals: list[_Local] | None = None


@dataclass(frozen=True)
class _Thread:
    frames: list[_Frame]


def number(processes: Sequence[Process]) -> Numbering:
    """Number one job's ranks on this node, which are given oldest first.

    The numbers come from their environment, or else from variables on their stacks, or else from their order.
    """
    last = processes[-1]
    variable = last.identity[0] if last.identity else ""
    world_size = _first(last, *_WORLD_SIZES.get(variable, ()))
    first_here = (_first(last, "NODE_RANK", "GROUP_RANK", "SLURM_NODEID") or 0) * len(processes)
    stated = [_first(each, variable) for each in processes]
    if variable == "LOCAL_RANK":  # Lightning's first rank started before it set its own.
        stated = [first_here + (own or 0) for own in stated]
    # A launcher of its own, such as `mp.spawn`, may run once on each node, and its children inherit the node's number.
    if (ranks := _distinct(stated)) and len(ranks) <= (world_size or MAX_RANKS):
        return Numbering(ranks, world_size, _first(last, *_LOCAL_SIZES))
    with ThreadPoolExecutor() as pool:
        variables = list(pool.map(_integers_on_stack, (each.pid for each in processes)))
    world_size = variables[0].get("world_size")
    world_size = world_size if world_size and world_size >= len(processes) else None
    named = _distinct([own.get("global_rank", own.get("rank")) for own in variables])
    if named and min(named) >= first_here:
        return Numbering(named, world_size)
    local = named or _distinct([own.get(_SPAWN_INDEX) for own in variables])
    ranks = tuple(first_here + index for index in local or range(len(processes)))
    return Numbering(ranks, world_size, is_guessed=not local and len(processes) > 1)


def _first(process: Process, *variables: str) -> int | None:
    return next((found for name in variables if (found := _integer(process.env.get(name))) is not None), None)


def _integer(text: str | None) -> int | None:
    return int(text) if text and text.isdecimal() and len(text) < 9 and int(text) <= MAX_RANKS else None


def _distinct(numbers: Sequence[int | None]) -> tuple[int, ...]:
    """The numbers, if every process has one of its own."""
    known = tuple(each for each in numbers if each is not None)
    return known if len(set(known)) == len(numbers) else ()


def _integers_on_stack(pid: int) -> dict[str, int]:
    """The small integers among the variables of the user's functions. Of two with one name, the inner counts."""
    threads = stacks.run_dump(pid, list[_Thread], "--locals")
    found: dict[str, int] = {}
    for frame in (frame for thread in threads for frame in thread.frames):
        values = {each.name: value for each in frame.locals or () if (value := _integer(each.repr)) is not None}
        if frame.filename.endswith("/torch/multiprocessing/spawn.py") and frame.name == "_wrap" and "i" in values:
            found[_SPAWN_INDEX] = values["i"]
        elif is_users(frame.filename):
            found = values | found
    return found
