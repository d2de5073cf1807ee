"""Keeps an exception in one part of the agent or the hub from stopping the others. Ranks have their own guard."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from rankwatch.base.log import redact

P = ParamSpec("P")
T = TypeVar("T")
MAX_ERROR_CHARACTERS = 200  # The log has the whole traceback.

_log = logging.getLogger(__name__)


class Guard:
    """Turns a part off when it raises."""

    def __init__(self, name: str, say: Callable[[str], None] | None = None) -> None:
        """`name` names the part in messages, such as "the hang detector". `say` prints a line on the console."""
        self.name, self._say = name, say
        self.problem: str | None = None  # Set once the part has raised.

    def run(self, function: Callable[P, T], *arguments: P.args, **keywords: P.kwargs) -> T | None:
        """Call the function and return its result. Returns None if it raises, or if the part is already off."""
        if self.problem is not None:
            return None
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            _log.exception("%s failed, and is turned off", self.name)
            if self.problem is None:  # Another thread may have been first.
                self.problem = f"{self.name} failed ({_reason(error)}) and is off"
                if self._say is not None:
                    self._say(f"{self.problem}. Training and the rest of rankwatch go on.")
            return None


class StageGuard:
    """Skips a stage of a loop when it raises, and reports each stage's first failure.

    The stage is tried again on the next pass, since a run depends on stages such as saving and announcing.
    """

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._failed: set[str] = set()

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        """`name` names the stage in messages, such as "saving status.json"."""
        try:
            yield
        except Exception as error:
            if name not in self._failed:
                self._failed.add(name)
                _log.exception("%s failed", name)
                self._say(f"{name} failed ({_reason(error)}). Training and the rest of rankwatch go on.")


def _reason(error: Exception) -> str:
    return redact(f"{type(error).__name__}: {error}")[:MAX_ERROR_CHARACTERS]
