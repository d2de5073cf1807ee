"""Opens the files that users bring, plain or gzipped, a block at a time and within stated limits."""

import gzip
import os
import tempfile
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from types import ModuleType

from rankwatch.base.errors import InputError
from rankwatch.base.plugins import modules_with
from rankwatch.base.text import size
from rankwatch.runs.run_folder import MANIFEST

BLOCK_BYTES = 256 * 1024  # Fits the processor's cache, where it is searched many times.
MAX_FILE_BYTES = 4 << 30  # After unpacking. A log of this size takes a minute or two.
MAX_PIPE_BYTES = 2 << 30  # It is copied to the temporary folder, which may be small.
MAX_FOLDER_BYTES = 16 << 30  # Of the files that some reader recognizes, as they are stored.
MAX_FILES = 50_000  # torchrun's --log-dir has three for each rank.
MAX_DEPTH = 6  # torchrun's --log-dir is three deep, and may lie in a folder for each node.
# After this much, the rate at which a gzipped file expands shows whether it will end far past the limit.
PROJECT_AFTER_BYTES = 128 << 20
_GZIP_MAGIC = b"\x1f\x8b"
_SKIPPED_FOLDERS = frozenset({"__pycache__", "node_modules", "site-packages"})
# Source code, documents and data sets quote errors too.
_SKIPPED_SUFFIXES = frozenset(
    {".py", ".pyi", ".ipynb", ".sh", ".sbatch", ".c", ".cpp", ".cu", ".h", ".js", ".html", ".md", ".rst", ".diff"}
    | {".patch", ".yaml", ".yml", ".toml", ".csv", ".jsonl", ".bin", ".npy", ".pt", ".pth", ".safetensors", ".tar"}
)


def blocks_of(path: Path) -> Generator[bytes, None, None]:
    """The content of a file, unpacked if it is gzipped. One that was cut short gives what it has."""
    stored_bytes, total_bytes = path.stat().st_size, 0
    with path.open("rb") as stored:
        file = gzip.GzipFile(fileobj=stored) if stored.peek(2).startswith(_GZIP_MAGIC) else stored
        block = bytearray()
        try:
            while piece := file.read1(BLOCK_BYTES - len(block)):  # Unlike `read`, it loses nothing at a broken end.
                block += piece
                if len(block) < BLOCK_BYTES:
                    continue
                yield bytes(block)
                block.clear()
                total_bytes += BLOCK_BYTES
                projected = total_bytes * stored_bytes / stored.tell() if total_bytes >= PROJECT_AFTER_BYTES else 0
                if max(total_bytes, stored_bytes, projected / 2) > MAX_FILE_BYTES:
                    raise InputError(
                        f"{path} holds more than the limit of {size(MAX_FILE_BYTES)}. "
                        "Of a log, keep the end, as with `tail -c 1G`. Of a trace, record fewer steps"
                    )
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            if not total_bytes and not block:
                raise InputError(f"{path} is a damaged gzip file: {error}") from None
        if block:
            yield bytes(block)


def as_text(content: bytes) -> str:
    """Decodes a part of a file. It drops zeros, which a crash leaves in a log and UTF-16 puts between the letters."""
    return content.replace(b"\0", b"").decode(errors="replace").removeprefix("\ufeff")


def start_of(path: Path) -> str:
    """The text of the first block of a file, from which readers tell its kind."""
    with closing(blocks_of(path)) as blocks:
        return as_text(next(blocks, b""))


def files_in(folder: Path) -> list[Path]:
    """The plain files in a folder and below it, sorted. Hidden files, code, data and run folders are left out."""
    found: list[Path] = []
    for parent, folders, names in os.walk(folder):
        here = Path(parent)
        is_deepest = len(here.parts) - len(folder.parts) >= MAX_DEPTH
        folders[:] = [name for name in folders if not (is_deepest or name.startswith(".") or name in _SKIPPED_FOLDERS)]
        if MANIFEST in names:
            folders.clear()
            continue
        found += [here / name for name in names if not name.startswith(".")]
        if len(found) > MAX_FILES:
            raise InputError(f"{folder} has more than the limit of {MAX_FILES:,} files. Give the folder of one job")
    return sorted(path for path in found if path.suffix not in _SKIPPED_SUFFIXES and path.is_file())


def holds_runs(folder: Path) -> bool:
    """Whether this is a run folder or the folder above one."""
    # `Path.is_file` raises in a folder that may not be entered, such as `lost+found`.
    return os.path.isfile(folder / MANIFEST) or any(folder.glob(f"*/{MANIFEST}"))  # noqa: PTH113


def runs_below(folder: Path) -> Path | None:
    """The first subfolder that is the folder above a run, as `rankwatch-runs` is."""
    return next((manifest.parents[1] for manifest in sorted(folder.glob(f"*/*/{MANIFEST}"))), None)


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
                if getattr(reader, "MAY_BE_IN_A_LOG", False):
                    sorted_files.setdefault(readers[-1], []).append(path)
    if sum(path.stat().st_size for own in sorted_files.values() for path in own) > MAX_FOLDER_BYTES:
        raise InputError(f"the files hold more than the limit of {size(MAX_FOLDER_BYTES)}. Give the folder of one job")
    return sorted_files, problems


@contextmanager
def copy_of_pipe(pipe: Path) -> Iterator[Path]:
    """A temporary file with all that the pipe holds."""
    with tempfile.TemporaryDirectory(prefix="rankwatch-") as folder:
        copy = Path(folder, "input")
        with pipe.open("rb") as source, copy.open("wb") as target:
            while block := source.read(BLOCK_BYTES):
                if target.tell() + len(block) > MAX_PIPE_BYTES:
                    raise InputError(f"{pipe} holds more than the limit of {size(MAX_PIPE_BYTES)}. Save it as a file")
                target.write(block)
        yield copy
