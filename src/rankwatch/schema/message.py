"""The base class of the records that agents send in large numbers. The probe imports none of them."""

from typing import Any

import msgspec


class Message(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """A record that is decoded and copied several times faster than a dataclass.

    It must hold no reference cycle, because the garbage collector doesn't track it.
    """

    def whole(self) -> dict[str, Any]:
        """Return all fields as a dict, including those at their defaults. Findings use it for their evidence."""
        return msgspec.structs.asdict(self)
