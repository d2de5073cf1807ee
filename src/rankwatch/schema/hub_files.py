"""The files in a node's folder that its agent uses to start the hub and to find it."""

from dataclasses import dataclass

from rankwatch.schema.history import NamedBy
from rankwatch.schema.settings import Address, Settings

HUB_PLAN = "hub-plan.json"
HUB_ADDRESSES = "hub-seat.json"


@dataclass(frozen=True, kw_only=True)
class HubPlan:
    """The arguments with which the agent on rank 0's node starts the hub."""

    settings: Settings
    run: str
    token: str
    many_nodes: bool
    # The folder of a hub whose node is gone. The new hub continues it, if this node can see it.
    run_folder: str | None = None
    named_by: NamedBy = NamedBy.USER


@dataclass(frozen=True, kw_only=True)
class HubAddresses:
    """The hub's addresses and run folder, so that agents find it and a restarted hub reuses them."""

    http: Address
    agents: Address
    run_folder: str | None
