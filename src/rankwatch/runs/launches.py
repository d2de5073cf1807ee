"""Reads the launches in a folder of runs, and groups them into runs.

Only small files are read, and no step log, so that a thousand folders take well under a second.
"""

import fcntl
import os
import pwd
import stat
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TypeVar

import msgspec

from rankwatch.base.errors import InputError
from rankwatch.base.text import encodable
from rankwatch.runs.run_folder import DAMAGE_ADVICE, FINDINGS, MANIFEST, STATUS, SavedFindings, read_json, read_manifest
from rankwatch.schema.finding import Finding, Kind, State
from rankwatch.schema.history import AttemptRecord, LaunchRecord, SavedAttempts, Skipped
from rankwatch.schema.hub_files import NamedBy
from rankwatch.schema.phases import Phase
from rankwatch.schema.status import JobPhase, Outcome, Status, Use

T = TypeVar("T")
LAUNCH, ATTEMPTS, CHECKPOINTS = "launch.json", "attempts.json", "checkpoints.json"
# A hub on another machine is taken to be dead after this long without a save. NFS caches a file for up to a minute.
SILENT_SECONDS, SILENT_SECONDS_PER_RANK = 90.0, 0.004
MAX_FILE_BYTES = 256 * 1024 * 1024  # Several times the status of the largest job.
LATEST_TIME = 2.0**35  # In the year 3058. A later time is damage, and can't be printed as a date.
LOCK_TRIES, LOCK_PAUSE_SECONDS = 5, 0.01  # A reader holds the lock for microseconds.


@dataclass(frozen=True, kw_only=True)
class Launch:
    """One run folder."""

    path: Path
    run: str
    owner: int = 0  # The folder's uid.
    started_at: float = 0.0
    record: LaunchRecord = field(default_factory=LaunchRecord)
    attempts: tuple[AttemptRecord, ...] = ()  # At least one.
    is_running: bool = False
    findings: tuple[Finding, ...] = ()  # Only if they were asked for.


@dataclass(frozen=True)
class Listing:
    runs: list[list[Launch]]  # The newest run first, and in each run the oldest launch first.
    skipped: list[Skipped]


def list_runs(
    parent: Path, *, all_users: bool = False, findings: bool = False, wanted: Callable[[str], object] = bool
) -> Listing:
    """Read the folders in `parent` whose names are `wanted`. If `parent` is itself a run folder, read only that.

    Unless `all_users` is set, a folder must belong to this user or to the owner of `parent`. In a folder that anyone
    can write to, another user's files could otherwise put any node on the list to exclude.
    """
    try:
        owners = {os.getuid(), parent.stat().st_uid}
        paths = [parent] if (parent / MANIFEST).is_file() else sorted(parent.iterdir(), key=str)
    except OSError as error:
        problem = f"can't read {parent}: {error.strerror}"
        raise InputError(
            f"{problem}. Give the folder of the runs, which is ./rankwatch-runs or RANKWATCH_DIR"
        ) from None
    launches, skipped, seen = [], [], set()
    for path in (path for path in paths if path is parent or wanted(path.name)):
        try:
            found = path.stat()
            if not stat.S_ISDIR(found.st_mode) or (found.st_dev, found.st_ino) in seen:  # As with a link `latest`.
                continue
            seen.add((found.st_dev, found.st_ino))
            if not all_users and found.st_uid not in owners:
                raise InputError(f"it belongs to {user_name(found.st_uid)}, and --all-users includes it")
            launches.append(read_launch(path, found.st_uid, findings=findings))
        except OSError as error:
            skipped.append(Skipped(encodable(str(path)), f"can't read it: {error.strerror}"))
        except InputError as error:
            reason = str(error).removesuffix(f". {DAMAGE_ADVICE}")
            reason = reason.replace(f"{path}/", "").replace(f"{path} ", "it ")
            skipped.append(Skipped(encodable(str(path)), encodable(reason)))
    return Listing(group(launches), skipped)


def group(launches: Iterable[Launch]) -> list[list[Launch]]:
    """One user's launches with the same name are one run. A name made from the time always begins a new run."""
    runs: list[list[Launch]] = []
    latest: dict[tuple[int, str], list[Launch]] = {}
    for launch in sorted(launches, key=lambda launch: (launch.started_at, len(launch.path.name), launch.path.name)):
        key = launch.owner, launch.run
        if key not in latest or launch.record.named_by == NamedBy.TIME:
            latest[key] = []
            runs.append(latest[key])
        latest[key].append(launch)
    return sorted(runs, key=lambda run: run[-1].started_at, reverse=True)


def read_launch(path: Path, owner: int, *, findings: bool = False) -> Launch:
    """Read one run folder. Raises `InputError` if it is none, or is damaged."""
    manifest = read_manifest(path) if _is_present(path / MANIFEST) else None
    if manifest is None:
        raise InputError(f"it has no {MANIFEST}, so it is not a run folder")
    record, saved = read_small(path / LAUNCH, LaunchRecord), read_small(path / ATTEMPTS, SavedAttempts)
    status = _read_if(not (record and saved and saved.attempts), path / STATUS, Status)
    found = _read_if(findings or status is not None, path / FINDINGS, SavedFindings)
    known = found.findings if found else ()
    started_at = manifest.started_at or (status.started_at if status else (path / MANIFEST).stat().st_mtime)
    if saved is None or not saved.attempts:
        attempt = _from_status(path.name, status, known) if status else None
        attempt = attempt or AttemptRecord(
            id=path.name, started_at=started_at, ended_at=started_at, outcome=Outcome.FAILED
        )
        updated_at = status.updated_at if status else started_at
        saved = SavedAttempts(updated_at=updated_at, locked_on=saved.locked_on if saved else None, attempts=(attempt,))
    _check_times(started_at, saved)
    if record is None:
        nodes = tuple(dict.fromkeys(rank.node for rank in status.ranks)) if status else ()
        record = LaunchRecord(user=user_name(owner), nodes=nodes)
    return Launch(
        path=path,
        run=manifest.run or encodable(path.name),
        owner=owner,
        started_at=started_at,
        record=record,
        attempts=saved.attempts,
        is_running=not saved.attempts[-1].has_ended and _is_alive(path, saved),
        findings=known if findings else (),
    )


def read_small(path: Path, kind: type[T]) -> T | None:
    return read_json(path, kind) if _is_present(path) else None


def lock_folder(path: Path) -> str | None:
    """Lock a run folder until this process exits. Returns the machine's boot id, or None if there is no lock."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        for _ in range(LOCK_TRIES):
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return _boot_id()
            time.sleep(LOCK_PAUSE_SECONDS)
        os.close(descriptor)
    return None


@cache
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _is_present(path: Path) -> bool:
    """Whether the file exists. Raises for one that would block or fill the memory if it were read."""
    try:
        found = path.stat()
    except FileNotFoundError:
        return False
    if not stat.S_ISREG(found.st_mode) or found.st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is damaged: it must be a plain file of at most {MAX_FILE_BYTES >> 20} MiB")
    return True


class _AnyObject(msgspec.Struct):
    """Decoding into this checks a file's syntax, and builds nothing."""


def _read_if(is_needed: bool, path: Path, kind: type[T]) -> T | None:
    """Read a file, or only check it for damage, since the run could not be opened without it."""
    if is_needed:
        return read_small(path, kind)
    read_small(path, _AnyObject)
    return None


def _check_times(started_at: float, saved: SavedAttempts) -> None:
    times = [started_at]
    for each in saved.attempts:
        times += each.started_at, each.ended_at, each.first_step_at or 0.0, each.trained_until or 0.0
    if not all(abs(at) < LATEST_TIME for at in times):
        raise InputError("it is damaged: it has a time that is no date")


def _is_alive(path: Path, saved: SavedAttempts) -> bool:
    """Whether the launch's hub still runs. On the hub's machine its lock tells at once, and elsewhere its saves do."""
    if saved.locked_on is not None and saved.locked_on == _boot_id():
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        finally:
            os.close(descriptor)
        return False
    return time.time() - saved.updated_at < SILENT_SECONDS + SILENT_SECONDS_PER_RANK * saved.attempts[-1].world_size


@cache
def _boot_id() -> str | None:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None


def _from_status(name: str, status: Status, findings: Iterable[Finding]) -> AttemptRecord:
    """The attempt of a folder without attempts.json, as earlier releases wrote it. Its restarts count as stopped."""
    seconds = {use: total / max(status.world_size, 1) for use, total in status.rank_seconds.items()}
    hang = next((each for each in findings if each.kind is Kind.HANG and each.state is State.OPEN), None)
    is_finished = status.state is JobPhase.FINISHED
    counted = status.paused_seconds or 0.0  # `rank_seconds` includes it.
    quiet = hang.evidence.get("seconds") if hang and not is_finished else None
    ended_at = status.ending.at if status.ending else status.updated_at
    trained_until = ended_at - (counted or (quiet if isinstance(quiet, int | float) else 0.0))
    startup = seconds.get(Use.STARTUP, 0.0)
    first_step_at = trained_until - max(sum(seconds.values()) - startup - counted, 0.0)
    saving = max(((rank.phase_seconds.get(Phase.CHECKPOINT) or 0) * rank.steps for rank in status.ranks), default=0.0)
    guess = Outcome.FINISHED if is_finished else Outcome.HUNG if hang else Outcome.FAILED
    return AttemptRecord(
        id=name,
        started_at=first_step_at - startup if status.steps else status.started_at,
        ended_at=ended_at,
        outcome=status.ending.outcome if status.ending else guess,
        has_ended=status.ending is not None or status.state in (JobPhase.FINISHED, JobPhase.FAILED),
        world_size=status.world_size,
        steps=status.steps,
        first_step_at=first_step_at if status.steps else None,
        trained_until=trained_until if status.steps else None,
        checkpoint_seconds=saving,
        waiting_seconds=sum(seconds.get(use, 0.0) for use in (Use.DATA, Use.STRAGGLERS, Use.COMMUNICATION)),
        hung_seconds=seconds.get(Use.RESTARTS, 0.0),
    )
