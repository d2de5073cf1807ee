"""Keeps the last few profiles in the run folder, and reads one back."""

import zlib
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import msgspec

from rankwatch.hub import run_folder
from rankwatch.hub.recorder import Recorder
from rankwatch.schema.errors import InputError
from rankwatch.schema.profile import (
    Capture,
    SavedProfile,
)

NEWEST = "profile.json"
KEPT = 3  # Profiles that were asked for, and as many periodic ones. A trace is up to 50 MB.
MAX_FILE_BYTES = 256 * 1024 * 1024  # Over the largest tables of the most ranks.


class ProfileFiles:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.folder = str(recorder.path)
        self._kept: dict[bool, deque[tuple[str, str]]] = {True: deque(), False: deque()}  # By whether asked for.

    def keep(self, profile: SavedProfile, captures: list[Capture], *, asked: bool) -> SavedProfile:
        """Returns the profile with the name of its trace, which is made from the whole captures."""
        name = f"step-{captures[0].first_step}-{profile.id}.json"
        names, trace, kept = (f"profile-{name}", f"trace-{name}"), _merge(captures), self._kept[asked]
        profile = replace(profile, trace=names[1] if trace else None)
        content = msgspec.json.encode(profile)
        self._recorder.save(names[1], trace)
        self._recorder.save(names[0], content)
        self._recorder.save(NEWEST, content)
        kept.append(names)
        for name in kept.popleft() if len(kept) > KEPT else ():
            self._recorder.save(name, None)
        return profile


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
