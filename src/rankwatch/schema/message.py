"""The base of the records that agents send by the thousand. The probe imports none of them."""

import msgspec


class Message(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """It is decoded and copied several times faster than a dataclass. It holds no cycle, so the collector skips it."""
