"""Decides whether an agent starts the hub, looks for one, or has been told where it is."""

from rankwatch.agent.console import Console
from rankwatch.agent.ranks.ranks import Ranks
from rankwatch.agent.uplink.hub_source import HubSource
from rankwatch.agent.uplink.local_hub import LocalHub
from rankwatch.agent.uplink.remote_hub import RemoteHub
from rankwatch.base.node_folder import NodeFolder
from rankwatch.schema.hub_files import HUB_PLAN


def choose_hub(folder: NodeFolder, ranks: Ranks, console: Console, *, waited: bool) -> HubSource | None:
    """None while it is too early to tell whether rank 0, or every rank, is on this node."""
    launch = ranks.launch
    settings = launch.settings
    if settings.hub and settings.token:
        return HubSource((settings.hub, settings.token))
    info = min((view.info for view in ranks.views.values()), key=lambda info: info.rank.rank)
    rank, world_size = info.rank.rank, info.rank.world_size
    if launch.local_world_size is not None:
        first_is_here, many_nodes = rank == (info.launch.local_rank or 0), launch.local_world_size < world_size
    elif waited or len(ranks.views) >= world_size:
        first_is_here, many_nodes = rank == 0, len(ranks.views) < world_size
    else:
        return None
    if folder.read(HUB_PLAN) is not None:  # This agent is a restarted one, wherever rank 0 has gone since.
        return LocalHub(folder, ranks, console, many_nodes=many_nodes)
    if not first_is_here or (many_nodes and launch.elastic):
        return RemoteHub(ranks)
    return LocalHub(folder, ranks, console, many_nodes=many_nodes or launch.elastic)
