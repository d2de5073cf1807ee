"""Starts the hub on this node, keeps it running, and announces it in the job's store."""

import ipaddress
import logging
import os
import re
import secrets
import socket
import subprocess
import time
from contextlib import suppress

import msgspec

from rankwatch.agent.console import Console
from rankwatch.agent.ranks.ranks import Ranks
from rankwatch.agent.uplink.hub_source import Contact, HubAnnouncement, HubSource
from rankwatch.agent.uplink.store import Backoff, StoreCall
from rankwatch.base.helpers import helper_environment, module_command
from rankwatch.base.log import MAX_TRACEBACK_LINES, hide, redact
from rankwatch.base.node_folder import NodeFolder
from rankwatch.base.text import encodable
from rankwatch.schema.hub_files import HUB_ADDRESSES, HUB_PLAN, HubAddresses, HubPlan, NamedBy
from rankwatch.schema.report import HubFacts
from rankwatch.schema.settings import MAX_NAME_LENGTH
from rankwatch.schema.slot import Launch, Store

MAX_CRASHES = 3  # A hub that has raised this often would raise again. One that was killed is always restarted.
START_RETRY_SECONDS = 2.0  # After the node had no room for the hub's process.
_JOB_IDS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "TORCHELASTIC_RUN_ID")
STDERR_FILE = "hub-stderr"  # In the node folder. It shows why a hub failed before it had a log.

_log = logging.getLogger(__name__)


class LocalHub(HubSource):
    """The hub of rank 0's node, started here and restarted at the same addresses."""

    is_local = True

    def __init__(
        self, folder: NodeFolder, ranks: Ranks, console: Console, *, many_nodes: bool, replaces: HubFacts | None = None
    ) -> None:
        super().__init__()
        self._folder, self._ranks, self._console = folder, ranks, console
        launch = ranks.launch
        if folder.read(HUB_PLAN) is None:
            settings = launch.settings
            token = settings.token or secrets.token_urlsafe(24)
            run, named_by = (replaces.run, NamedBy.USER) if replaces else _run_name(launch)
            plan = HubPlan(
                settings=settings,
                run=run,
                token=token,
                many_nodes=many_nodes,
                run_folder=replaces.run_folder if replaces else None,
                named_by=named_by,
            )
            folder.write(HUB_PLAN, msgspec.json.encode(plan))
        self._plan = msgspec.json.decode(folder.read(HUB_PLAN) or b"", type=HubPlan)
        hide(self._plan.token, *self._plan.settings.secrets())
        self._process: subprocess.Popen[bytes] | None = None
        self._crashes = 0
        self._retry_start_at: float | None = None  # Set while the hub's process can't be started.
        self._announcing: StoreCall | None = None
        self._announced_in: Store | None = None  # Where the last announcement went.
        self._backoff: Backoff | None = None  # Set while announcing there fails.

    def contact(self) -> Contact | None:
        if self._contact is None:
            self._keep_running()
            if saved := self._folder.read(HUB_ADDRESSES):
                address = msgspec.json.decode(saved, type=HubAddresses).agents
                self._contact = address.reached_at("127.0.0.1"), self._plan.token
                self._address = address
        if self._contact is not None and self._plan.many_nodes:
            self._announce()
        return self._contact

    def failed(self) -> None:
        self._contact = None

    def is_starting(self) -> bool:
        return self._crashes < MAX_CRASHES and self._retry_start_at is None

    def close(self) -> None:
        if self._announcing is not None:
            self._announcing.cancel()

    def _keep_running(self) -> None:
        """Start the hub unless one is running, or it has crashed too often."""
        if self._process is not None:
            if self._process.poll() is None:
                return
            _log.warning("the hub, pid %d, exited with status %d", self._process.pid, self._process.returncode)
            if self._process.returncode > 0:
                self._note_crash()
            self._process = None
        is_due = time.monotonic() >= (self._retry_start_at or 0.0)
        if is_due and self._crashes < MAX_CRASHES and not self._folder.is_locked("hub"):
            self._start()

    def _start(self) -> None:
        had_died = self._folder.read(HUB_ADDRESSES) and not self._crashes
        command = module_command("rankwatch.hub", str(self._folder.path))
        try:
            with (self._folder.path / STDERR_FILE).open("wb") as stderr:
                process = subprocess.Popen(command, stderr=stderr, env=helper_environment(), start_new_session=True)
        except OSError as error:
            if self._retry_start_at is None:
                _log.error("can't start the hub: %s", error)
                self._console.say(f"can't start the hub ({error}). Training goes on, and it is tried again.")
            self._retry_start_at = time.monotonic() + START_RETRY_SECONDS
            return
        self._process, self._retry_start_at = process, None
        _log.info("started the hub as pid %d", process.pid)
        if had_died:
            self._console.say("the hub had died, and was restarted.")

    def _note_crash(self) -> None:
        self._crashes += 1
        lines = (self._folder.read(STDERR_FILE) or b"").decode(errors="replace").strip().split("\n")
        for line in lines[-MAX_TRACEBACK_LINES:]:
            _log.error("the hub's stderr: %s", line)
        if self._crashes == 1:
            self._console.say(f"the hub failed ({redact(lines[-1])}). Training goes on.")

    def _announce(self) -> None:
        """Put the hub's address in the job's store, where other nodes' agents look for it. It doesn't block."""
        if self._announcing is not None:
            if (result := self._announcing.result()) is None:
                return
            self._announcing = None
            self._backoff = None if result else self._backoff or Backoff()
            if self._backoff is not None:
                self._backoff.postpone()
        store = self._ranks.launch.store  # A restart may bring a new one.
        if store is None:
            return
        if store != self._announced_in:
            self._backoff = None
        if store != self._announced_in or (self._backoff is not None and self._backoff.is_due()):
            host = None if self._address.is_every_interface else self._address.host
            token = None if self._plan.settings.token else self._plan.token
            notice = HubAnnouncement(
                host, socket.gethostname(), self._address.port, token, () if host else _address_towards(store)
            )
            self._announcing = StoreCall(store, msgspec.json.encode(notice).decode())
            self._announced_in = store
            where = store.path or f"{store.host}:{store.port}"
            _log.info("announcing the hub at %s in the store at %s", self._address, where)


def _address_towards(store: Store) -> tuple[str, ...]:
    """This node's address on the route to the store, or nothing if that is loopback or unknown.

    Connecting a datagram socket picks the route and sends nothing.
    """
    with suppress(OSError):
        family, kind, _, _, target = socket.getaddrinfo(store.host, store.port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route:
            route.connect(target)
            address = route.getsockname()[0]
            return () if ipaddress.ip_address(address).is_loopback else (address,)
    return ()


def _run_name(launch: Launch) -> tuple[str, NamedBy]:
    """The name that was set, or the scheduler's job id, or else the script and the time.

    torchrun's default, `none` or a UUID, is no id.
    """
    if launch.settings.run:
        return launch.settings.run, NamedBy.USER
    for variable in _JOB_IDS:
        if (name := os.environ.get(variable)) and not re.fullmatch(r"none|[0-9a-f-]{36}", name):
            return encodable(name[:MAX_NAME_LENGTH]), NamedBy.SLURM if variable == "SLURM_JOB_ID" else NamedBy.SCHEDULER
    return f"{launch.script[:100] or 'python'}-{time.strftime('%Y%m%d-%H%M%S')}", NamedBy.TIME
