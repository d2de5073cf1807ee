"""Sorts files by their kind, and has each reader read all of its own at once."""

from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from rankwatch.base.errors import InputError
from rankwatch.base.plugins import modules_with
from rankwatch.readers.files import start_of


def sort_files(paths: Sequence[Path]) -> tuple[dict[ModuleType, list[Path]], list[str]]:
    """The files that each reader recognizes, and why any file couldn't be opened."""
    readers = modules_with("recognizes", "rankwatch.readers")
    readers.sort(key=lambda reader: getattr(reader, "IS_FALLBACK", False))
    sorted_files: dict[ModuleType, list[Path]] = {}
    problems = []
    for path in paths:
        try:
            start = start_of(path)
        except OSError as error:
            problems.append(f"can't read {path}: {error.strerror}")
        except InputError as error:
            problems.append(str(error))
        else:
            if reader := next((reader for reader in readers if reader.recognizes(start)), None):
                sorted_files.setdefault(reader, []).append(path)
    return sorted_files, problems
