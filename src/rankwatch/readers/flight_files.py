"""Reads a folder of torch's Flight Recorder dumps, pickle or JSON, one for each rank. It runs no code from them."""

import io
import json
import pickle
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rankwatch.base.errors import InputError
from rankwatch.runs.run_folder import MANIFEST
from rankwatch.schema.flight import HOOKED_BACKENDS, Flight, backend_of, read_flight
from rankwatch.schema.logs import DEFAULT_GROUP
from rankwatch.schema.rank import MAX_RANKS

MAX_DUMP_BYTES = 64 * 1024 * 1024  # Torch's 2,000 entries, each with a deep stack, make a few MB.
_NUMBERED = re.compile(r"(.*?)(\d+)((?:\.[a-z]+)*)", re.I | re.S)
# A dump's top-level keys, in a pickle or in JSON. Only short values come before the first of them.
_DUMP_KEY = re.compile(rb"pg_config|pg_status|nccl_comm_state|[\"\x07]entries")
_KEY_WITHIN_BYTES = 64 * 1024
# The first keys of a profiler's trace and of NCCL's RAS report, which may be numbered by rank too.
_OTHER_KEY = re.compile(rb'"(?:traceEvents|schemaVersion|deviceProperties|distributedInfo|communicators)"')
_OTHER_KEY_WITHIN_BYTES = 1024


@dataclass(frozen=True)
class Dump:
    flight: Flight
    members: dict[str, tuple[int, ...]]  # The ranks of each of this rank's process groups, if the dump lists them.
    has_entries: bool


class _DataOnly(pickle.Unpickler):
    """An unpickler that refuses every class and function, so that a dump can't run code."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and a dump holds only plain data")


def has_dump(folder: Path) -> bool:
    """Whether a file in the folder, or one level down, is named like a dump and starts like one."""
    return any(_has_dump_key(path) for path, _ in _numbered_files(folder))


def read_folder(folder: Path) -> tuple[dict[int, Dump], dict[int, str]]:
    """The dumps by rank, and why any rank's file couldn't be read."""
    dumps, problems = {}, {}
    for rank, path in _files(folder).items():
        try:
            dumps[rank] = _read(path)
        except OSError as error:
            problems[rank] = f"{path.name}: {error.strerror}"
        except (pickle.UnpicklingError, InputError) as error:
            problems[rank] = f"{path.name}: {error}"
        except (
            ValueError,
            TypeError,
            LookupError,
            AttributeError,
            EOFError,
            RecursionError,
            OverflowError,
            MemoryError,
        ):
            problems[rank] = f"{path.name}: it is damaged, or no Flight Recorder dump"
    if not dumps:
        raise InputError(f"no dump in {folder} can be read ({next(iter(problems.values()))})")
    return dumps, problems


def skipped_files(folder: Path, ranks: list[int]) -> dict[int, str]:
    """Why the file of any of these ranks was not read, if it is named like the dumps but doesn't start like one."""
    problems = {}
    for parent, prefix, suffix in sorted({(path.parent, match[1], match[3]) for path, match in _candidates(folder)}):
        for path in sorted(parent.iterdir()):
            match = _NUMBERED.fullmatch(path.name)
            if match and (match[1], match[3]) == (prefix, suffix) and int(match[2]) in ranks:
                problems[int(match[2])] = f"{path.name}: it is neither a pickle nor plain JSON"
    return problems


def _files(folder: Path) -> dict[int, Path]:
    """Each rank's dump file."""
    try:
        named = _candidates(folder)
    except OSError as error:
        raise InputError(f"can't read {error.filename}: {error.strerror}") from None
    if not named:
        raise InputError(f"{folder} has no Flight Recorder dump, named like nccl_trace_rank_0")
    if len(prefixes := Counter(match[1] for _, match in named)) > 1 and len({m[2] for _, m in named}) < len(named):
        raise InputError(
            f"{folder} has several sets of dumps ({', '.join(sorted(prefixes)[:4])}). Keep one to a folder"
        )
    files: dict[int, Path] = {}
    for path, match in named:
        if (rank := int(match[2][:10])) >= MAX_RANKS:
            raise InputError(f"{path.name} doesn't end with a rank below {MAX_RANKS:,}")
        if files.setdefault(rank, path).parent != path.parent:
            raise InputError(f"rank {rank} has a dump in both {files[rank].parent} and {path.parent}. Give one of them")
    return files


def _candidates(folder: Path) -> list[tuple[Path, re.Match[str]]]:
    """The numbered files that are named like one that starts like a dump, or all of them if none does.

    An empty `job.e4812` or a `config_1.json` looks like a damaged dump, and only its name tells it apart.
    """
    by_name: dict[str, list[tuple[Path, re.Match[str]]]] = {}
    for path, match in _numbered_files(folder):
        by_name.setdefault(re.sub(r"\d+", "", match[1]), []).append((path, match))  # A name may hold a node's number.
    dumps = [files for files in by_name.values() if any(_has_dump_key(path) for path, _ in files)]
    return sorted((file for files in dumps or by_name.values() for file in files), key=lambda file: file[0])


def _numbered_files(folder: Path) -> Iterator[tuple[Path, re.Match[str]]]:
    """The files that may be dumps, whose names end with a rank. Each node may have a subfolder of its own."""
    for path in sorted(path for pattern in ("*", "*/*") for path in folder.glob(pattern)):
        if (match := _NUMBERED.fullmatch(path.name)) and path.is_file() and _may_be_dump(path):
            yield path, match


def _first_bytes(path: Path, count: int) -> bytes:
    """Empty if the file can't be read, as with another user's `core.1234`. If it is a dump, `read_folder` says why."""
    try:
        with path.open("rb") as file:
            return file.read(count)
    except OSError:
        return b""


def _has_dump_key(path: Path) -> bool:
    return bool(_DUMP_KEY.search(_first_bytes(path, _KEY_WITHIN_BYTES).replace(b"\0", b"")))  # UTF-16 pads with zeros.


def _may_be_dump(path: Path) -> bool:
    """Whether a file is a pickle, JSON or empty, as a damaged dump may be. Other kinds of file are left out."""
    if path.name.startswith(".") or path.suffix.lower() in (".log", ".txt", ".out", ".err", ".pt", ".pth", ".csv"):
        return False
    if path.suffix == ".json" and path.with_name(MANIFEST).exists():  # A run folder has files such as hang-1.json.
        return _has_dump_key(path)
    start = _first_bytes(path, _OTHER_KEY_WITHIN_BYTES)
    if not start.startswith(b"\x80") and _OTHER_KEY.search(start):
        return False
    return not start or start.startswith(b"\x80") or start.lstrip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").startswith(b"{")


def _read(path: Path) -> Dump:
    if path.stat().st_size > MAX_DUMP_BYTES:
        raise InputError(f"it is over {MAX_DUMP_BYTES >> 20} MiB")
    content = path.read_bytes()
    dump = _DataOnly(io.BytesIO(content)).load() if content.startswith(b"\x80") else json.loads(content)
    if "entries" not in dump and "pg_config" not in dump:
        raise ValueError
    members = {}
    for name, config in dump.get("pg_config", {}).items():
        ranks = json.loads(config["ranks"]) if isinstance(config["ranks"], str) else config["ranks"]
        if ranks and all(0 <= int(rank) < MAX_RANKS for rank in ranks):
            members[str(name)] = tuple(map(int, ranks))

    def key_of(name: str) -> str:
        """A group's name with its lowest rank, since groups that were split from one parent can share a name."""
        return f"{name}@{min(members[name])}" if name in members and name != DEFAULT_GROUP else name

    entries = dump.get("entries") or []
    flight = read_flight(entries, key_of)
    # A hooked backend's `pg_status` holds ids of operations, which are not sequence numbers.
    if not any(backend_of(entry) in HOOKED_BACKENDS for entry in entries):
        stated = {key_of(name): sequence for name, sequence in _stated_completions(dump).items()}
        flight = replace(flight, completed=stated | flight.completed)
    return Dump(flight, {key_of(name): ranks for name, ranks in members.items()}, bool(entries))


def _stated_completions(dump: Any) -> dict[str, int]:
    """Each group's last completed collective according to `pg_status`, for groups with no entry in the dump.

    `pg_status` numbers the groups in their order of creation on this rank, so the numbers are matched to names by
    order.
    """
    names, status = list(dump.get("pg_config", {})), dump.get("pg_status", {})
    if len(names) != len(status) or not all(str(name).isdecimal() for name in names):
        return {}
    numbered = dict(zip(sorted(status, key=int), sorted(names, key=int), strict=True))
    return {str(name): int(status[number]["last_completed_collective"]) for number, name in numbered.items()}
