"""Finds another node's hub through the job's store."""

import msgspec

from rankwatch.agent.ranks.ranks import Ranks
from rankwatch.agent.uplink.hub_source import Contact, HubAnnouncement, HubSource
from rankwatch.agent.uplink.store import Backoff, StoreCall
from rankwatch.base.process import ProcessId
from rankwatch.schema.settings import Address

STORE_SECONDS = 60.0  # How long a lookup waits for the hub's entry to appear in the store.
# How long a lookup waits on rank 0's node, which starts a hub if it finds none. It is short because the agent of an
# existing hub has had as long to start as this one.
RANK_0_STORE_SECONDS = 4.0


class RemoteHub(HubSource):
    """The hub of another node. Its entry in the store may be stale, so a failure leads to another lookup.

    An elastic job can move rank 0 to this node. The hub then stays where it is, and this node starts one only if no
    address answers.
    """

    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self._ranks = ranks
        self._call: StoreCall | None = None
        self._contacts: list[Contact] = []
        self._backoff = Backoff()
        self._attempt: ProcessId | None = None
        self._asked_as_first = False
        self._untried: int | None = None  # Contacts left to try, of those looked up since rank 0 came here.

    def contact(self) -> Contact | None:
        launch = self._ranks.launch
        if launch.process != self._attempt and launch.process.state():  # A restart may bring a new store and hub.
            self.close()
            self._attempt, self._call, self._untried = launch.process, None, None
            self._backoff = Backoff()
        if self._call is not None and (result := self._call.result()) is not None:
            self._call = None
            self._backoff.postpone()
            if result and launch.store:
                notice = msgspec.json.decode(result, type=HubAnnouncement)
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
        if self._call is None and store is not None and self._backoff.is_due():
            self._asked_as_first = self._ranks.has_first(alive=True)
            self._call = StoreCall(store, wait_seconds=RANK_0_STORE_SECONDS if self._asked_as_first else STORE_SECONDS)

    def is_vacant(self) -> bool:
        return self._untried == 0 and self._ranks.has_first(alive=True)

    def close(self) -> None:
        if self._call is not None:
            self._call.cancel()
