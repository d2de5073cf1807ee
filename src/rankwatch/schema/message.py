"""The base of the records that agents send by the thousand. The probe imports none of them."""

from typing import Any

import msgspec


class Message(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """It is decoded and copied several times faster than a dataclass. It holds no cycle, so the collector skips it."""

    def whole(self) -> dict[str, Any]:
        """With the fields that are at their defaults too, for a finding's evidence."""
        return msgspec.structs.asdict(self)
