"""The text of `rankwatch runs` and `rankwatch nodes`.

The tables are laid out here and not by rich, which would take over a second for a thousand rows.
"""

import shlex
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import PurePath

from rankwatch.base.text import duration, plural, printable
from rankwatch.schema.history import RUNNING, AttemptSummary, CheckpointAdvice, Lost, NodeSummary, RunSummary
from rankwatch.schema.status import Outcome

MAX_CELL_CHARACTERS = 48  # A longer name is cut, so that it doesn't widen every row. `--json` has it whole.
ADVISED_RUNS = 5  # The list has checkpoint advice for this many of the newest runs that failed.
LISTED_CLEAN_NODES = 16  # Beyond this many, nodes with no finding are only counted.
SHORT_COMMIT = 12


def runs_text(runs: Sequence[RunSummary]) -> str:
    headings = ("run", "user", "last seen", "outcome", "attempts", "time", "goodput", *(use.value for use in Lost))
    rows = [
        (
            run.run,
            run.user or "-",
            _date(run.ended_at),
            run.outcome,
            str(run.attempts),
            _seconds(_whole_seconds(run)),
            _percent(run.goodput_ratio),
            *(_seconds(run.lost_seconds[use.value]) for use in Lost),
        )
        for run in runs
    ]
    advised = [(run.run, run.checkpoint_advice) for run in runs if run.checkpoint_advice][:ADVISED_RUNS]
    lines = [f"{printable(name)}: {checkpoint_advice_text(advice)}" for name, advice in advised]
    return "\n".join([*_table(headings, rows, left=range(4)), *[""] * bool(lines), *lines])


def run_text(run: RunSummary) -> str:
    """One run, with its attempts."""
    lost = ", ".join(f"{use} {duration(seconds)}" for use, seconds in run.lost_seconds.items() if seconds)
    facts = {
        "user": run.user,
        "command": run.command,
        "commit": run.commit,
        "tags": ",".join(f"{name}={text}" for name, text in run.tags.items()),
        "goodput": run.goodput_ratio is not None and f"{run.goodput_ratio:.0%} of {duration(_whole_seconds(run))}",
        "lost": lost,
        "advice": run.checkpoint_advice and checkpoint_advice_text(run.checkpoint_advice),
    }
    headings = ("attempt", "started", "outcome", "resumed from", "commit", "time", "ranks", "steps", "redone")
    rows = [
        (
            str(each.number),
            _date(each.started_at),
            each.outcome + ("" if each.end_was_seen or each.outcome == RUNNING else "*"),
            _origin(each),
            (each.commit or "-")[:SHORT_COMMIT],
            _seconds(each.ended_at - each.started_at),
            f"{each.world_size:,}",
            f"{each.steps:,}",
            f"{each.redone_steps:,}",
        )
        for each in run.attempt_details
    ]
    folders = ["folder", *(printable(each.folder) for each in run.attempt_details)]
    table = [f"{line}  {folder}" for line, folder in zip(_table(headings, rows, left=range(5)), folders, strict=True)]
    if any(row[2].endswith("*") for row in rows):
        table.append("* No end was recorded: its monitor was killed with it, or its node was lost.")
    state = "is running" if run.outcome == RUNNING else "was cancelled" if run.outcome == Outcome.CANCELLED else None
    heading = f"{printable(run.run)} {state or run.outcome}, with {plural(run.attempts, 'attempt')}"
    return "\n".join([heading, *(f"  {name:<8} {printable(text)}" for name, text in facts.items() if text), "", *table])


def checkpoint_advice_text(advice: CheckpointAdvice) -> str:
    steps = f" ({plural(advice.interval_steps, 'step')})" if advice.interval_steps else ""
    now = f", where it now saves every {duration(advice.current_seconds)}" if advice.current_seconds else ""
    trained, failures = duration(advice.seconds_between_failures * advice.failures), plural(advice.failures, "failure")
    return (
        f"save a checkpoint every {duration(advice.interval_seconds)}{steps}{now}. "
        f"A save takes {duration(advice.save_seconds)}, and {trained} of training had {failures}."
    )


def nodes_text(nodes: Sequence[NodeSummary]) -> str:
    clean = [node for node in nodes if not node.findings]
    shown = nodes if len(clean) <= LISTED_CLEAN_NODES else [node for node in nodes if node.findings]
    headings = ("node", "suspect", "runs", "faulty runs", "score", "last fault", "findings")
    rows = [
        (
            node.node,
            "yes" if node.suspect else "no",
            f"{node.runs:,}",
            f"{node.faulty_runs:,}",
            f"{node.score:.2f}",
            _date(node.last_fault_at) if node.last_fault_at else "-",
            ", ".join(f"{count} {kind}" for kind, count in node.kinds.items()) or "-",
        )
        for node in shown
    ]
    lines = _table(headings, rows, left=(0, 1, 5, 6)) if rows else []
    if len(shown) < len(nodes):
        lines.append(f"{plural(len(clean), 'node')} had no finding. --json lists them.")
    flag = exclude_flag(nodes)
    verdict = f"To leave the suspect nodes out of a Slurm job:\n  {flag}" if flag else "No node is suspect."
    return "\n".join([*lines, "", verdict])


def exclude_flag(nodes: Sequence[NodeSummary]) -> str | None:
    """The flag for `sbatch` and `srun`, quoted for a shell. None if no node is suspect."""
    names = [printable(node.node) for node in nodes if node.suspect]
    return f"--exclude={shlex.quote(','.join(names))}" if names else None


def for_launch_page(run: RunSummary | None) -> RunSummary | None:
    """The run as the page of one of its launches shows it, or None if it has only one attempt.

    That page may be open to the network or be attached to a ticket. So it gets no command, and no folder's whole path.
    """
    if run is None or run.attempts < 2:
        return None
    attempts = tuple(replace(each, command=None, folder=PurePath(each.folder).name) for each in run.attempt_details)
    return replace(run, command=None, attempt_details=attempts)


def _origin(attempt: AttemptSummary) -> str:
    if attempt.resumed_attempt is None:
        return "unknown" if attempt.steps else "-"
    if not attempt.resumed_attempt:
        return "the beginning"
    return f"attempt {attempt.resumed_attempt}, step {attempt.resumed_step:,}"


def _whole_seconds(run: RunSummary) -> float:
    return run.useful_seconds + sum(run.lost_seconds.values())


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]], *, left: Collection[int]) -> list[str]:
    """Lines of aligned columns. Those in `left` are text, and the others numbers."""
    cells = [headings, *([_cut(printable(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    pads = [str.ljust if index in left else str.rjust for index in range(len(widths))]
    padded = ([pad(cell, width) for pad, cell, width in zip(pads, row, widths, strict=True)] for row in cells)
    return ["  ".join(row).rstrip() for row in padded]


def _cut(text: str) -> str:
    return text if len(text) <= MAX_CELL_CHARACTERS else text[: MAX_CELL_CHARACTERS - 3] + "..."


def _date(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(at))


def _seconds(seconds: float) -> str:
    return duration(seconds) if seconds >= 0.0005 else "-"


def _percent(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.0%}"
