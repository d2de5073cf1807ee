"""Turns off one part of the agent or the hub when it raises, so that the others go on. Ranks have their own guard."""

import logging
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from rankwatch.base.log import redact

P = ParamSpec("P")
T = TypeVar("T")
MAX_ERROR_CHARACTERS = 200  # The log has the whole traceback.

_log = logging.getLogger(__name__)


class Guard:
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
                reason = redact(f"{type(error).__name__}: {error}")[:MAX_ERROR_CHARACTERS]
                self.problem = f"{self.name} failed ({reason}) and is off"
                if self._say is not None:
                    self._say(f"{self.problem}. Training and the rest of rankwatch go on.")
            return None
