"""The functions that a training script calls. Torch is imported only by `init()`."""

from __future__ import annotations

import os
from contextlib import ContextDecorator
from typing import TYPE_CHECKING

from rankwatch.base.text import say
from rankwatch.schema.settings import read_settings, unknown_variables

if TYPE_CHECKING:
    from rankwatch.probe.probe import Probe

_probe: Probe | None = None


def init(**settings: object) -> None:
    """Start watching this process. A second call does nothing.

    Each keyword can also be set by a `RANKWATCH_*` environment variable, which overrides it. A bad value raises
    `SettingError`. No other exception is ever raised.
    """
    global _probe
    if _probe is not None and _probe.armed:
        return
    chosen = read_settings(settings, os.environ)
    if chosen.disable:
        return
    if os.environ.get("LOCAL_RANK", "0") == "0":
        for warning in unknown_variables(os.environ):
            say(warning)
    try:
        from rankwatch.probe.probe import Probe

        _probe = _probe or Probe()
        _probe.arm(chosen)
    except Exception as error:
        say(f"could not start ({type(error).__name__}: {error}). Training goes on unwatched.")


def step(samples: int | None = None, tokens: int | None = None) -> None:
    """End a step by hand. From the first call on, optimizers no longer end steps."""
    if _probe is not None:
        _probe.context.script_calls.step(samples, tokens)


def count(samples: int | None = None, tokens: int | None = None) -> None:
    """Report this step's size on this rank, for when the batch's shape doesn't give it. Calls in a step add up."""
    if _probe is not None:
        _probe.context.script_calls.count(samples, tokens)


class section(ContextDecorator):
    """Time a named part of the script, as a context manager or a decorator.

    Some names, such as `eval` and `checkpoint`, also put the rank in the phase of that name.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        if _probe is not None:
            _probe.context.script_calls.enter_section(self.name)

    def __exit__(self, *exception: object) -> None:
        if _probe is not None:
            _probe.context.script_calls.leave_section(self.name)
