"""Chooses the reader for a path, and has it read.

A reader is a module in this folder or below it. It is found by listing the folder, and defines:

- `accepts(path) -> bool`: whether the path is its kind of input. Every reader is asked, so this looks only at names and
  at the start of a file.
- `read(path) -> Analysis`, which raises `InputError` for bad input.
- Optionally `READS`, a phrase that names its input in the error for a path that no reader accepts.
- Optionally `check(path)`, which is called only if no reader accepts the path. It raises `InputError` if it can say
  what is wrong, such as a missing column.
- Optionally `SOURCE`, as below.

If several readers accept a path, the first in the order of their file names reads it.

A reader of files that may lie among others in a folder defines these in place of `accepts` and `read`:

- `recognizes(start) -> bool`: whether a file that starts with this text is its kind. The text is already unpacked.
- `read_files(paths) -> Analysis`, which gets all the files of its kind at once. It may return None if they
  turn out not to be.
- `SOURCE`, a few words that name those files in a joint verdict.
- Optionally `IS_FALLBACK`, to be asked last.
- Optionally `MAY_BE_IN_A_LOG`, if a job can print this kind into its log. The fallback then reads those files too.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from rankwatch.base.errors import InputError
from rankwatch.base.plugins import modules_with
from rankwatch.base.text import encodable, plural
from rankwatch.detectors.postmortem.verdict import one_verdict
from rankwatch.readers.files import copy_of_pipe, files_in, holds_runs, runs_below, sort_files
from rankwatch.schema.advice import AdviceReport
from rankwatch.schema.finding import Finding
from rankwatch.schema.traces import RankTimes

LISTED_PROBLEMS = 3  # Files that can't be read usually share one cause.
_Task = tuple[ModuleType, Callable[[Any], "Analysis | None"], Any]  # A reader, its function, and what that is to read.


@dataclass(frozen=True)
class Analysis:
    findings: list[Finding]
    notes: tuple[str, ...] = ()  # Sentences to show below the findings, such as which run of a folder was read.
    advice: AdviceReport | None = None  # None if this kind of input can't show what would make the job faster.
    ranks: tuple[RankTimes, ...] = ()  # From traces.
    by_source: Mapping[str, Sequence[Finding]] | None = None  # The findings again, if the files were of several kinds.


def analyze(path: Path) -> Analysis:
    try:
        path.stat()  # So that no reader has to explain a path that doesn't exist.
        if path.is_file() or path.is_dir():
            return _analyze(path)
        with copy_of_pipe(path) as copy:  # Every reader looks at the start, and a pipe can be read only once.
            try:
                analysis = _analyze(copy)
            except InputError as error:
                raise InputError(str(error).replace(str(copy), str(path))) from None
            return replace(analysis, notes=tuple(note.replace(str(copy), str(path)) for note in analysis.notes))
    except OSError as error:
        raise InputError(f"can't read {error.filename or path}: {error.strerror}") from None


def _analyze(path: Path) -> Analysis:
    readers = modules_with("accepts", "rankwatch.readers")
    whole = next((reader for reader in readers if reader.accepts(path)), None)
    if whole is not None and (path.is_file() or holds_runs(path)):
        analysis: Analysis = whole.read(path)
        return replace(analysis, notes=(*analysis.notes, *_beside_runs(path))) if path.is_dir() else analysis
    sorted_files, problems = sort_files(files_in(path) if path.is_dir() else [path])
    tasks: list[_Task] = [(reader, reader.read_files, paths) for reader, paths in sorted_files.items()]
    if whole is not None:
        tasks.append((whole, whole.read, path))
    elif path.is_dir():
        tasks += _in_subfolder(path, readers)
    parts: dict[str, Analysis] = {}
    for reader, read, source in tasks:
        try:
            if (part := read(source)) is not None:
                parts[getattr(reader, "SOURCE", reader.__name__)] = part
        except InputError as error:
            problems.insert(0, str(error))
    if path.is_dir() and (runs := runs_below(path)):
        problems.append(f"{runs} holds what rankwatch itself recorded. Give that folder to have it judged")
    if parts:
        return _joined(parts, problems)
    if problems:
        raise InputError(problems[0])
    inputs = "; ".join(reader.READS for reader in modules_with("READS", "rankwatch.readers"))
    raise InputError(f"{_problem_with(path, readers)}. These can be read: {inputs}")


def _beside_runs(folder: Path) -> list[str]:
    """A note on the files that lie beside run folders. They may be of any of those runs, so they aren't judged."""
    try:
        others = files_in(folder)
    except InputError:
        return ["Left out: the many files beside the run. To have some of them judged, give a folder of only those."]
    if not others:
        return []
    which = f"{plural(len(others), 'file')} beside the run, such as {others[0]}" if others[1:] else str(others[0])
    return [encodable(f"Left out: {which}. To have a log judged, give its path, or a folder that holds no run.")]


def _in_subfolder(folder: Path, readers: list[ModuleType]) -> list[_Task]:
    """A reader of whole folders, with the folder below this one that it accepts, such as `dumps/`."""
    folders = [path for path in sorted(folder.iterdir()) if path.is_dir() and not holds_runs(path)]
    return [(reader, reader.read, path) for path in folders for reader in readers if reader.accepts(path)][:1]


def _joined(parts: dict[str, Analysis], problems: list[str]) -> Analysis:
    by_source: dict[str, Sequence[Finding]] = {}
    for source, part in parts.items():
        by_source |= part.by_source or {source: part.findings}
    notes = [note for part in parts.values() for note in part.notes]
    notes += [f"Left out: {problem}." for problem in problems[:LISTED_PROBLEMS]]
    timed = next((part for part in parts.values() if part.advice is not None), Analysis([]))
    return Analysis(one_verdict(by_source), tuple(map(encodable, notes)), timed.advice, timed.ranks)


def _problem_with(path: Path, readers: list[ModuleType]) -> str:
    """The first reader's reason for not accepting the path, or a general one."""
    for reader in readers:
        if hasattr(reader, "check"):
            try:
                reader.check(path)
            except InputError as error:
                why = str(error).replace(f"{path}, ", "as a table, ").replace(str(path), "it")
                return f"{path} is of no known kind ({why})"
    return f"{path} is of no known kind"
