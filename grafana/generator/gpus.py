"""The run's GPUs, by rank. Each chart shows those that stand out."""

from collections.abc import Callable

from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana.generator import verdicts
from grafana.generator.board import any_of, board, run_variable, variable
from grafana.generator.panels import Panel, lines
from grafana.generator.promql import MAX_LINES, RATE, extremes, in_range, increase_in_range, named, rate, series
from rankwatch.detectors.hardware.gpu_fault import HARDWARE_XIDS

_ENDS = {"topk": "highest", "bottomk": "lowest"}


def build() -> Dashboard:
    variables = [run_variable(), any_of(variable("node", series("gpu_power_watts")), ".+").multi(True)]
    reasons = _used("clock_event_active", by="node, rank, reason")
    layout = [
        [verdicts.open_findings(series)],
        [
            _gauge("Utilization", "Any kernel counts, even one waiting in NCCL.", "percentunit", "utilization_ratio"),
            _gauge("Multiprocessor activity", "Needs Hopper or later.", "percentunit", "sm_active_ratio"),
            _gauge("Tensor activity", "Needs Hopper or later.", "percentunit", "tensor_active_ratio"),
        ],
        [
            _gauge("Memory", "In use by any process.", "bytes", "memory_used_bytes", "topk", "memory_limit_bytes"),
            _gauge("Power", "A GPU that waits draws less.", "watt", "power_watts", "bottomk", "power_limit_watts"),
            _gauge("Temperature", "Of the core.", "celsius", "temperature_celsius", "topk"),
        ],
        [
            _gauge("Clock", "Of the multiprocessors.", "hertz", "sm_clock_hertz"),
            lines(
                "Why clocks are held down",
                "How many GPUs, or nodes in a large job, give each reason. Idleness and the power cap are routine.",
                "none",
                {"{{reason}}": f"sum by (reason) ({reasons})"},
            ),
            _counter("NVLink traffic", "Sent.", "Bps", "nvlink_sent_bytes_total", rate, "bottomk"),
        ],
        [
            _counter(
                "Uncorrected ECC errors", "Any is a fault.", "none", "ecc_errors_total", _new, only='type="uncorrected"'
            ),
            _counter(
                "Corrected ECC errors", "A few are harmless.", "none", "ecc_errors_total", _new, only='type="corrected"'
            ),
            _xids(),
        ],
        [
            _gauge("Remapped rows", "Memory rows that spares have replaced.", "none", "remapped_rows", "topk"),
            _counter("PCIe replays", "Packets sent again.", "none", "pcie_replays_total", _new),
            _gauge("PCIe lanes", "A link with fewer than its peers is slower.", "none", "pcie_link_width"),
        ],
    ]
    return board("gpus", "GPUs", __doc__, series, variables, layout)


def _used(name: str, function: Callable[[str], str] = str, by: str = "node, rank", only: str | None = None) -> str:
    """Query a metric of the job's GPUs.

    A series with an index and no rank is a GPU that the job doesn't use. One with neither stands for all of a node's
    GPUs.
    """
    matchers = ['node=~"$node"', *([only] if only else [])]
    ranks, nodes = (function(series(f"gpu_{name}", *matchers, level)) for level in ('rank!=""', 'gpu=""'))
    return f"max by ({by}) ({ranks} or {nodes})"


def _new(selector: str) -> str:
    return f"increase({selector}[{RATE}])"


def _gauge(title: str, about: str, unit: str, name: str, pick: str = "bottomk", limit: str | None = None) -> Panel:
    overall = _used(name, lambda selector: in_range("avg_over_time", selector))
    queries = {"{{who}}": extremes(_used(name), overall, pick), "median": f"quantile(0.5, {_used(name)})"}
    queries |= {"limit": f"min({_used(limit)})"} if limit else {}
    return lines(title, f"{about} {_chosen(pick)}", unit, queries, floor=None if unit == "celsius" else 0)


def _counter(
    title: str,
    about: str,
    unit: str,
    name: str,
    change: Callable[[str], str],
    pick: str = "topk",
    only: str | None = None,
) -> Panel:
    query = extremes(_used(name, change, only=only), _used(name, increase_in_range, only=only), pick)
    return lines(title, f"{about} {_chosen(pick)}", unit, {"{{who}}": query})


def _xids() -> Panel:
    """The panel of Xid errors. A counter starts at 1, which `increase` misses, so a new series counts as one error."""
    by = "node, rank, xid"
    now = _used("xid_errors_total", _new, by)
    before = _used("xid_errors_total", lambda selector: f"increase({selector}[{RATE}] offset {RATE})", by)
    query = named(f"topk({MAX_LINES}, (({now} unless {before}) + 1) or {now})")
    about = f"Errors that the driver reported. These are the hardware's: {', '.join(map(str, HARDWARE_XIDS))}."
    return lines("Xids", about, "none", {"{{who}}: Xid {{xid}}": query}).no_value("none")


def _chosen(pick: str) -> str:
    return f"The {MAX_LINES} {_ENDS[pick]} in the time range, by rank, or by node in a large job."
