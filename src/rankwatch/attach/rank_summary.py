"""Says what a rank is doing from a series of looks at it. With no probe, only its stack shows that it waits."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from rankwatch.agent.collectors import stacks
from rankwatch.agent.collectors.blocking import Call
from rankwatch.agent.collectors.retries import is_in_short_loop, retry_of
from rankwatch.agent.collectors.source import source_lines
from rankwatch.agent.collectors.stacks import Frames
from rankwatch.agent.collectors.work import STACK_MOVES, Look, is_busy, retry_loop, sign_of_work
from rankwatch.base.frames import Frame, where_of
from rankwatch.base.text import duration
from rankwatch.schema.observation import Doing, SeenRank
from rankwatch.schema.phases import Phase
from rankwatch.schema.stack_request import Stack

SHORT_SLEEP_SECONDS = 120.0  # A sleep that ends sooner is a pause, unless it is in a retry loop.
MIN_ROUNDS = 2  # Looks between which a waiting rank woke and exchanged data, to show that its collectives complete.
BACKWARD, DEVICE = "gradient reduction", "a wait for the GPU"
_DISTRIBUTED = re.compile(r"/torch/(distributed/(?!checkpoint/)|nn/parallel/distributed\.py)")
_OWN_WORK = re.compile(r"/torch/(nn/(modules/|functional)|utils/data/|serialization|optim/|distributed/checkpoint/)")
_COMPUTING = re.compile(r"/torch/(nn|autograd|optim)/")
_PROBE = re.compile(r"/rankwatch/(probe/|api\.py)")
_WAITS_FOR_WORK = re.compile(r"\.wait\(\)|\.is_completed\(\)")
_READS_DEVICE = re.compile(r"\.(item|cpu|tolist|synchronize)\(")


def summarize(rank: SeenRank, looks: Sequence[Look]) -> SeenRank:
    """Fill in what `rank` was doing through all of these looks."""
    looks = [replace(look, frames=_deciding_frames(look)) for look in looks if look.frames]
    if len(looks) < 2:
        return replace(rank, doing=Doing.UNREAD)
    frames, busy, loop, working = looks[-1].frames, is_busy(looks), retry_loop(looks), sign_of_work(looks)
    rank = replace(rank, where=where_of(frames), phase=_phase(looks[-1]), is_busy=busy, working=working)
    if holder := _gil_holder(looks):
        where, within = where_of(holder.frames), f"thread {holder.thread}"
        return replace(rank, doing=Doing.BLOCKED, where=where, within=within, holds_gil=True)
    calls = [_waiting_in(look, loop, busy=busy, on_gpu=rank.on_gpu) for look in looks]
    places = {look.frames for look in looks}
    if working == STACK_MOVES or (any(calls) and len(places) > 1 and not (loop and all(calls))):
        return replace(rank, doing=Doing.MOVING)
    if all(calls):
        # NCCL's threads wake and send keep-alives during a hang too.
        goes_on = not rank.on_gpu and not loop and calls[-1] != "init_process_group" and _completes_collectives(looks)
        return replace(rank, doing=Doing.MOVING if goes_on else Doing.WAITING, call=calls[-1])
    if working := working or (None if loop else _sign_of_an_end(looks[-1], busy=busy, on_gpu=rank.on_gpu)):
        return replace(rank, doing=Doing.WORKING, working=working)
    holds_gil = len(places) == 1 and all(map(_holds_gil, looks))
    where = max((where_of(look.frames) for look in looks), key=[where_of(look.frames) for look in looks].count)
    return replace(rank, doing=Doing.BLOCKED, where=where, retry_loop=loop, holds_gil=holds_gil)


def _deciding_frames(look: Look) -> Frames:
    """The training thread's frames. On a GPU the backward pass runs on autograd's thread, so those come first."""
    frames = tuple(frame for frame in look.frames if not _PROBE.search(frame.file))
    if frames and frames[0].function == "_engine_run_backward":
        for stack in look.threads:
            is_native = not stack.is_main and (stack.thread is None or stack.thread.startswith("Dummy"))
            if is_native and stack.frames and not stack.frames[-1].file.endswith("/threading.py"):
                return stack.frames + frames
    return frames or look.frames


def _waiting_in(look: Look, loop: Frame | None, *, busy: bool, on_gpu: bool) -> str | None:
    """The call in which a rank waits for other ranks or for its GPU, or None."""
    frames, computes = look.frames, busy and not on_gpu
    for depth, frame in enumerate(frames):
        if "/torch/" not in frame.file or _OWN_WORK.search(frame.file):
            break
        if frame.function == "_engine_run_backward":
            return None if computes else BACKWARD
        if _DISTRIBUTED.search(frame.file):
            named = [each.function for each in frames[depth:] if each.file.endswith("/distributed_c10d.py")]
            return named[-1] if named else None if computes else "a collective"
    if loop and _WAITS_FOR_WORK.search(_source(loop)):
        return "a collective"
    if _holds_gil(look):
        return None
    if _WAITS_FOR_WORK.search(_source(frames[0])) and not frames[0].file.endswith(("/threading.py", "/subprocess.py")):
        return "a collective" if where_of(frames[:1]) else None
    # A thread that is blocked on CUDA spins, and lets go of the GIL. It can be at any line that launches a kernel.
    spins = busy and not stacks.waits_for_loader(frames)
    return DEVICE if on_gpu and (spins or _READS_DEVICE.search(_source(frames[0]))) else None


def _completes_collectives(looks: Sequence[Look]) -> bool:
    """Whether a rank that is always seen in the same collective is in a new one each time, as behind a straggler."""

    def socket_bytes(look: Look) -> int:
        return sum(count for source, count in look.moved.items() if source.startswith("socket "))

    pairs = pairwise(looks)
    return sum(a.use.wakeups != b.use.wakeups and socket_bytes(a) != socket_bytes(b) for a, b in pairs) >= MIN_ROUNDS


def _sign_of_an_end(look: Look, *, busy: bool, on_gpu: bool) -> str | None:
    """Why a long stay in one place can be expected to end. Without a probe, no earlier steps show what is usual."""
    left = look.blocking.sleep_seconds
    if look.blocking.call is Call.SLEEP and left is not None and left <= SHORT_SLEEP_SECONDS:
        return f"it sleeps for another {duration(max(left, 0))}"
    if busy and not on_gpu and not _holds_gil(look) and any(_COMPUTING.search(frame.file) for frame in look.frames):
        return "it is computing"
    if busy and (where := where_of(look.frames)) and is_in_short_loop(where):
        return "it is computing in a loop"
    return None


def _holds_gil(look: Look) -> bool:
    stack = stacks.training_stack(list(look.threads))
    return stack is not None and stack.holds_gil


def _gil_holder(looks: Sequence[Look]) -> Stack | None:
    """Another thread that held the GIL in one place all the time, while the training thread never ran a line."""
    holders = {stacks.other_gil_holder(list(look.threads)) for look in looks}
    is_frozen = len(holders) == 1 and len({look.frames for look in looks}) == 1
    holder = holders.pop() if is_frozen else None
    # Python code hands the GIL over many times a second, so a thread in a loop doesn't freeze the others.
    return holder if holder and not is_in_short_loop(holder.frames[0]) and not retry_of(holder.frames) else None


def _source(frame: Frame) -> str:
    return "".join(source_lines(frame.file)[frame.line - 1 : frame.line])


def _phase(look: Look) -> Phase:
    functions = {frame.function for frame in look.frames}
    if any(frame.function == "_shutdown" for frame in stacks.main_frames(list(look.threads))[:4]):
        return Phase.EXIT
    if stacks.waits_for_loader(look.frames):
        return Phase.DATA
    if any(
        frame.file.endswith("/torch/serialization.py") or "/distributed/checkpoint/" in frame.file
        for frame in look.frames
    ):
        return Phase.CHECKPOINT
    if "_engine_run_backward" in functions:
        return Phase.BACKWARD
    if "_call_impl" in functions:
        return Phase.FORWARD
    return Phase.OPTIMIZER if any("/torch/optim/" in frame.file for frame in look.frames) else Phase.OTHER
