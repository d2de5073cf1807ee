"""Reads the traces that `torch.profiler` exports, a few events at a time, since one can hold gigabytes."""

import json
import re
import sys
from array import array
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec

from rankwatch.advice.traces.advise import advise_on_traces
from rankwatch.advice.traces.timeline import Timeline, timeline_of
from rankwatch.base.errors import InputError
from rankwatch.base.text import plural, size
from rankwatch.readers.analysis import LISTED_PROBLEMS, Analysis
from rankwatch.readers.files import as_text, blocks_of
from rankwatch.schema.rank import MAX_RANKS
from rankwatch.schema.traces import Trace

READS = "torch.profiler traces"
SOURCE = "the traces"
MAX_EVENT_BYTES = 16 << 20  # An event with its shapes and its stack has a few kilobytes.
MAX_DAMAGED_EVENTS = 10_000  # The profiler leaves some names unescaped. Many more than that, and it is no trace.
MAX_KEPT_EVENTS = 4_000_000  # Of one trace, at 16 bytes each. A trace of 4 GiB has about as many kernels.

_START = re.compile(r'"traceEvents"\s*:\s*\[')
# It can't be inside a string, where a quote is escaped.
_BETWEEN_EVENTS = re.compile(r'\}\s*,\s*(?=\{\s*"(?:ph|name|cat|args|pid|tid|ts|dur|id|bp|s)")')
_LAST_CUT_WITHIN = 16 * 1024
_RANK_IN_NAME = re.compile(r"(?:rank|worker)[_.-]?(\d{1,5})(?!\d)")
_SYNCS = ("cudaStreamSynchronize", "cudaDeviceSynchronize", "cudaEventSynchronize", "hipStreamSynchronize")
_TRANSFERS = ("send", "recv")


class _Arguments(msgspec.Struct):
    collective: str = msgspec.field(default="", name="Collective name")
    group: str | int = msgspec.field(default="", name="Process Group Name")
    members: str | list[int] = msgspec.field(default="", name="Process Group Ranks")


class _Event(msgspec.Struct, gc=False):
    cat: str = ""
    name: str = ""
    ts: float = 0.0
    dur: float = -1.0
    args: msgspec.Raw = msgspec.Raw(b"{}")


_DECODER = msgspec.json.Decoder(list[_Event], strict=False)


def recognizes(start: str) -> bool:
    return bool(_START.search(start)) or ('"schemaVersion"' in start[:1000] and '"deviceProperties"' in start[:1000])


def read_files(paths: list[Path]) -> Analysis:
    timelines: list[Timeline] = []
    problems, cut = [], 0
    given = set(paths)
    for path in paths:
        if path.suffix == ".gz" and path.with_suffix("") in given:  # Its unpacked copy is read, and counts once.
            continue
        try:
            trace = _Reader(path).read()
        except InputError as error:
            problems.append(str(error))
        else:
            timelines.append(timeline_of(trace))
            cut += not trace.is_whole
    if not timelines:
        raise InputError(problems[0])
    notes = [f"Left out: {problem}." for problem in problems[:LISTED_PROBLEMS]]
    notes += [f"{plural(cut, 'trace')} ended early or had damaged events. The figures are of the rest."] if cut else []
    if nameless := [index for index, each in enumerate(timelines) if each.rank is None]:
        taken = {each.rank for each in timelines}
        for index, rank in zip(nameless, (rank for rank in range(2 * len(paths)) if rank not in taken), strict=False):
            timelines[index] = replace(timelines[index], rank=rank)
        notes += ["Traces that don't name their rank are numbered in the order of their files."] * (len(timelines) > 1)
    ranks, advice = advise_on_traces(timelines)
    return Analysis([], tuple(notes), advice, ranks)


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._info = ""
        self._damaged = 0
        self._has_end = False

    def read(self) -> Trace:
        names = "communication", "computation", "copies", "host_syncs", "fetches", "steps"
        spans = {name: array("d") for name in names}
        collectives: list[tuple[str, str] | None] = []
        known: dict[tuple[str, str] | None, tuple[str, str] | None] = {}
        count = 0
        for events in self._batches():
            count += len(events)
            for event in events:
                if 0 <= event.dur < sys.maxsize and abs(event.ts) < sys.maxsize and (field := _field_of(event)):
                    spans[field].extend((event.ts, event.ts + event.dur))
                    if field == "communication":
                        key = _collective(event)
                        collectives.append(known.setdefault(key, key))
            if sum(map(len, spans.values())) > 2 * MAX_KEPT_EVENTS:
                raise InputError(f"{self._path} has over {MAX_KEPT_EVENTS:,} kernels, the limit. Record fewer steps")
        if not count:
            raise InputError(f"{self._path} is a trace with no events that can be read")
        named = _RANK_IN_NAME.search(self._path.name) or _RANK_IN_NAME.search(self._path.parent.name)
        rank, world_size = self._number("rank"), self._number("world_size")
        return Trace(
            file=str(self._path),
            rank=int(named[1]) if rank is None and named else rank,
            world_size=world_size,
            collectives=collectives,
            is_whole=self._has_end and not self._damaged,
            **spans,
        )

    def _number(self, key: str) -> int | None:
        match = re.search(rf'"{key}"\s*:\s*(\d{{1,5}})\b', self._info)
        return int(match[1]) if match and int(match[1]) <= MAX_RANKS else None

    def _batches(self) -> Iterator[list[_Event]]:
        """Cuts the list of events between two of them after each block, and decodes what is before the cut."""
        text, has_begun = "", False
        for block in blocks_of(self._path):
            searched, text = max(len(text) - 100, 0), text + as_text(block)
            if len(text) > MAX_EVENT_BYTES:
                raise InputError(f"{self._path} has no event within {size(MAX_EVENT_BYTES)}, so it is no trace")
            if not has_begun:
                if (start := _START.search(text, searched)) is None:
                    continue
                self._note_rank(text[: start.start()])
                text, searched, has_begun = text[start.end() :], 0, True
            near_end = max(len(text) - _LAST_CUT_WITHIN, searched)
            cuts = list(_BETWEEN_EVENTS.finditer(text, near_end)) or list(_BETWEEN_EVENTS.finditer(text, searched))
            if cuts:
                yield self._decode(text[: cuts[-1].start() + 1])
                text = text[cuts[-1].end() :]
        yield self._decode(text) if has_begun else []

    def _decode(self, text: str) -> list[_Event]:
        try:
            return _DECODER.decode(f"[{text}]")
        except (msgspec.DecodeError, RecursionError):
            self._note_rank(text)
        # It has the end of the list, or a damaged event. Take them one by one.
        events, decoder, end = [], json.JSONDecoder(strict=False), 0
        for start in (len(text) - len(text.lstrip()), *(cut.end() for cut in _BETWEEN_EVENTS.finditer(text))):
            if start < end:
                continue
            try:
                fields, end = decoder.raw_decode(text, start)
                self._has_end = text[end : end + 100].lstrip(", \t\r\n").startswith("]")
                events += _DECODER.decode(json.dumps([fields]))
            except (ValueError, RecursionError, msgspec.DecodeError):
                self._damaged += 1
                if self._damaged > MAX_DAMAGED_EVENTS:
                    raise InputError(f"{self._path} has over {MAX_DAMAGED_EVENTS:,} damaged events") from None
        return events

    def _note_rank(self, text: str) -> None:
        self._info = self._info or text.partition('"distributedInfo"')[2]


def _field_of(event: _Event) -> str | None:
    """The field of `Trace` that an event belongs in. Torch 1.x spelled the categories differently."""
    category, name = event.cat, event.name
    if category in ("kernel", "Kernel"):
        return "communication" if name.startswith("nccl") else "computation"
    if category in ("gpu_memcpy", "gpu_memset", "Memcpy", "Memset"):
        return "copies"
    if category in ("cuda_runtime", "Runtime"):
        return "host_syncs" if name in _SYNCS else None
    if category == "gpu_user_annotation":
        return None
    if name.startswith("ProfilerStep#"):
        return "steps"
    return "fetches" if name.startswith("enumerate(DataLoader)") else None


def _collective(event: _Event) -> tuple[str, str] | None:
    """The process group and the operation of an NCCL kernel. Torch names the group from 2.2 on."""
    try:
        arguments = msgspec.json.decode(event.args, type=_Arguments)
    except (msgspec.DecodeError, RecursionError):
        arguments = _Arguments()
    if arguments.collective in _TRANSFERS:
        return None
    return f"{arguments.group} {arguments.members}".strip()[:200], event.name[:100].partition("(")[0]
