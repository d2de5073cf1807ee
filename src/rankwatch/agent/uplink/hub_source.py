"""The interface through which an agent gets the hub's address, and the hub's entry in the job's store."""

from dataclasses import dataclass

from rankwatch.schema.settings import Address

Contact = tuple[Address, str]  # The hub's address and its token.


@dataclass(frozen=True)
class HubAnnouncement:
    """The hub's entry in the job's store."""

    host: str | None  # None: on the same host as the store.
    host_name: str
    port: int
    token: str | None
    addresses: tuple[str, ...] = ()  # The hub's own IP addresses, for when the store has moved to another node.


class HubSource:
    """Gives the address of a hub that is fixed in the settings. Subclasses start a hub, or look one up."""

    is_local = False

    def __init__(self, contact: Contact | None = None) -> None:
        self._contact = contact

    def contact(self) -> Contact | None:
        """The address and token to try next, or None if they are not known yet."""
        return self._contact

    def failed(self) -> None:
        """Called when the hub did not answer at the last contact."""

    def answered(self) -> None:
        """Called when the hub answered at the last contact."""

    def is_vacant(self) -> bool:
        """Whether this node should start a hub of its own."""
        return False

    def is_starting(self) -> bool:
        """Whether a job that has ended should wait for this hub."""
        return False

    def close(self) -> None:
        """Called when the agent exits or moves to another hub."""
