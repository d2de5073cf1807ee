"""Chooses the reader for a path, and has it read.

A reader is a module in this folder. It is found by listing the folder, and defines:

- `accepts(path) -> bool`: whether the path is its kind of input. Every reader is asked, so this looks only at names and
  at the start of a file. It must not read from a pipe, which can be read only once.
- `read(path) -> Analysis`, which raises `InputError` for bad input.
- Optionally `READS`, a phrase that names its input in the error for a path that no reader accepts.
- Optionally `check(path)`, which is called only if no reader accepts the path. It raises `InputError` if it can say
  what is wrong, such as a missing column.

If several readers accept a path, the first in the order of their file names reads it.

A reader of files that may lie among others in a folder defines these in place of `accepts` and `read`:

- `recognizes(start) -> bool`: whether a file that starts with this text is its kind. The text is already unpacked.
- `read_files(paths) -> Analysis`, which gets all the files of its kind at once.
- `SOURCE`, a few words that name those files in a joint verdict.
"""

from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from rankwatch.base.errors import InputError
from rankwatch.base.plugins import modules_with
from rankwatch.detectors.postmortem.verdict import one_verdict
from rankwatch.readers.files import files_in
from rankwatch.readers.folders import sort_files
from rankwatch.schema.advice import AdviceReport
from rankwatch.schema.finding import Finding


@dataclass(frozen=True)
class Analysis:
    findings: list[Finding]
    notes: tuple[str, ...] = ()  # Sentences to show below the findings, such as which run of a folder was read.
    advice: AdviceReport | None = None  # None if this kind of input can't show what would make the job faster.


def analyze(path: Path) -> Analysis:
    readers = modules_with("accepts", "rankwatch.readers")
    try:
        path.stat()  # So that no reader has to explain a path that doesn't exist.
        for reader in readers:
            if reader.accepts(path):
                analysis: Analysis = reader.read(path)
                return analysis
        sorted_files, _ = sort_files(files_in(path) if path.is_dir() else [path])
        if parts := {reader.SOURCE: reader.read_files(paths) for reader, paths in sorted_files.items()}:
            findings = one_verdict({source: part.findings for source, part in parts.items()})
            return Analysis(findings, tuple(note for part in parts.values() for note in part.notes))
        problem = _problem_with(path, readers)
    except OSError as error:
        raise InputError(f"can't read {error.filename or path}: {error.strerror}") from None
    inputs = "; ".join(getattr(reader, "READS", reader.__name__.rpartition(".")[2]) for reader in readers)
    raise InputError(f"{problem}. These can be read: {inputs}")


def _problem_with(path: Path, readers: list[ModuleType]) -> str:
    """The first reader's reason for not accepting the path, or a general one."""
    for reader in readers:
        if hasattr(reader, "check"):
            try:
                reader.check(path)
            except InputError as error:
                return str(error)
    return f"{path} is of no known kind"
