"""Remembers the threads that died of an exception, and says whether a stuck rank is waiting for one of them.

A dead thread is blamed only if it held the queue, event or other channel that the training thread waits on. So a
logger that died an hour ago is not blamed for a hang that it has no part in.
"""

import dis
import multiprocessing.connection
import multiprocessing.queues
import queue
import socket
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from types import FrameType, ModuleType

from rankwatch.base.frames import is_installed, is_users
from rankwatch.base.records import Record
from rankwatch.base.text import encodable
from rankwatch.probe.background import failures
from rankwatch.schema.stack_request import DeadThread

REMEMBERED = 16  # Threads. A pool's threads tend to die together, of one cause.
RECENT_STEPS = 16  # Deeper than prefetch queues are. A thread that died within this many steps is worth a mention.
NEARBY_LINES = 3  # A loop that polls names its channel within this many lines of its sleep.
MAX_DEPTH = 3  # Of attributes, as in `self.loader.queue`.
MAX_MEMBERS = 64  # Of a list or a dict of queues.
_CHANNELS = (
    *(queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue),
    *(threading.Event, threading.Condition, threading.Semaphore, threading.Barrier, type(threading.Lock())),
    *(Future, deque, list, dict, socket.socket, multiprocessing.connection.Connection),
)


class _Death(Record):
    thread: DeadThread
    channels: dict[int, Callable[[], object] | None]  # By id, with a weak reference where the type allows one.

    def held(self) -> set[int]:
        return {key for key, reference in self.channels.items() if reference is None or reference() is not None}


class DeadThreads:
    def __init__(self) -> None:
        self._deaths: deque[_Death] = deque(maxlen=REMEMBERED)

    def note(self, error: BaseException, step: int) -> None:
        """Call on the thread that is ending. It keeps nothing of the job's alive."""
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        channels: dict[int, Callable[[], object] | None] = {}
        for channel in _held_by(frames):
            channels[id(channel)] = None
            with suppress(TypeError):
                channels[id(channel)] = weakref.ref(channel)
        name = encodable(threading.current_thread().name)
        self._deaths.append(_Death(DeadThread(name=name, failure=failures.describe(error), step=step), channels))

    def clear(self) -> None:
        self._deaths.clear()

    def explain(self, training_thread: int, step: int) -> DeadThread | None:
        """The dead thread that the training thread waits for, or else one that died just before it stopped."""
        if not (deaths := list(self._deaths)):
            return None
        awaited = _awaited_through_threads(training_thread)
        feeding = [death.thread for death in deaths if death.held() & awaited]
        if feeding:
            # Of threads that died together, the first took the others with it.
            thread = next(thread for thread in feeding if feeding[-1].step - thread.step <= RECENT_STEPS)
            return replace(thread, is_awaited=True)
        return deaths[-1].thread if step - deaths[-1].thread.step <= RECENT_STEPS else None


def _awaited_through_threads(training_thread: int) -> set[int]:
    """The channels that the training thread waits on, and those that the threads which feed it wait on."""
    stacks = {ident: [frame for frame, _ in traceback.walk_stack(top)] for ident, top in sys._current_frames().items()}
    stacks.pop(threading.get_ident(), None)
    awaited = _awaited_by(stacks.pop(training_thread, []))
    held = {ident: set(map(id, _held_by(frames))) for ident, frames in stacks.items()}
    while feeders := [ident for ident, channels in held.items() if channels & awaited]:
        for ident in feeders:
            del held[ident]
            awaited |= _awaited_by(stacks[ident])
    return awaited


def _is_script(frame: FrameType) -> bool:
    return is_users(frame.f_code.co_filename) or is_installed(frame.f_code.co_filename)


def _awaited_by(frames: list[FrameType]) -> set[int]:
    """The channels that a stack is blocked on. Inside `queue` or `threading`, that is the method's own object."""
    found: set[int] = set()
    for frame in frames:
        if _is_script(frame):
            return found or set(map(id, _reachable(frame, _names_near_line(frame))))
        if issubclass(type(own := frame.f_locals.get("self")), _CHANNELS):
            found.add(id(own))
    return found


def _names_near_line(frame: FrameType) -> set[str]:
    starts, line = dict(dis.findlinestarts(frame.f_code)), 0
    by_line: dict[int, set[str]] = {}
    for instruction in dis.get_instructions(frame.f_code):
        line = starts.get(instruction.offset) or line
        values = instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)
        by_line.setdefault(line, set()).update(value for value in values if isinstance(value, str))
    here = by_line.get(frame.f_lineno, set())
    nearby = range(frame.f_lineno - NEARBY_LINES, frame.f_lineno + NEARBY_LINES + 1)
    return {name for line in nearby for name in by_line.get(line, ())} if "sleep" in here else here


def _held_by(frames: Iterable[FrameType]) -> list[object]:
    """The channels that the code of these frames names."""
    held: list[object] = []
    for frame in filter(_is_script, frames):
        code = frame.f_code
        if code.co_name != "<module>":  # That names everything.
            held += _reachable(frame, {*code.co_names, *code.co_varnames, *code.co_freevars, *code.co_cellvars})
    return held


def _reachable(frame: FrameType, names: Collection[str]) -> list[object]:
    """The channels among a frame's variables and their attributes of these names. It runs none of the user's code."""
    variables = frame.f_locals
    values = [variables[name] if name in variables else frame.f_globals.get(name) for name in names]
    found = []
    for _ in range(MAX_DEPTH):
        found += [value for value in values if issubclass(type(value), _CHANNELS)]
        values = [inner for value in values for inner in _members(value, names)]
    return found


def _members(value: object, names: Collection[str]) -> list[object]:
    if type(value) is dict:
        return list(value.values()) if len(value) <= MAX_MEMBERS else []
    if type(value) is list or type(value) is tuple:
        return list(value) if len(value) <= MAX_MEMBERS else []
    if issubclass(type(value), (ModuleType, type)):
        return []
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return []
    return [attributes[name] for name in names if name in attributes]
