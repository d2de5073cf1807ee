"""Chooses the hub that this agent reports to, and posts its reports there."""

import time
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException

import msgspec

from rankwatch.agent.console import Console
from rankwatch.agent.ranks.ranks import Ranks
from rankwatch.agent.uplink.hub_source import HubSource
from rankwatch.agent.uplink.local_hub import LocalHub
from rankwatch.agent.uplink.remote_hub import RemoteHub
from rankwatch.base.log import hide
from rankwatch.base.node_folder import NodeFolder
from rankwatch.schema.hub_files import HUB_PLAN
from rankwatch.schema.report import REPORT_ROUTE, HubFacts, NodeReport, Reply
from rankwatch.schema.settings import Address

TIMEOUT_SECONDS = 3.0  # The agent's loop is blocked meanwhile. A report that times out is sent again.
SAY_AFTER_SECONDS = 30.0  # Before warning of an unreachable hub. Finding it takes two imports of torch in a row.

_decode_reply = msgspec.msgpack.Decoder(Reply).decode


def choose_hub(folder: NodeFolder, ranks: Ranks, console: Console, *, waited: bool) -> HubSource | None:
    """Decide whether this agent starts the hub, looks for another node's, or uses the one in the settings.

    Returns None while it is too early to tell whether rank 0, or every rank, is on this node.
    """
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
    if folder.read(HUB_PLAN) is not None:  # An earlier agent ran the hub here. It stays, even if rank 0 has moved.
        return LocalHub(folder, ranks, console, many_nodes=many_nodes)
    if not first_is_here or (many_nodes and launch.elastic):
        return RemoteHub(ranks)
    return LocalHub(folder, ranks, console, many_nodes=many_nodes or launch.elastic)


class HubLink:
    def __init__(self, source: HubSource, console: Console) -> None:
        self.source = source
        self._console = console
        self._connection: HTTPConnection | None = None
        self._address: Address | None = None
        self._reached_at = time.monotonic()
        self._said = False
        self.ever_reached = False
        self.facts: HubFacts | None = None  # From the last reply.
        self.problem = ""  # Why the last report got no reply.

    def send(self, report: NodeReport) -> Reply | None:
        """Post a report, and return the hub's reply. Returns None if the hub can't be reached."""
        self.problem = "it is starting" if self.source.is_local else "its address is not in the job's store"
        if contact := self.source.contact():
            try:
                reply = self._post(*contact, msgspec.msgpack.encode(report))
            except (OSError, HTTPException, msgspec.DecodeError) as error:
                self.problem = f"{contact[0]}: {error}"
                self._disconnect()
                self.source.failed()
            else:
                self._reached_at, self.ever_reached, self.facts = time.monotonic(), True, reply.hub
                self.source.answered()
                return reply
        if not self._said and not self.ever_reached and self.silent_seconds() > SAY_AFTER_SECONDS:
            self._said = True
            if not self.source.is_local:
                self._console.say(f"{report.node} can't reach the hub ({self.problem}). Training goes on.")
        return None

    def silent_seconds(self) -> float:
        return time.monotonic() - self._reached_at

    def move(self, source: HubSource) -> None:
        """Report to another hub from now on."""
        self.close()
        self.source = source

    def may_yet_answer(self) -> bool:
        """Whether the hub is still starting, so that a job that has ended should wait for it."""
        return self.source.is_starting()

    def close(self) -> None:
        self._disconnect()
        self.source.close()

    def _post(self, address: Address, token: str, body: bytes) -> Reply:
        if self._connection is None or address != self._address:
            self._disconnect()
            self._connection = HTTPConnection(address.host, address.port, timeout=TIMEOUT_SECONDS)
            self._address = address
            hide(token)
        self._connection.request("POST", REPORT_ROUTE, body, {"Authorization": f"Bearer {token}"})
        response = self._connection.getresponse()
        content = response.read()
        if response.status != HTTPStatus.OK:
            raise HTTPException(content[:200].decode(errors="replace").strip())
        return _decode_reply(content)

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None
