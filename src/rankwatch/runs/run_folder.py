"""The run folder's files, and how to find and read one.

Each file is either replaced whole or only appended to, so the folder opens after a kill at any moment.
"""

import re
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import TypeVar

import msgspec

from rankwatch.base.errors import InputError
from rankwatch.schema.finding import Finding
from rankwatch.schema.measurements import FORMAT_1_COLUMNS, SAVED_COLUMNS
from rankwatch.schema.status import JobPhase, Status

T = TypeVar("T")
FORMAT = 2  # Format 2 lists the step log's columns in run.json. Format 1 always has `FORMAT_1_COLUMNS`.
MANIFEST, STATUS, FINDINGS, STEPS, RESUME = "run.json", "status.json", "findings.json", "steps.msgpack", "resume.json"
GAUGES, FIGURES = "gauges.json", "figures.json"
LOSSES = "losses.json"  # What the job's time was lost to, for advice. The training loss is in `FIGURES`.
MAX_NAME_BYTES = 200  # File systems allow 255, which leaves room for a number.
DAMAGE_ADVICE = "Copy the run folder again, or give another"


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format: int
    run: str = ""
    started_at: float = 0.0
    rankwatch: str = ""  # The release that wrote it.
    columns: tuple[str, ...] = ()  # Of the step log, in order. Format 1 doesn't list them.


@dataclass(frozen=True)
class SavedFindings:
    findings: tuple[Finding, ...] = ()


@dataclass(frozen=True)
class Run:
    path: Path
    status: Status
    findings: tuple[Finding, ...]
    columns: tuple[str, ...] = SAVED_COLUMNS  # Those that its step log holds.


def create(parent: Path, manifest: Manifest) -> Path:
    """Make a folder named after the run, with a number if the name is taken. Its columns default to this release's."""
    if manifest.format > 1 and not manifest.columns:
        manifest = replace(manifest, columns=SAVED_COLUMNS)
    name = folder_name(manifest.run)
    parent.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        path = parent / (name if number == 1 else f"{name}-{number}")
        try:
            path.mkdir()
            break
        except FileExistsError:
            continue
    replace_file(path / MANIFEST, as_json(manifest))
    return path


def folder_name(run: str) -> str:
    return re.sub(r"[^\w.-]+", "_", run).encode()[:MAX_NAME_BYTES].decode(errors="ignore").strip(".-") or "run"


def as_json(content: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(content), indent=1) + b"\n"


def replace_file(path: Path, content: bytes) -> None:
    """Replace a file atomically, so that a reader sees either the old content or the new."""
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_json(path: Path, kind: type[T]) -> T | None:
    """Decode a JSON file, or return None if it doesn't exist. Raises `InputError` if it is unreadable or damaged."""
    try:
        return msgspec.json.decode(path.read_bytes().removeprefix(b"\xef\xbb\xbf"), type=kind)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is damaged: {error}. {DAMAGE_ADVICE}") from None


def open_run(path: Path) -> Run:
    """Read a run folder, or the newest run in a folder of them."""
    if not path.is_dir():
        raise InputError(f"{path} is not a folder. Give a run folder, or the folder above it, such as rankwatch-runs")
    if not (path / MANIFEST).exists():
        runs = [manifest.parent for manifest in path.glob(f"*/{MANIFEST}")]
        if not runs:
            raise no_run_error(path)
        path = max(runs, key=_started_at)
    manifest = read_manifest(path)
    assert manifest is not None
    status = read_json(path / STATUS, Status) or Status(
        run=manifest.run, state=JobPhase.STARTING, started_at=manifest.started_at, updated_at=manifest.started_at
    )
    return Run(path, status, (read_json(path / FINDINGS, SavedFindings) or SavedFindings()).findings, manifest.columns)


def no_run_error(folder: Path) -> InputError:
    return InputError(f"there is no run in {folder}. A job writes to ./rankwatch-runs, or to RANKWATCH_DIR")


def read_manifest(path: Path) -> Manifest | None:
    """Read and check a folder's run.json, with `columns` filled in for every format. None if there is no such file."""
    manifest = read_json(path / MANIFEST, Manifest)
    if manifest is None:
        return None
    if manifest.format > FORMAT:
        raise InputError(
            f"{path} has format {manifest.format}, and this release reads up to {FORMAT}. Upgrade rankwatch"
        )
    if manifest.format <= 1:
        return replace(manifest, columns=FORMAT_1_COLUMNS)
    if "seconds" not in manifest.columns or len(set(manifest.columns)) < len(manifest.columns):
        raise InputError(
            f"{path / MANIFEST} is damaged: its columns must include seconds, and have no name twice. {DAMAGE_ADVICE}"
        )
    return manifest


def _started_at(path: Path) -> float:
    try:
        manifest = read_json(path / MANIFEST, Manifest)
    except InputError:
        manifest = None
    return manifest.started_at if manifest and manifest.started_at else (path / MANIFEST).stat().st_mtime
