"""The requests that the hub can send to an agent, and their answers. List a new one in `AnyRequest` or `AnyAnswer`."""

from dataclasses import dataclass

from rankwatch.base.frames import Frame
from rankwatch.base.process import ProcessId
from rankwatch.schema.message import Message
from rankwatch.schema.phases import Phase
from rankwatch.schema.profile import ProfileOrder
from rankwatch.schema.ras import RasReport
from rankwatch.schema.stack_request import RankSnapshot, StackGroup

MAX_CONSOLE_LINES = 200  # Lines that may wait to be printed. Past this, the oldest are dropped.


class Request(Message, frozen=True, kw_only=True, tag=True):
    id: str = ""  # The broker sets it, unless the caller has.


class Answer(Message, frozen=True, kw_only=True, tag=True):
    id: str = ""  # The request's id. The agent sets it.


class Done(Answer, frozen=True):
    """The request was carried out, and has no result."""


class Failed(Answer, frozen=True):
    """The request's handler raised an exception, and has been turned off."""


class SampleStacks(Request, frozen=True, kw_only=True):
    """Sample a rank's stacks for `seconds`. The answer is `StackSamples`."""

    rank: int
    seconds: int


@dataclass(frozen=True)
class Line:
    """A line that was seen in stack samples: the user's, or else an installed package's."""

    frame: Frame
    phase: Phase  # `other` stands for `forward` too, since a stack doesn't tell them apart.
    inner: bool = False  # It ran in a loader worker or on autograd's thread, while the main thread waited.
    source: str = ""
    thread: str | None = None  # Set if this background thread held the GIL at the line, in whatever phase.


class StackSamples(Answer, frozen=True, kw_only=True):
    samples: int = 0  # 0 if py-spy is missing or denied.
    shares: tuple[tuple[Line, float], ...] = ()  # Each line's share of the time. Waiting for other ranks is left out.
    loader_busy_ratio: float | None = None  # Of a worker or of the threads that make batches. None if there are none.


class DumpStacks(Request, frozen=True, kw_only=True):
    """Read the stacks of every rank on the node once. The answer is `NodeStacks`."""

    hung: bool = False  # Also ask the ranks what their devices wait for.
    ras_ranks: tuple[int, ...] = ()  # The agents of these ranks also ask NCCL's RAS.


class NodeStacks(Answer, frozen=True, kw_only=True):
    stacks: tuple[StackGroup, ...] = ()
    snapshots: dict[int, RankSnapshot] = {}  # noqa: RUF012 - msgspec copies it. By rank.
    ras: RasReport | None = None


class OfferProfile(Request, frozen=True, kw_only=True):
    """Make a profile order available to the ranks until the hub cancels it. Their captures come in later reports."""

    order: ProfileOrder


class KillRanks(Request, frozen=True, kw_only=True):
    processes: tuple[ProcessId, ...]


class PrintLine(Request, frozen=True, kw_only=True):
    """Print one message, which may have several lines, on the job's console."""

    text: str


AnyRequest = SampleStacks | DumpStacks | OfferProfile | KillRanks | PrintLine
AnyAnswer = Done | Failed | StackSamples | NodeStacks
