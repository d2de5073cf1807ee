"""A profile as plain text and as CSV."""

import csv
import io
from collections.abc import Callable, Sequence
from itertools import groupby

import msgspec
from rich.cells import cell_len

from rankwatch.base.text import name_ranks, plural, printable
from rankwatch.views.profile import Row, Table

LISTED_VERDICTS = 8  # One node's ranks. More would push the table off the screen.


def _percent(ratio: float) -> str:
    text = f"{ratio:.2%}"
    return "<0.01%" if ratio > 0 and text == "0.00%" else text


def _time(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.3f}{unit}"


def _size(size: float) -> str:
    for power, unit in ((30, "GB"), (20, "MB"), (10, "KB")):
        if abs(size) >= 1 << power:
            return f"{size / (1 << power):.2f} {unit}"
    return f"{size} B"


# For each field, its heading in torch's table and the function that formats a cell as torch does.
COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "self_cpu_ratio": ("Self CPU %", _percent),
    "self_cpu_seconds": ("Self CPU", _time),
    "cpu_total_ratio": ("CPU total %", _percent),
    "cpu_total_seconds": ("CPU total", _time),
    "cpu_avg_seconds": ("CPU time avg", _time),
    "self_cuda_seconds": ("Self CUDA", _time),
    "self_cuda_ratio": ("Self CUDA %", _percent),
    "cuda_total_seconds": ("CUDA total", _time),
    "cuda_avg_seconds": ("CUDA time avg", _time),
    "cpu_memory_bytes": ("CPU Mem", _size),
    "self_cpu_memory_bytes": ("Self CPU Mem", _size),
    "cuda_memory_bytes": ("CUDA Mem", _size),
    "self_cuda_memory_bytes": ("Self CUDA Mem", _size),
    "calls": ("# of Calls", str),
}


def as_text(table: Table, *, nested: bool, left_out: Sequence[int] = ()) -> str:
    """Format a table for each rank. The verdicts come last, where they are seen first."""
    windows = {window.rank: window for window in table.windows}
    lines = []
    for rank, rows in groupby(table.rows, lambda row: row.rank):
        window = windows[rank]
        lines += [f"rank {rank}, {plural(window.steps, 'step')} from step {window.first_step}"]
        lines += [*_grid(list(rows), nested), ""]
    if not table.rows:
        lines += ["No row matches.", ""]
    verdicts = list(table.verdicts[:LISTED_VERDICTS])
    if more := len(table.verdicts) - len(verdicts):
        verdicts.append(f"and {plural(more, 'more rank')}, which --json lists")
    closing = [("also", f"--ranks shows {name_ranks(left_out)}")] * bool(left_out)
    closing += [("note", note) for note in table.notes]
    closing += [("trace", f"{table.trace}, for ui.perfetto.dev")] * bool(table.trace)
    closing += [("differs", verdict) for verdict in verdicts]
    return "\n".join(lines + [f"{label:<8} {printable(text)}" for label, text in closing]).rstrip() + "\n"


def _grid(rows: list[Row], nested: bool) -> list[str]:
    """Format one rank's rows. As in torch's table, a column with no values is left out."""
    columns = [
        ["Name", *("  " * row.depth * nested + printable(row.name) for row in rows)],
        ["Pass", *(row.pass_ for row in rows)],
    ]
    for name, (heading, write) in COLUMNS.items():
        values = [getattr(row, name) for row in rows]
        if any(value is not None for value in values):
            columns.append([heading, *("-" if value is None else write(value) for value in values)])
    for index, cells in enumerate(columns):
        width = max(map(cell_len, cells))
        cells.insert(1, "-" * width)
        cells[:] = [cell + " " * (width - cell_len(cell)) if index < 2 else cell.rjust(width) for cell in cells]
    return ["  ".join(cells) for cells in zip(*columns, strict=True)]


def as_csv(table: Table) -> str:
    output = io.StringIO()
    writer = csv.DictWriter(output, Row.__struct_encode_fields__)
    writer.writeheader()
    for row in table.rows:
        name = printable(row.name)
        # A spreadsheet would take a name that begins with a sign for a formula.
        writer.writerow(msgspec.to_builtins(row) | {"name": "'" * name.lstrip().startswith((*"=+-@",)) + name})
    return output.getvalue()
