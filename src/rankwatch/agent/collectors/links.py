"""Reads the node's network interfaces and InfiniBand ports from sysfs."""

from collections import deque
from pathlib import Path

from msgspec.structs import replace

from rankwatch.schema.report import Link

READ_EVERY_SECONDS = 5.0  # Each InfiniBand counter is a query to the adapter's firmware.
KEPT_READINGS = 13  # One minute of readings, over which errors count as recent.
MAX_LINKS = 32  # Bounds the size of a report. A GPU node has about ten.
_ETHERNET_ERRORS = ("rx_errors", "tx_errors", "tx_dropped")  # rx_dropped also counts harmless unknown protocols.
_INFINIBAND_ERRORS = ("symbol_error", "link_downed", "link_error_recovery", "port_rcv_errors", "port_xmit_discards")
_INFINIBAND_WORD_BYTES = 4  # The unit of port_xmit_data and port_rcv_data.


class LinkWatch:
    def __init__(self, classes: Path = Path("/sys/class")) -> None:
        self._classes = classes
        self._readings: deque[tuple[float, dict[str, Link]]] = deque(maxlen=KEPT_READINGS)

    def latest(self, now: float) -> tuple[Link, ...]:
        if not self._readings or now - self._readings[-1][0] >= READ_EVERY_SECONDS:
            links = [*_infiniband(self._classes), *_ethernet(self._classes)][:MAX_LINKS]
            self._readings.append((now, {link.name: self._with_rates(link, now) for link in links}))
        return tuple(self._readings[-1][1].values())

    def _with_rates(self, link: Link, now: float) -> Link:
        earlier = [(at, links[link.name]) for at, links in self._readings if link.name in links]
        if not earlier:
            return link
        (_, first), (last_at, last) = earlier[0], earlier[-1]
        moved = max(_growth(last.sent_bytes, link.sent_bytes), _growth(last.received_bytes, link.received_bytes))
        return replace(link, bytes_per_second=moved / (now - last_at), recent_errors=_growth(first.errors, link.errors))


def _ethernet(classes: Path) -> list[Link]:
    """The physical interfaces that are up, or the virtual ones if there are none.

    A container has only virtual interfaces, while a host may have hundreds that don't matter.
    """
    up = [path for path in sorted(classes.glob("net/*")) if path.name != "lo" and _text(path / "operstate") == "up"]
    return [
        Link(
            name=path.name,
            sent_bytes=_total(path / "statistics", "tx_bytes"),
            received_bytes=_total(path / "statistics", "rx_bytes"),
            errors=_total(path / "statistics", *_ETHERNET_ERRORS),
            speed_bytes_per_second=(_total(path, "speed") or 0) * 1e6 / 8 or None,
        )
        for path in [path for path in up if (path / "device").exists()] or up
    ]


def _infiniband(classes: Path) -> list[Link]:
    links = []
    for port in sorted(classes.glob("infiniband/*/ports/*")):
        sent, received = (_total(port / "counters", name) for name in ("port_xmit_data", "port_rcv_data"))
        gigabits = _text(port / "rate").partition(" ")[0]  # As "400 Gb/sec (4X NDR)".
        links.append(
            Link(
                name=f"{port.parents[1].name}/{port.name}",
                sent_bytes=sent and sent * _INFINIBAND_WORD_BYTES,
                received_bytes=received and received * _INFINIBAND_WORD_BYTES,
                errors=_total(port / "counters", *_INFINIBAND_ERRORS),
                speed_bytes_per_second=float(gigabits) * 1e9 / 8 if gigabits.replace(".", "", 1).isdecimal() else None,
            )
        )
    return links


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _total(folder: Path, *names: str) -> int | None:
    numbers = [int(text) for name in names if (text := _text(folder / name)).isdecimal()]
    return sum(numbers) if numbers else None


def _growth(before: int | None, after: int | None) -> int:
    return max(after - before, 0) if before is not None and after is not None else 0
