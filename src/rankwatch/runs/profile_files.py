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
KEPT = 3  # Profiles that were asked for, and as many periodic ones. A trace is up to 50 MB.
WRITE_SECONDS = 5.0  # Enough to write the largest trace to a network disk.
MAX_FILE_BYTES = 256 * 1024 * 1024  # Over the largest tables of the most ranks.


class ProfileFiles:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.folder = str(recorder.path)
        self._kept: dict[bool, list[tuple[str, str]]] = {True: [], False: []}  # By whether asked for.
        self._newest_names: tuple[str, str] | None = None

    def read_newest(self) -> SavedProfile | None:
        """What an earlier hub of this run left."""
        file = self._recorder.path / NEWEST
        try:
            return open_saved(file)[0] if file.is_file() else None
        except (InputError, OSError):
            return None

    def keep(self, profile: SavedProfile, captures: list[Capture], *, asked: bool, newest: bool) -> SavedProfile:
        """Returns the profile with the name of its trace, which is made from the whole captures.

        `newest`: it is the one to show from now on. That one's files are never removed to make room.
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
        """It blocks, since the trace of a profile that has just come may still be on its way to the disk."""
        self._recorder.flush(WRITE_SECONDS)
        own = re.compile(rf"trace-step-[0-9]+-{profile_id}\.json")
        paths = (path for path in self._recorder.path.glob("trace-step-*.json") if own.fullmatch(path.name))
        return next((path for path in paths if path.is_file() and not path.is_symlink()), None)


def open_saved(path: Path) -> tuple[SavedProfile, Path]:
    """The newest profile of a run, or a profile's own file, and the folder that it is in."""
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
