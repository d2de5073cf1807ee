"""Reads saved output of NCCL's RAS, as text or as JSON. A file may hold several reports, and a folder several jobs'."""

import re
from contextlib import closing
from pathlib import Path

from rankwatch.base.errors import InputError
from rankwatch.base.text import plural, size
from rankwatch.detectors.liveness.ras import ras_finding, stands_still
from rankwatch.readers.analysis import Analysis
from rankwatch.readers.files import as_text, blocks_of
from rankwatch.readers.logs.prefixes import split_line
from rankwatch.schema.finding import Finding, Kind
from rankwatch.schema.logs import Writer
from rankwatch.schema.ras import MAX_RAS_BYTES, RasReport
from rankwatch.schema.ras_json import is_json, parse_json
from rankwatch.schema.ras_text import is_text, parse_text

READS = "NCCL RAS output"
SOURCE = "NCCL RAS"
MAY_BE_IN_A_LOG = True  # A batch script may run `ncclras` beside the job.
# A report has one of these. Only then is it worth taking the prefixes off each line.
_HINTS = ('"communicators"', "Communicators...", ") MISMATCH", ") INCOMPLETE", ") ERROR", "PEER_DEAD")
_BARE_JSON = re.compile(r'^[ \t]{0,8}(\{.{0,500})?"communicators"', re.M)


def recognizes(start: str) -> bool:
    return _is_report(start) or _is_report(_without_prefixes(start))


def _is_report(text: str) -> bool:
    return is_json(text) or is_text(text)


def _without_prefixes(text: str) -> str:
    """Takes off colours, timestamps and labels. Every node reports on the whole job, so one node's lines are kept."""
    if not any(hint in text for hint in _HINTS) or is_text(text) or _BARE_JSON.search(text):
        return text
    streams: dict[str, list[str]] = {}
    for raw in text.splitlines():
        line = next(split_line(raw, 0, Writer()))
        streams.setdefault(line.writer.stream, []).append(line.text)
    return next(filter(_is_report, map("\n".join, streams.values())), text)


def read_files(paths: list[Path]) -> Analysis:
    reports = [report for path in sorted(paths, key=_by_number) for report in _read(path)]
    if all(report.timestamp for report in reports):
        reports.sort(key=lambda report: report.timestamp)
    findings, notes = [], []
    for own in _by_job(reports):
        finding = ras_finding(own)
        findings += [finding] if finding else []
        notes += _notes(own, finding)
    return Analysis(findings, tuple(dict.fromkeys(notes)))


def _by_number(path: Path) -> tuple[Path, int, str]:
    """Puts `ras-9.txt` before `ras-10.txt`."""
    return path.parent, len(path.name), path.name


def _read(path: Path) -> list[RasReport]:
    content = bytearray()
    with closing(blocks_of(path)) as blocks:
        for block in blocks:
            content += block
            if len(content) > MAX_RAS_BYTES:
                raise InputError(f"{path} is over the limit of {size(MAX_RAS_BYTES)} for RAS output. Keep two reports")
    text = _without_prefixes(as_text(bytes(content)))
    try:
        reports = parse_json(text) if is_json(text) else parse_text(text)
    except InputError as error:
        raise InputError(f"{path} looks like NCCL RAS output, but {error}") from None
    if not reports:
        raise InputError(f"{path} looks like NCCL RAS output, but holds no report")
    return reports


def _by_job(reports: list[RasReport]) -> list[list[RasReport]]:
    """Reports that share a communicator are of one job. A healthy one in text names none, and joins the one before."""
    jobs: list[list[RasReport]] = []
    owners: dict[str, list[RasReport]] = {}
    for report in reports:
        names = [each.hash for each in report.communicators]
        job = next((owners[name] for name in names if name in owners), None)
        if job is None and jobs and not report.is_complete and not jobs[-1][-1].is_complete:
            job = jobs[-1] if not names or not jobs[-1][-1].communicators else None
        if job is None:
            jobs.append(job := [])
        job.append(report)
        owners |= dict.fromkeys(names, job)
    return jobs


def _notes(reports: list[RasReport], finding: Finding | None) -> list[str]:
    last = reports[-1]
    if finding is not None:
        named = ", ".join(text for label, text in finding.details if label == "culprit")
        rows = [f"Out of step: {named}."] if named else []
        return [*rows, finding.advice] if finding.kind is Kind.STALL else []  # A stall is printed as one line.
    if last.is_cut_short:
        return ["RAS's table flags a communicator, but the details below it are missing. Save the whole report."]
    if any(each.is_changing for each in last.communicators):
        return ["RAS shows a communicator being made or ended. That is normal, unless later reports show the same."]
    if last.is_complete and stands_still(reports):
        return [
            "No collective was launched between RAS's last two reports, and no rank is behind. "
            "If the job is hung, run `rankwatch attach` on its nodes."
        ]
    if len(reports) > 1 and last.launched > reports[-2].launched:
        return [f"Collectives were launched between the last two of RAS's {plural(len(reports), 'report')}."]
    return ["Every rank answers RAS, and none is behind."]
