"""Parses what torch's NCCL backends print when a collective times out or fails, from torch 1.13 on."""

import re
from typing import Any

from rankwatch.readers.logs.prefixes import rank_of
from rankwatch.readers.logs.tracebacks import MAX_ERROR_CHARACTERS
from rankwatch.schema.ending import Failure
from rankwatch.schema.logs import DEFAULT_GROUP, Event, Raised, Waited

HINT = re.compile(r"NCCL|atchdog|what\(\):|imed out after|due to timeout")  # Every message here has one of these.
# `[Rank 3]`, `[PG 1 Rank 3]` or `[PG ID 1 PG GUID 7(tp) Rank 3]`. The rank counts within the group.
_GROUP_RANK = re.compile(r"\[(?:PG (?:ID \d{1,9} PG GUID )?(\w{1,64}) ?(?:\([^)]{0,100}\))? )?Rank (\d{1,5})\]")
_TIMEOUT = re.compile(r"WorkNCCL\((?:SeqNum=(\d{1,18}), )?OpType=(\w{1,40})([^)]{0,200})\)?(?:=(\d{1,12})\))?")
_ELEMENTS = re.compile(r"NumelIn=(\d{1,18})")
_COUNTS = re.compile(
    r"ast enqueued (?:NCCL )?work: (-?\d{1,18}), last (?:started NCCL work: -?\d+, last )?"
    r"completed (?:NCCL )?work: (-?\d{1,18})"
)
# The nccl2 backend's messages, which name no collective.
_NCCL2_TIMEOUT = re.compile(r"Operation timed out after (\d{1,12}) ?ms\b|Aborting process due to timeout")
_NCCL2_RANK = re.compile(r"\[rank=(\d{1,5})\]|on rank (\d{1,5})")
_NATIVE_ERROR = re.compile(r"(?:watchdog thread terminated with exception:|what\(\):) +(?!\[PG |\[Rank |what)(\S.*)")
_OLD_TIMEOUT = "Timeout at NCCL work"
_NAMES = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "all_to_all"}


def parse(text: str, place: dict[str, Any]) -> Event | None:
    """The timeout or the native error that a line reports, if any. `place` has the fields of `Event`."""
    found = _GROUP_RANK.search(text)
    group, group_rank = (found[1], rank_of(found[2])) if found else (None, None)
    if group == DEFAULT_GROUP and place["writer"].rank is None:
        place = place | {"writer": place["writer"]._replace(rank=group_rank)}
    waited: dict[str, Any] = place | {
        "group": group,
        "group_rank": group_rank,
        "is_folded": "x across cluster]" in text,
    }
    if "operation timeout" in text and (match := _TIMEOUT.search(text)):
        elements = _ELEMENTS.search(match[3])
        return Waited(
            **waited,
            timed_out=True,
            sequence=int(match[1]) if match[1] else None,
            name=_call_name(match[2]),
            elements=elements[1] if elements else None,
            timeout_seconds=int(match[4]) / 1000 if match[4] else None,
        )
    if match := _COUNTS.search(text):
        enqueued, completed = max(int(match[1]), 0), max(int(match[2]), 0)
        if "Exception (either" in text or "failure detected" in text or _OLD_TIMEOUT in text or "dump signal" in text:
            timed_out = _OLD_TIMEOUT in text or "timeout from this local" in text
            # Torch 2.3 prints garbage for a group that has completed nothing.
            counts: dict[str, Any] = {"enqueued": enqueued, "completed": completed if completed <= enqueued else 0}
            return Waited(**waited | counts, timed_out=timed_out)
    if "watchdog got stuck for" in text:
        return Waited(**waited, is_frozen=True)
    if match := _NCCL2_TIMEOUT.search(text):
        named = _NCCL2_RANK.search(text)
        if named or "NCCL" in text or "[TC]" in text or "DistBackendError" in text:
            waited["group_rank"] = rank_of(named[1] or named[2]) if named else group_rank
            return Waited(**waited, timed_out=True, timeout_seconds=int(match[1]) / 1000 if match[1] else None)
    if match := _NATIVE_ERROR.search(text):
        if place["writer"].rank is None and group is None and group_rank is not None:
            place = place | {"writer": place["writer"]._replace(rank=group_rank)}  # Older torch names no group.
        return Raised(**place, failure=Failure(error=match[1][:MAX_ERROR_CHARACTERS]), is_uncaught=True, is_native=True)
    return None


def _call_name(operation: str) -> str:
    """Turns `_ALLGATHER_BASE` into `all_gather`, as the Flight Recorder names it."""
    name = operation.lower().strip("_").removesuffix("_base")
    return _NAMES.get(name, name)
