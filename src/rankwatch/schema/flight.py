"""Parses a dump of torch's Flight Recorder: which collectives a rank has begun, and which have completed."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field
from typing import Any

from rankwatch.base.frames import Frame, users_frame
from rankwatch.base.records import Record

_NAMES = {
    "_all_gather_base": "all_gather",
    "_allgather_base": "all_gather",
    "_reduce_scatter_base": "reduce_scatter",
    "all_reduce_barrier": "barrier",
}
# Collectives to which all ranks must pass the same number and type of elements. In others, sizes may differ.
_SAME_SIZE = {"all_reduce", "broadcast", "reduce", "_all_gather_base", "_allgather_base", "_reduce_scatter_base"}
# Backends that torch records through its FlightRecorderHook, each in a recorder of its own.
HOOKED_BACKENDS = ("nccl2", "nccl-lazy")
_WITHOUT_EVENTS = ("gloo", *HOOKED_BACKENDS)  # Their recorders get no CUDA events.
_MAX_TENSORS = 4  # Listed in a call's description. More would not fit on a line.


class Call(Record, kw_only=True):
    group: str
    sequence: int
    name: str
    is_transfer: bool = False  # A send or a receive. Its sequence number can't be compared between ranks.
    tensors: str = ""  # Such as `Float[8, 16]`.
    size: str | None = None  # The types and element counts, if they must be equal on all ranks.
    where: Frame | None = None
    is_routine: bool = False  # This rank has completed the same call from the same line before.

    def __str__(self) -> str:
        return self.name if self.is_transfer else f"{self.name} #{self.sequence}"


class Flight(Record, kw_only=True):
    pending: tuple[Call, ...] = ()  # Each group's oldest unfinished call, oldest first.
    enqueued: dict[str, int] = field(default_factory=dict)  # Each group's last sequence number in the dump.
    completed: dict[str, int] = field(default_factory=dict)


def read_flight(entries: Sequence[Mapping[str, Any]], key_of: Callable[[str], str]) -> Flight:
    """Summarize a dump's entries, and raise on a malformed one. `key_of` maps torch's name for a group to its key."""
    entries = _with_batch_states(entries)
    enqueued: dict[str, int] = {}
    completed: dict[str, int] = {}
    pending: dict[tuple[str, bool], Mapping[str, Any]] = {}
    for entry in entries:
        group, is_transfer = key_of(str(entry["process_group"][0])), bool(entry.get("is_p2p"))
        if not _is_done(entry):
            pending.setdefault((group, is_transfer), entry)
        if not is_transfer:
            sequence = enqueued[group] = _sequence(entry)
            if (group, False) not in pending:
                completed[group] = sequence
            elif pending[group, False] is entry:  # A dump may hold only what is pending.
                completed[group] = sequence - 1
    calls = [_call(entry, group, entries) for (group, _), entry in pending.items()]
    return Flight(pending=tuple(calls), enqueued=enqueued, completed=completed)


def backend_of(entry: Mapping[str, Any]) -> str:
    return str(entry["profiling_name"]).partition(":")[0]


def _with_batch_states(entries: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Mark the calls of each finished batch, as from `batch_isend_irecv`, as completed.

    NCCL leaves them `scheduled` for ever. The batch's state is in a `coalesced` entry that follows them, and has the
    same sequence numbers. If that entry is missing, either the host is still inside the batch, connecting to a peer, or
    the batch has finished and the dump leaves out what is completed.
    """
    batches: dict[tuple[str, int, int], list[int]] = {}
    for index, entry in enumerate(entries):
        if "p2p_seq_id" in entry and backend_of(entry) not in _WITHOUT_EVENTS:
            key = str(entry["process_group"][0]), _sequence(entry), int(entry["p2p_seq_id"])
            batches.setdefault(key, []).append(index)
    done: set[int] = set()
    unended: dict[str, list[int]] = {}  # By group, the sends and receives that no `coalesced` entry follows.
    omits_completed = False
    for (group, _, _), members in batches.items():
        last = entries[members[-1]]
        if last["profiling_name"].endswith(":coalesced"):
            done.update(members if _is_done(last) else ())
        elif last.get("is_p2p"):
            unended.setdefault(group, []).extend(members)
            # A single call may be a plain send or receive. It has finished if a later batch of its group has.
            if len(members) > 1 and (omits_completed or members[-1] < len(entries) - 1):
                omits_completed = True
                done.update(unended.pop(group))
    return [{**entry, "state": "completed"} if index in done else entry for index, entry in enumerate(entries)]


def _is_done(entry: Mapping[str, Any]) -> bool:
    """Whether an entry's call has completed.

    The recorders of gloo and of the hooked backends have no events, and may only mark an entry as retired. That says
    nothing under NCCL, which also retires failed ones.
    """
    has_no_events = backend_of(entry) in _WITHOUT_EVENTS
    return bool(entry.get("state") == "completed" or (has_no_events and entry.get("retired")))


def _sequence(entry: Mapping[str, Any]) -> int:
    return int(entry["collective_seq_id" if "collective_seq_id" in entry else "seq_id"])


def _where(entry: Mapping[str, Any]) -> Frame | None:
    frames = entry.get("frames") or ()
    return users_frame(Frame(str(frame["filename"]), int(frame["line"]), str(frame["name"])) for frame in frames)


def _call(entry: Mapping[str, Any], group: str, entries: Sequence[Mapping[str, Any]]) -> Call:
    name, where = str(entry["profiling_name"]).rpartition(":")[2], _where(entry)
    shapes = [[int(length) for length in shape] for shape in entry.get("input_sizes") or ()]
    tensors = list(zip(entry.get("input_dtypes") or ["Tensor"] * len(shapes), shapes, strict=False))
    alike = ("process_group", "profiling_name", "input_sizes")
    earlier = (other for other in reversed(entries) if all(other.get(key) == entry.get(key) for key in alike))
    return Call(
        group=group,
        sequence=_sequence(entry),
        name=_NAMES.get(name, name),
        is_transfer=bool(entry.get("is_p2p")),
        tensors=", ".join(f"{kind}{shape}" for kind, shape in tensors[:_MAX_TENSORS]) if "barrier" not in name else "",
        size=repr([(kind, math.prod(shape)) for kind, shape in tensors]) if name in _SAME_SIZE else None,
        where=where,
        is_routine=any(_is_done(other) and _where(other) == where for other in earlier),
    )
