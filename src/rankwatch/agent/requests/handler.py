"""The interface of a request handler. Every module in this folder that defines `HANDLER` is found and used."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from rankwatch.agent.console import Console
from rankwatch.agent.ranks.rank_view import RankView
from rankwatch.base.node_folder import NodeFolder
from rankwatch.schema.requests import AnyAnswer, Request

R = TypeVar("R", bound=Request)


@dataclass(frozen=True)
class RequestContext:
    folder: NodeFolder
    console: Console
    ranks: Sequence[RankView]  # Those that were alive when the request came.
    cancelled: threading.Event  # Set when the hub no longer wants the request. A slow handler must look at it.


@dataclass(frozen=True)
class Handler(Generic[R]):
    request: type[R]
    handle: Callable[[R, RequestContext], AnyAnswer]  # Runs on a thread of its own, so it may block.
    in_order: bool = False  # Whether each request waits for the one before it to end.
