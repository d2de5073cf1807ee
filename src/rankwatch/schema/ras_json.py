"""Parses the JSON form of NCCL's RAS reports, which NCCL has had since 2.28.7."""

import json
import re
from dataclasses import dataclass, field

import msgspec

from rankwatch.base.errors import InputError
from rankwatch.schema.ras import Communicator, Member, RasReport, Tally

_START = re.compile(r'\{\s*"')
_MISSING_COMMA = re.compile(r'("nvml_dev":\s*-?\d+)(\s+"status")')  # Before 2.29.2, in `missing_ranks`.
_IN_PROGRESS = 7
# The values of ncclResult_t.
_ERRORS = {
    1: "a CUDA error",
    2: "a system error",
    3: "an internal error",
    4: "an invalid argument",
    5: "invalid usage",
    6: "a remote error",
}


@dataclass(frozen=True)
class _Status:
    init_state: int = 0
    async_error: int = 0
    finalize_called: bool = False
    destroy_flag: bool = False
    abort_flag: bool = False
    unresponsive: bool = False
    considered_dead: bool = False


@dataclass(frozen=True)
class _Rank:
    rank: int
    host: str | None = None
    pid: int | None = None
    cuda_dev: int | None = None
    nvml_dev: int | None = None
    status: _Status = _Status()
    collective_counts: dict[str, int] = field(default_factory=dict)

    @property
    def place(self) -> tuple[str | None, int | None, int | None]:
        if self.pid is None or self.pid <= 0:  # RAS doesn't know the process.
            return None, None, None
        return self.host, self.pid, self.cuda_dev if self.nvml_dev is None else self.nvml_dev


@dataclass(frozen=True)
class _Communicator:
    hash: str = ""
    size: int = 0
    ranks: list[_Rank] = field(default_factory=list)
    missing_ranks: list[_Rank] = field(default_factory=list)

    @property
    def everyone(self) -> list[_Rank]:
        return [*self.ranks, *self.missing_ranks]


@dataclass(frozen=True)
class _Report:
    communicators: list[_Communicator]
    timestamp: str = ""


def is_json(text: str) -> bool:
    return bool(re.search(r'"communicators"\s*:\s*\[', text)) and ('"nccl_version"' in text or '"ranks"' in text)


def parse_json(text: str) -> list[RasReport]:
    """Every report in the text, in order. Anything between them, such as a shell's prompt, is skipped."""
    text, at = _MISSING_COMMA.sub(r"\1,\2", text), 0
    reports: list[RasReport] = []
    while start := _START.search(text, at):
        try:
            content, at = json.JSONDecoder().raw_decode(text, start.start())
            if "communicators" in content:
                reports.append(_report(msgspec.convert(content, _Report)))
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            if reports:  # The last of several was cut short.
                break
            raise InputError(f"its JSON is cut short or damaged ({error})") from None
    return reports


def _report(raw: _Report) -> RasReport:
    places = {rank.place for each in raw.communicators for rank in each.everyone} - {(None, None, None)}
    world = max(raw.communicators, key=lambda each: max(each.size, len(each.everyone)), default=_Communicator())
    is_whole = max(world.size, len(world.everyone)) >= len(places)
    numbers = {rank.place: rank.rank for rank in world.everyone if is_whole and rank.place in places}
    communicators = [_communicator(each, numbers, is_world=is_whole and each is world) for each in raw.communicators]
    return RasReport(
        communicators=tuple(communicators),
        unresponsive_count=len({member.key for each in communicators for member in each.unresponsive}),
        has_dead=any(rank.status.considered_dead for each in raw.communicators for rank in each.missing_ranks),
        is_complete=True,
        timestamp=raw.timestamp,
        launched=sum(sum(rank.collective_counts.values()) for each in raw.communicators for rank in each.ranks),
    )


def _communicator(
    raw: _Communicator, numbers: dict[tuple[str | None, int | None, int | None], int], *, is_world: bool
) -> Communicator:
    def member(rank: _Rank) -> Member:
        host, pid, gpu = rank.place
        number = rank.rank if is_world else numbers.get(rank.place)
        return Member(rank=rank.rank, job_rank=number, host=host, pid=pid, gpu=gpu)

    counts: dict[tuple[str, int], list[Member]] = {}
    errors: dict[str, list[Member]] = {}
    for rank in raw.ranks:
        own = member(rank)
        for count in rank.collective_counts.items():
            counts.setdefault(count, []).append(own)
        for code in {rank.status.init_state, rank.status.async_error} - {0, _IN_PROGRESS}:
            errors.setdefault(_ERRORS.get(code, f"error {code}"), []).append(own)
    silent = [rank.status.unresponsive or rank.status.considered_dead for rank in raw.missing_ranks]
    states = {
        (own.init_state == _IN_PROGRESS, own.finalize_called, own.destroy_flag, own.abort_flag)
        for own in (rank.status for rank in raw.ranks)
    }
    missing = list(zip(map(member, raw.missing_ranks), silent, strict=True))
    return Communicator(
        hash=raw.hash.removeprefix("0x").lstrip("0"),
        tallies=tuple(
            Tally(operation=operation, launched=launched, size=len(members), members=tuple(members))
            for (operation, launched), members in counts.items()
        ),
        unresponsive=tuple(own for own, is_silent in missing if is_silent),
        absent=tuple(own for own, is_silent in missing if not is_silent),
        is_changing=len(states) > 1 or not all(silent),
        errors=tuple((error, tuple(members)) for error, members in errors.items()),
    )
