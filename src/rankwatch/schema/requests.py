"""What the hub can ask of an agent, and the answers. Add a new one to `AnyRequest` or `AnyAnswer` too."""

from dataclasses import dataclass

from rankwatch.base.frames import Frame
from rankwatch.base.process import ProcessId
from rankwatch.schema.message import Message
from rankwatch.schema.phases import Phase
from rankwatch.schema.profile import ProfileOrder
from rankwatch.schema.stack_request import RankSnapshot, StackGroup

MAX_CONSOLE_LINES = 200  # Lines that may wait to be printed. Past this, the oldest are dropped.


class Request(Message, frozen=True, kw_only=True, tag=True):
    id: str = ""  # The broker sets it, unless the caller has.


class Answer(Message, frozen=True, kw_only=True, tag=True):
    id: str = ""  # Of the request. The agent sets it.


class Done(Answer, frozen=True):
    """The request was carried out, and has no result."""


class Failed(Answer, frozen=True):
    """The request's handler has raised, and is off."""


class SampleStacks(Request, frozen=True, kw_only=True):
    """Sample a rank's stacks for so long. The answer is `StackSamples`."""

    rank: int
    seconds: int


@dataclass(frozen=True)
class Line:
    """A line of the user's code that was seen in stack samples."""

    frame: Frame
    phase: Phase  # `other` stands for `forward` too, since a stack doesn't tell them apart.
    inner: bool = False  # It ran in a loader worker or on autograd's thread, while the main thread waited.
    source: str = ""


class StackSamples(Answer, frozen=True, kw_only=True):
    samples: int = 0  # 0 if py-spy is missing or denied.
    shares: tuple[tuple[Line, float], ...] = ()  # Each line's share of the time. Waiting for other ranks is left out.


class DumpStacks(Request, frozen=True, kw_only=True):
    """Read the stacks of every rank on the node once. The answer is `NodeStacks`."""

    hung: bool = False  # Also ask the ranks what their devices wait for.


class NodeStacks(Answer, frozen=True, kw_only=True):
    stacks: tuple[StackGroup, ...] = ()
    snapshots: dict[int, RankSnapshot] = {}  # noqa: RUF012 - msgspec copies it. By rank.


class OfferProfile(Request, frozen=True, kw_only=True):
    """Offer the ranks an order for a profile, until the hub cancels it. Their captures come with later reports."""

    order: ProfileOrder


class KillRanks(Request, frozen=True, kw_only=True):
    processes: tuple[ProcessId, ...]


class PrintLine(Request, frozen=True, kw_only=True):
    """Print one message, which may have several lines, on the job's console."""

    text: str


AnyRequest = SampleStacks | DumpStacks | OfferProfile | KillRanks | PrintLine
AnyAnswer = Done | Failed | StackSamples | NodeStacks
