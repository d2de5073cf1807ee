"""Keeps the last few profiles in the run folder, and reads one back."""

import re
import zlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import msgspec

from rankwatch.base.errors import InputError
from rankwatch.runs import run_folder
from rankwatch.runs.recorder import Recorder
from rankwatch.schema.profile import Capture, SavedProfile

NEWEST = "profile.json"
KEPT = 3  # This many requested profiles are kept, and as many periodic ones. A trace is up to 50 MB.
WRITE_SECONDS = 5.0  # Enough to write the largest trace to a network disk.
MAX_FILE_BYTES = 256 * 1024 * 1024  # More than the largest profile of the most ranks takes.


class ProfileFiles:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.folder = str(recorder.path)
        # File names, keyed by whether the profile was requested.
        self._kept: dict[bool, list[tuple[str, str]]] = {True: [], False: []}
        self._newest_names: tuple[str, str] | None = None

    def read_newest(self) -> SavedProfile | None:
        """Return the newest profile that an earlier hub of this run saved, if it can be read."""
        file = self._recorder.path / NEWEST
        try:
            return open_saved(file)[0] if file.is_file() else None
        except (InputError, OSError):
            return None

    def keep(self, profile: SavedProfile, captures: list[Capture], *, asked: bool, newest: bool) -> SavedProfile:
        """Save a profile and the merged trace of its captures. Returns the profile with the trace's file name.

        `newest` makes it the profile to show from now on, whose files are never removed to make room.
        """
        name = f"step-{captures[0].first_step}-{profile.id}.json"
        names, trace, kept = (f"profile-{name}", f"trace-{name}"), _merge(captures), self._kept[asked]
        profile = replace(profile, trace=names[1] if trace else None)
        content = msgspec.json.encode(profile)
        self._recorder.save(names[1], trace)
        self._recorder.save(names[0], content)
        if newest:
            self._recorder.save(NEWEST, content)
            self._newest_names = names
        kept.append(names)
        if len(kept) > KEPT:
            for name in kept.pop(1 if kept[0] == self._newest_names else 0):
                self._recorder.save(name, None)
        return profile

    def find_trace(self, profile_id: int) -> Path | None:
        """Return the path of a profile's trace. It blocks, since a new trace may still be waiting to be written."""
        self._recorder.flush(WRITE_SECONDS)
        own = re.compile(rf"trace-step-[0-9]+-{profile_id}\.json")
        paths = (path for path in self._recorder.path.glob("trace-step-*.json") if own.fullmatch(path.name))
        return next((path for path in paths if path.is_file() and not path.is_symlink()), None)


def open_saved(path: Path) -> tuple[SavedProfile, Path]:
    """Read a run's newest profile, or one profile file. Returns the profile and the folder that it is in."""
    file = path if path.is_file() else run_folder.open_run(path).path / NEWEST
    if file.exists() and file.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{file} is no profile: it is over {MAX_FILE_BYTES >> 20} MiB")
    profile = run_folder.read_json(file, SavedProfile)
    if profile is None:
        raise InputError(
            f"{file.parent} has no profile. Run `rankwatch profile` on a live job, or set RANKWATCH_PROFILE_EVERY"
        )
    if not profile.captures:
        raise InputError(f"{file} is no profile. Give a run folder, or one of its profile-*.json")
    return profile, file.parent


def _merge(captures: Iterable[Capture]) -> bytes | None:
    try:
        parts = [
            zlib.decompressobj().decompress(capture.trace, MAX_FILE_BYTES) for capture in captures if capture.trace
        ]
    except zlib.error:
        return None
    return b'{"displayTimeUnit":"ms","traceEvents":[%b]}\n' % b",\n".join(parts)
