"""The files in a node's folder from which the hub starts, and by which the agent finds it."""

from enum import Enum

from rankwatch.base.records import Record
from rankwatch.schema.settings import Address, Settings

HUB_PLAN = "hub-plan.json"
HUB_ADDRESSES = "hub-seat.json"
COMMAND_FILE = "command.json"  # It holds a `Command`, which a rank writes.


class NamedBy(str, Enum):
    """Where a run's name came from."""

    USER = "user"
    SLURM = "slurm"  # The job id, which all launches in one allocation share.
    SCHEDULER = "scheduler"  # Another scheduler's job id, or torchrun's rendezvous id.
    TIME = "time"  # The script and the time.


class Command(Record, kw_only=True):
    """How the job was started, as one of its ranks sees it. It holds no secret."""

    line: str
    script: str = ""
    arguments: str = ""  # The script's own, without the launcher's, whose ports and hosts change.
    folders: tuple[str, ...] = ()  # Where to look for the code's repository.
    launched_at: float | None = None  # When torchrun started.


class HubPlan(Record, kw_only=True):
    """The arguments with which the agent on rank 0's node starts the hub."""

    settings: Settings
    run: str
    token: str
    many_nodes: bool
    # The folder of a hub whose node is gone. The new hub continues it, if this node can see it.
    run_folder: str | None = None
    named_by: NamedBy = NamedBy.USER


class HubAddresses(Record, kw_only=True):
    """The hub's addresses and run folder, so that agents find it and a restarted hub reuses them."""

    http: Address
    agents: Address
    run_folder: str | None
