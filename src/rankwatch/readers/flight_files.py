"""Reads a folder of torch's Flight Recorder dumps, pickle or JSON, one for each rank. It runs no code from them."""

import io
import json
import pickle
import re
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rankwatch.base.errors import InputError
from rankwatch.schema.flight import Flight, read_flight
from rankwatch.schema.rank import MAX_RANKS

MAX_DUMP_BYTES = 64 * 1024 * 1024  # Torch's 2,000 entries, each with a deep stack, make a few MB.
_NUMBERED = re.compile(r"(.*?)(\d+)((?:\.[a-z]+)*)", re.I | re.S)
DEFAULT_GROUP = "0"


@dataclass(frozen=True)
class Dump:
    flight: Flight
    members: dict[str, tuple[int, ...]]  # Of each of this rank's groups, where the dump lists them.
    has_entries: bool


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}, and a dump holds only plain data")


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


def _files(folder: Path) -> dict[int, Path]:
    """A dump's name ends with its rank. Logs and the like may lie beside them, and each node may have a folder."""
    try:
        paths = sorted(path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.is_file())
        named = [(path, match) for path in paths if (match := _NUMBERED.fullmatch(path.name)) and _may_be_dump(path)]
    except OSError as error:
        raise InputError(f"can't read {error.filename}: {error.strerror}") from None
    if not named:
        hint = "For a run folder, use `rankwatch report`" if (folder / "run.json").exists() else "Give a CSV, or dumps"
        raise InputError(f"{folder} has no Flight Recorder dump, named like nccl_trace_rank_0. {hint}")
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


def _may_be_dump(path: Path) -> bool:
    if path.name.startswith(".") or path.suffix.lower() in (".log", ".txt", ".out", ".err", ".pt", ".pth", ".csv"):
        return False
    with path.open("rb") as file:
        start = file.read(64)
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
        """Groups that were split from one parent can share a name."""
        return f"{name}@{min(members[name])}" if name in members and name != DEFAULT_GROUP else name

    entries = dump.get("entries") or []
    flight = read_flight(entries, key_of)
    stated = {key_of(name): sequence for name, sequence in _stated_completions(dump).items()}
    flight = replace(flight, completed=stated | flight.completed)
    return Dump(flight, {key_of(name): ranks for name, ranks in members.items()}, bool(entries))


def _stated_completions(dump: Any) -> dict[str, int]:
    """For groups of which a dump holds no entry. Their status is listed by a local number, in order of creation."""
    names, status = list(dump.get("pg_config", {})), dump.get("pg_status", {})
    if len(names) != len(status) or not all(str(name).isdecimal() for name in names):
        return {}
    numbered = dict(zip(sorted(status, key=int), sorted(names, key=int), strict=True))
    return {str(name): int(status[number]["last_completed_collective"]) for number, name in numbered.items()}
