"""Where an agent gets the address of the hub from."""

from dataclasses import dataclass

from rankwatch.schema.settings import Address

Contact = tuple[Address, str]  # With the token.


@dataclass(frozen=True)
class HubAnnouncement:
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
