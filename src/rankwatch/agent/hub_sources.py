"""Where an agent gets the hub from: it starts one, finds one through the job's store, or is told."""

import ipaddress
import os
import re
import secrets
import socket
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from rankwatch.agent.console import Console
from rankwatch.agent.ranks import Ranks
from rankwatch.agent.store import StoreCall
from rankwatch.schema.hub_files import HUB_PLAN, HUB_SEAT, HubPlan, HubSeat
from rankwatch.schema.node_folder import NodeFolder
from rankwatch.schema.process import ProcessId, helper_environment, module_command
from rankwatch.schema.report import HubFacts
from rankwatch.schema.settings import MAX_NAME_LENGTH, Address
from rankwatch.schema.slot import Launch, Store

MAX_CRASHES = 3  # A hub that keeps raising won't mend. One that was killed is always restarted.
FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 2.0, 120.0  # Each look in the store imports torch, so they thin out.
STORE_SECONDS = 60.0  # How long a look in the store waits for the hub's entry.
SENIOR_SECONDS = 4.0  # The same on rank 0's node, where an earlier hub's agent has had as long to start as this one.
_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "TORCHELASTIC_RUN_ID")

Contact = tuple[Address, str]  # With the token.


@dataclass(frozen=True)
class Notice:
    """The hub's entry in the job's store."""

    host: str | None  # None: on the same host as the store.
    host_name: str
    port: int
    token: str | None
    addresses: tuple[str, ...] = ()  # Its own, for when the store has moved to another node.


class HubSource:
    """A hub at a fixed address."""

    is_local = False

    def __init__(self, contact: Contact | None = None) -> None:
        self._contact = contact

    def contact(self) -> Contact | None:
        return self._contact

    def failed(self) -> None:
        """The last contact didn't answer."""

    def answered(self) -> None:
        """The last contact did."""

    def is_vacant(self) -> bool:
        """Whether this node should start a hub of its own."""
        return False

    def is_starting(self) -> bool:
        """Whether a job that has ended should wait for this hub."""
        return False

    def close(self) -> None:
        """The agent is about to exit."""


class LocalHub(HubSource):
    """The hub of rank 0's node, started here and restarted in the same seat."""

    is_local = True

    def __init__(
        self, folder: NodeFolder, ranks: Ranks, console: Console, *, many_nodes: bool, heir_to: HubFacts | None = None
    ) -> None:
        super().__init__()
        self._folder, self._ranks, self._console = folder, ranks, console
        launch = ranks.launch
        if folder.read(HUB_PLAN) is None:
            settings = launch.settings
            token = settings.token or secrets.token_urlsafe(24)
            run, run_folder = (
                (heir_to.run, heir_to.run_folder) if heir_to else (settings.run or _run_name(launch), None)
            )
            plan = HubPlan(settings=settings, run=run, token=token, many_nodes=many_nodes, run_folder=run_folder)
            folder.write(HUB_PLAN, msgspec.json.encode(plan))
        self._plan = msgspec.json.decode(folder.read(HUB_PLAN) or b"", type=HubPlan)
        self._process: subprocess.Popen[bytes] | None = None
        self._crashes = 0
        self._announcing: StoreCall | None = None
        self._announced_in: Store | None = None

    def contact(self) -> Contact | None:
        if self._contact is None:
            self._keep_running()
            if saved := self._folder.read(HUB_SEAT):
                address = msgspec.json.decode(saved, type=HubSeat).agents
                host = "127.0.0.1" if address.is_every_interface else address.host
                self._contact = Address(host, address.port), self._plan.token
                self._address = address
        if self._contact is not None and self._plan.many_nodes:
            self._announce()
        return self._contact

    def failed(self) -> None:
        self._contact = None

    def is_starting(self) -> bool:
        return self._crashes < MAX_CRASHES

    def close(self) -> None:
        if self._announcing is not None:
            self._announcing.cancel()

    def _keep_running(self) -> None:
        if self._process is not None:
            if self._process.poll() is None:
                return
            if self._process.returncode > 0:
                self._crashes += 1
                if self._crashes == 1:
                    reason = (self._folder.read("hub.log") or b"").decode(errors="replace").strip().rpartition("\n")[2]
                    self._console.say(f"the hub failed ({reason}). Training goes on.")
            self._process = None
        if self._crashes >= MAX_CRASHES or self._folder.is_locked("hub"):
            return
        if self._folder.read(HUB_SEAT) and not self._crashes:
            self._console.say("the hub had died, and was restarted.")
        with (self._folder.path / "hub.log").open("wb") as log:
            command = module_command("rankwatch.hub", str(self._folder.path))
            self._process = subprocess.Popen(command, stderr=log, env=helper_environment(), start_new_session=True)

    def _announce(self) -> None:
        if self._announcing is not None:
            if (result := self._announcing.result()) is None:
                return
            self._announcing = None
            self._announced_in = self._announced_in if result else None
        store = self._ranks.launch.store  # A restart may bring a new one.
        if store is not None and store != self._announced_in:
            host = None if self._address.is_every_interface else self._address.host
            token = None if self._plan.settings.token else self._plan.token
            notice = Notice(
                host, socket.gethostname(), self._address.port, token, () if host else _address_towards(store)
            )
            self._announcing = StoreCall(store, msgspec.json.encode(notice).decode())
            self._announced_in = store


class RemoteHub(HubSource):
    """The hub of another node. Its entry in the store may be an earlier attempt's, so a failure means asking again.

    An elastic job can put rank 0 on this node. The hub stays where it is, and the place is vacant only if none answers.
    """

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self._ranks = ranks
        self._call: StoreCall | None = None
        self._contacts: list[Contact] = []
        self._ask_at = 0.0
        self._retry_seconds = FIRST_RETRY_SECONDS
        self._attempt: ProcessId | None = None
        self._asked_as_first = False
        self._untried: int | None = None  # How many contacts are yet to fail, of those found since rank 0 came here.

    def contact(self) -> Contact | None:
        launch = self._ranks.launch
        if launch.process != self._attempt and launch.process.state():  # A restart may bring a new store and hub.
            self.close()
            self._attempt, self._call, self._untried = launch.process, None, None
            self._ask_at, self._retry_seconds = 0.0, FIRST_RETRY_SECONDS
        if self._call is not None and (result := self._call.result()) is not None:
            self._call = None
            self._ask_at = time.monotonic() + self._retry_seconds
            self._retry_seconds = min(2 * self._retry_seconds, LAST_RETRY_SECONDS)
            if result and launch.store:
                notice = msgspec.json.decode(result, type=Notice)
                hosts = [notice.host] if notice.host else [launch.store.host, notice.host_name]
                token = launch.settings.token or notice.token or ""
                self._contacts = [(Address(host, notice.port), token) for host in (*hosts, *notice.addresses) if host]
            self._untried = len(self._contacts) if self._asked_as_first else None
        if not self._contacts:
            self.failed()
        return self._contacts[0] if self._contacts else None

    def answered(self) -> None:
        self._untried = None

    def failed(self) -> None:
        self._contacts = self._contacts[1:] + self._contacts[:1]
        self._untried = self._untried and self._untried - 1
        store = self._ranks.launch.store
        if self._call is None and store is not None and time.monotonic() >= self._ask_at:
            self._asked_as_first = self._ranks.has_first(alive=True)
            self._call = StoreCall(store, wait_seconds=SENIOR_SECONDS if self._asked_as_first else STORE_SECONDS)

    def is_vacant(self) -> bool:
        return self._untried == 0 and self._ranks.has_first(alive=True)

    def close(self) -> None:
        if self._call is not None:
            self._call.cancel()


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


def _address_towards(store: Store) -> tuple[str, ...]:
    """To connect a datagram socket sends nothing, and shows which of this node's addresses the route uses."""
    with suppress(OSError):
        family, kind, _, _, target = socket.getaddrinfo(store.host, store.port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route:
            route.connect(target)
            address = route.getsockname()[0]
            return () if ipaddress.ip_address(address).is_loopback else (address,)
    return ()


def _run_name(launch: Launch) -> str:
    """torchrun's own ids, `none` and a random UUID, say nothing."""
    for variable in _JOB_IDS:
        if (name := os.environ.get(variable)) and not re.fullmatch(r"none|[0-9a-f-]{36}", name):
            return name[:MAX_NAME_LENGTH].encode(errors="replace").decode()
    return f"{launch.script[:100] or 'python'}-{time.strftime('%Y%m%d-%H%M%S')}"
