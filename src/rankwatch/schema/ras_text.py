"""Parses the text form of NCCL's RAS reports, from 2.24 on. An excerpt of a report is enough."""

import re
from dataclasses import dataclass, field, replace

from rankwatch.schema.ras import Communicator, Member, RasReport, Tally

MAX_LINE = 2000  # Characters. RAS writes none longer, so the rest of a line is not searched.
_N = r"(\d{1,19})"
# The headings of a report, in order. One that is out of order starts the next report.
_SECTIONS = (r"NCCL version \d", "Job summary$", r"Communicators\.\.\.", r"Group +Comms ", "Errors$", "Warnings$")
_SECTION = re.compile("|".join(f"({heading})" for heading in _SECTIONS))
_SUMMARY, _TABLE = 2, 4
# Some clusters end every job's log with a "Job summary" of their own, so that heading alone proves nothing.
_SIGNATURE = re.compile(
    r"^[ \t]*(Job summary\s+=+\s+Nodes +Processes|Communicators\.\.\. \(\d|Group +Comms +Nodes +Ranks"
    r"|#\d+-\d+ \([0-9a-f]+\) (MISMATCH|INCOMPLETE|ERROR)|RAS Monitor Mode|(\[.{19}\] )?PEER_DEAD: Process"
    r"|\d+ job process(es are| is) considered dead|Missing communicator data from \d)",
    re.M,
)
_TOTALS = re.compile(rf"(?:\d+ +){{2,4}}{_N}$")
_GROUP_ROW = re.compile(rf"{_N} +\d+ +\d+ +[\d-]+ +{_N} +{_N} +[A-Z]+ +([A-Z,]+)$")
_COMMUNICATOR = re.compile(rf"#{_N}-\d+ \(([0-9a-f]+)\) ([A-Z]+)")
_SILENT = re.compile(rf"(?:Missing communicator data from )?{_N} (?:job process|ranks?$)")
_PROCESS = re.compile(rf"(?:^|PEER_DEAD: )Process {_N} on node (\S+) managing GPUs? {_N}")
_MISSING_RANKS = re.compile(r"The missing ranks?: ([\d, ]+)")
_COUNTS_DIFFER = re.compile(r"Communicator ranks have different (\w+) operation counts")
_WHO = re.compile(rf"(?:{_N} ranks|Rank {_N}) ?(.*?)(?: ?-- (.*))?$")
_PLACE = re.compile(rf"GPU {_N}(?: \(NVML {_N}\))?.* process {_N} on node (\S+)")
_LAUNCHED = re.compile(rf"ha(?:s|ve) (?:launched up to operation {_N}|not launched)")


@dataclass
class _Side:
    """Ranks of which the report says the same, such as "have status INIT"."""

    operation: str
    says: str
    size: int
    members: list[Member] = field(default_factory=list)


@dataclass
class _Block:
    group: int
    kinds: set[str] = field(default_factory=set)
    missing: list[Member] = field(default_factory=list)
    sides: list[_Side] = field(default_factory=list)


class _Draft:
    """One report, as its lines are read."""

    def __init__(self) -> None:
        self.section = 0
        self.blocks: dict[str, _Block] = {}
        self.has_content = False
        self._block: _Block | None = None
        self._operation = ""
        self._sizes: dict[int, int] = {}  # Ranks in a communicator, by group.
        self._job_size = self._silent = 0
        self._processes: list[Member] = []
        self._has_dead = self._is_flagged = False

    def begin(self, section: int) -> None:
        self.section, self._block, self.has_content = section, None, self.has_content or section > 1

    def begin_communicator(self, group: int, name: str, kind: str) -> None:
        self._block, self._operation, self.has_content = self.blocks.setdefault(name, _Block(group)), "", True
        self._block.kinds.add(kind)

    def read(self, line: str) -> None:
        if self.section == _SUMMARY and (found := _TOTALS.match(line)):
            self._job_size = int(found[1])  # The last row has the totals, and its last column is the GPUs.
        elif self.section == _TABLE and (found := _GROUP_ROW.match(line)):
            self._sizes[int(found[1])] = int(found[2])
            self._job_size = max(self._job_size, int(found[3]))
            self._is_flagged |= found[4] != "OK"
        elif found := _SILENT.match(line):
            self._silent, self.has_content = max(self._silent, int(found[1])), True
            self._has_dead |= "considered dead" in line
        elif found := _PROCESS.search(line):
            self._processes.append(Member(pid=int(found[1]), host=found[2], gpu=int(found[3])))
            self._has_dead, self.has_content = self._has_dead or "PEER_DEAD" in line, True
        elif self._block is not None:
            self._read_detail(self._block, line)

    def _read_detail(self, block: _Block, line: str) -> None:
        if found := _MISSING_RANKS.match(line):
            block.missing += [Member(rank=int(number)) for number in re.findall(_N, found[1])]
        elif found := _COUNTS_DIFFER.match(line):
            self._operation = found[1]
        elif found := _WHO.match(line):
            count, rank, says, place = found.groups()
            if says:
                block.sides.append(_Side(self._operation, says, int(count or 1)))
            if rank is not None:
                in_list = not says and (not block.sides or len(block.sides[-1].members) >= block.sides[-1].size)
                (block.missing if in_list else block.sides[-1].members).append(_member(int(rank), place or ""))

    def finish(self) -> RasReport:
        processes = list(dict.fromkeys(self._processes))
        for block in self.blocks.values():
            # Before 2.26, a missing rank's number and its process are given apart.
            if len(processes) == len(block.missing) == 1 and block.missing[0].pid is None:
                block.missing = [replace(processes[0], rank=block.missing[0].rank)]
        job_size = max([self._job_size, *self._sizes.values()])
        worlds = [name for name, block in self.blocks.items() if self._sizes.get(block.group, job_size) >= job_size]
        numbers = {
            member.key: member.rank
            for block in map(self.blocks.__getitem__, worlds)
            for member in (*block.missing, *(member for side in block.sides for member in side.members))
            if member.pid is not None
        }
        communicators = [_communicator(name, block, numbers, name in worlds) for name, block in self.blocks.items()]
        return RasReport(
            communicators=tuple(communicators),
            unresponsive=tuple(replace(member, job_rank=numbers.get(member.key)) for member in processes),
            unresponsive_count=max(self._silent, len(processes)),
            has_dead=self._has_dead,
            is_cut_short=self._is_flagged and not self.blocks,
            launched=sum(tally.launched * tally.size for each in communicators for tally in each.tallies),
        )


def is_text(text: str) -> bool:
    return _SIGNATURE.search(text) is not None


def parse_text(text: str) -> list[RasReport]:
    """Every report in the text, in order. Lines that are no part of one are skipped."""
    drafts = [_Draft()]
    for line in filter(None, (line[:MAX_LINE].strip() for line in text.splitlines())):
        if heading := _SECTION.match(line):
            if (section := heading.lastindex or 0) <= drafts[-1].section:
                drafts.append(_Draft())
            drafts[-1].begin(section)
        elif found := _COMMUNICATOR.match(line):
            name, kind = found[2].lstrip("0"), found[3]
            if name in drafts[-1].blocks and kind in drafts[-1].blocks[name].kinds:
                drafts.append(_Draft())
            drafts[-1].begin_communicator(int(found[1]), name, kind)
        else:
            drafts[-1].read(line)
    return [draft.finish() for draft in drafts if draft.has_content]


def _member(rank: int, place: str) -> Member:
    found = _PLACE.match(place)
    if found is None:
        return Member(rank=rank)
    return Member(rank=rank, gpu=int(found[2] or found[1]), pid=int(found[3]), host=found[4])


def _communicator(
    name: str, block: _Block, numbers: dict[tuple[object, ...], int | None], is_world: bool
) -> Communicator:
    def numbered(members: list[Member]) -> tuple[Member, ...]:
        return tuple(replace(each, job_rank=each.rank if is_world else numbers.get(each.key)) for each in members)

    tallies = [
        Tally(operation=side.operation, launched=int(found[1] or 0), size=side.size, members=numbered(side.members))
        for side in block.sides
        if (found := _LAUNCHED.match(side.says))
    ]
    errors = [
        (side.says.removeprefix("reported "), numbered(side.members))
        for side in block.sides
        if side.says.startswith("reported ")
    ]
    absent = [member for side in block.sides if side.says.endswith(("NOCOMM", "UNKNOWN")) for member in side.members]
    return Communicator(
        hash=name,
        tallies=tuple(tallies),
        unresponsive=numbered(block.missing),
        absent=numbered(absent),
        is_changing=any(" status " in side.says for side in block.sides),
        errors=tuple(errors or [("an error", ())] * ("ERROR" in block.kinds)),
    )
