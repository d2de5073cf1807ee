"""The functions that a training script calls. Torch is imported only by `init()`."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import ContextDecorator, contextmanager
from typing import TYPE_CHECKING

from rankwatch.base.errors import SettingError
from rankwatch.base.text import say
from rankwatch.schema.settings import Settings, is_auto, read_settings, unknown_variables

if TYPE_CHECKING:
    from rankwatch.probe.probe import Probe

# Under RANKWATCH_AUTO, how long the hub's start waits for the script's own `init()`, if no step comes first. The longer
# wait is for a script that has imported rankwatch, and may load its model before the call.
INIT_WAIT_SECONDS, LONG_INIT_WAIT_SECONDS = 20.0, 600.0
_LOCAL_RANKS = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK")

_probe: Probe | None = None
_disabled = False  # By the script's last call of `init()`.


def init(**settings: object) -> None:
    """Start watching this process. A second call does nothing.

    Each keyword can also be set by a `RANKWATCH_*` environment variable, which overrides it. A bad value raises
    `SettingError`. No other exception is ever raised.
    """
    global _disabled
    armed = _probe if _probe is not None and _probe.armed else None
    if armed is not None and not armed.init_wait_seconds:
        return
    chosen = read_settings(settings, os.environ)
    _disabled = chosen.disable
    if armed is not None:
        armed.context.housekeeping.guarded(armed.replace_settings)(chosen)
    elif not chosen.disable:
        _arm(chosen)


def init_automatically(*, may_call_init: bool) -> None:
    """What `RANKWATCH_AUTO` calls in place of `init()`. It never raises, and a later `init()` still takes effect."""
    if _disabled or (_probe is not None and _probe.armed):
        return
    try:
        is_on, chosen = is_auto(os.environ), read_settings({}, os.environ)
    except SettingError as error:
        _say_on_node(f"{error}. Training goes on unwatched.")
        return
    if is_on and not chosen.disable:
        _arm(chosen, LONG_INIT_WAIT_SECONDS if may_call_init else INIT_WAIT_SECONDS)


def _arm(settings: Settings, init_wait_seconds: float = 0.0) -> None:
    global _probe
    for warning in unknown_variables(os.environ):
        _say_on_node(warning)
    try:
        with _collector_paused():
            from rankwatch.probe.probe import Probe

            _probe = _probe or Probe()
        _probe.arm(settings, init_wait_seconds)
    except Exception as error:
        say(f"could not start ({type(error).__name__}: {error}). Training goes on unwatched.")


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector. The probe's imports would trigger a full collection, slow once torch is loaded."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _say_on_node(message: str) -> None:
    """Print a message once for each node, from local rank 0, since all ranks would print the same."""
    if next(filter(None, map(os.environ.get, _LOCAL_RANKS)), "0") == "0":
        say(message)


def step(samples: int | None = None, tokens: int | None = None) -> None:
    """End a step by hand. From the first call on, optimizers no longer end steps."""
    if _probe is not None:
        _probe.context.script_calls.step(samples, tokens)


def count(samples: int | None = None, tokens: int | None = None) -> None:
    """Report this step's size on this rank, for when the batch's shape doesn't give it. Calls in a step add up."""
    if _probe is not None:
        _probe.context.script_calls.count(samples, tokens)


def log(**numbers: object) -> None:
    """Record figures of your own for this step, such as `reward=0.7`. Each is a number or a tensor of one element.

    It never waits for a GPU. A value of None is skipped, and a bad one gets a warning and no exception.
    """
    if _probe is not None:
        _probe.context.script_calls.log(numbers)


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
