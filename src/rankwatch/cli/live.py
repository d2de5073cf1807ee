"""Finds the hub of a live job, for the commands that talk to one."""

import argparse
import http.client
import os
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TypeVar
from urllib.parse import urlsplit

import msgspec

from rankwatch.base.errors import InputError
from rankwatch.base.node_folder import NodeFolder, bases, name_prefix
from rankwatch.schema.hub_files import HUB_ADDRESSES, HUB_PLAN, HubAddresses, HubPlan
from rankwatch.schema.settings import read_settings

T = TypeVar("T")
TIMEOUT_SECONDS = 30.0  # The hub takes up to half of this to gather stacks.


@dataclass(frozen=True)
class LiveHub:
    url: str
    token: str | None = field(default=None, repr=False)
    run: str | None = None  # Known for a job on this node.

    def get(self, route: str) -> bytes:
        return self._ask("GET", route, None)

    def post(self, route: str, body: bytes) -> bytes:
        return self._ask("POST", route, body)

    def decode(self, content: bytes, kind: type[T]) -> T:
        try:
            return msgspec.json.decode(content, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise InputError(f"{self.url} is no hub of this release. Use the rankwatch that the job uses") from None

    def _ask(self, method: str, route: str, body: bytes | None) -> bytes:
        """Send a request, and return the body. It uses no proxy and follows no redirect, so the token can't leak."""
        url = urlsplit(self.url)
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        headers = {"Content-Type": "application/json"} if body is not None else {}
        if self.token:
            headers["Authorization"] = f"Bearer {self.token}"
        try:
            connection = kind(url.hostname or "", url.port, timeout=TIMEOUT_SECONDS)
            try:
                connection.request(method, url.path + route, body, headers)
                response = connection.getresponse()
                content = response.read()
            finally:
                connection.close()
        except (OSError, http.client.HTTPException, UnicodeError) as error:
            raise InputError(f"no job answers at {self.url} ({getattr(error, 'strerror', None) or error})") from None
        if response.status == http.HTTPStatus.UNAUTHORIZED:
            raise InputError(f"{self.url} needs the job's token. Set RANKWATCH_TOKEN, or run this on rank 0's node")
        if response.status >= http.HTTPStatus.MULTIPLE_CHOICES:
            raise InputError(f"{self.url} answered {response.status}: {content[:200].decode(errors='replace').strip()}")
        return content


def add_url_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help="the job's address, such as http://node-0:29590 (default: the job on this node)")


def find_hub(url: str | None) -> LiveHub:
    """The hub at `url`, or with no `url` that of the user's only job on this node."""
    local = local_hubs()
    if url is not None:
        url = _base_of(url)
        known = next((hub for hub in local if hub.url == url.replace("//localhost:", "//127.0.0.1:")), None)
        return known or LiveHub(url, read_settings({}, os.environ).token)
    if not local:
        raise InputError("no job of yours has its rank 0 on this node. Give --url, or try `rankwatch report`")
    if len(local) > 1:
        choices = ", ".join(f"{hub.url} ({hub.run})" for hub in local)
        raise InputError(f"several jobs are running here. Choose one with --url: {choices}")
    return local[0]


def _base_of(url: str) -> str:
    """The hub's base URL, from a URL that the job printed or from HOST:PORT."""
    with suppress(ValueError):
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username:
            return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/metrics')}"
    raise InputError(f"--url must be an address such as http://node-0:29590, not {url!r}")


def local_hubs() -> list[LiveHub]:
    """The running hubs of this user's jobs on this node, found through their node folders."""
    hubs = []
    for base in set(bases()):
        for path in base.glob(name_prefix() + "*"):
            folder = NodeFolder(path)
            with suppress(OSError, msgspec.DecodeError):
                if (
                    path.lstat().st_uid == os.getuid()
                    and (saved := folder.read(HUB_ADDRESSES))
                    and folder.is_locked("hub")
                ):
                    address = msgspec.json.decode(saved, type=HubAddresses).http
                    plan = msgspec.json.decode(folder.read(HUB_PLAN) or b"", type=HubPlan)
                    hubs.append(LiveHub(f"http://{address.reached_at('127.0.0.1')}", plan.token, plan.run))
    return sorted(hubs, key=lambda hub: hub.url)
