"""The files in a node's folder by which its agent starts the hub, and finds it."""

from dataclasses import dataclass

from rankwatch.schema.settings import Address, Settings

HUB_PLAN = "hub-plan.json"
HUB_ADDRESSES = "hub-seat.json"


@dataclass(frozen=True, kw_only=True)
class HubPlan:
    """What the agent on rank 0's node starts the hub with."""

    settings: Settings
    run: str
    token: str
    many_nodes: bool
    run_folder: str | None = None  # That of a hub on a node that is gone, to go on in if this node can see it.


@dataclass(frozen=True, kw_only=True)
class HubAddresses:
    """What the hub chose, so that agents find it and a restarted hub takes the same place."""

    http: Address
    agents: Address
    run_folder: str | None
