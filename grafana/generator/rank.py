"""One rank against the others, and its node's memory."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana.generator import verdicts
from grafana.generator.board import any_of, board, run_variable, variable
from grafana.generator.panels import Panel, lines, stacked
from grafana.generator.promql import OWN_WORK, counted_once, named, per_step, rate, series

NODE, RANK = 'node="$node"', 'rank=~"$rank"'


def build() -> Dashboard:
    variables = [
        run_variable(),
        variable("node", series("node_memory_limit_bytes")),
        any_of(variable("rank", series("steps_total", NODE)), ".*"),
    ]
    by_phase = "node, rank, phase"
    chosen = counted_once("avg by (phase)", lambda *more: per_step('phase!=""', NODE, RANK, *more, by=by_phase))
    typical = "quantile by (phase) (0.5, " + per_step('phase!=""', by=by_phase) + ")"
    limit, available = (f"max({series(f'node_memory_{what}_bytes', NODE)})" for what in ("limit", "available"))
    roles = counted_once("sum by (role)", lambda *more: series("process_memory_bytes", NODE, *more))
    layout = [
        [verdicts.open_findings(lambda name: series(name, NODE))],
        [
            stacked("A step of this rank", "With all ranks chosen, the mean of the node's.", "s", "phase", chosen),
            stacked("A step of the median rank", "Each phase's median over the whole run.", "s", "phase", typical),
        ],
        [
            _against_peers("Own work", OWN_WORK, "All but waiting, evaluation and checkpoints. A straggler has more."),
            _against_peers("Waiting", 'phase="wait"', "Blocked on other ranks. A straggler has less."),
            _against_peers("Data", 'phase="data"', "Waiting for the loader."),
        ],
        [
            _against_peers("Forward", 'phase="forward"', "The forward pass."),
            _against_peers("Backward", 'phase="backward"', "The backward pass, less its waiting."),
            _against_peers("Optimizer", 'phase="optimizer"', "The optimizer's step."),
            _against_peers("Other", 'phase="other"', "The rest of the loop, such as logging."),
        ],
        [
            lines(
                "The node's memory",
                "All of the job's trainers and loader workers on the node, against its cgroup's limit or its memory.",
                "bytes",
                {"{{role}}": roles, "all in use": f"{limit} - {available}", "limit": limit},
            ),
            lines(
                "This rank's memory",
                "The trainer's resident memory, and what its workers add to that.",
                "bytes",
                {"{{who}} {{role}}": named(series("process_memory_bytes", NODE, RANK))},
            ),
            lines(
                "This rank's CPU",
                "Cores in use. A rank that is blocked on CUDA spins, and shows a whole core.",
                "short",
                {"{{who}} {{role}}": named(rate(series("process_cpu_seconds_total", NODE, RANK)))},
            ),
        ],
    ]
    return board("rank", "Rank and node", __doc__, series, variables, layout)


def _against_peers(title: str, phases: str, about: str) -> Panel:
    queries = {"{{who}}": named(per_step(phases, NODE, RANK)), "median": f"quantile(0.5, {per_step(phases)})"}
    return lines(title, f"{about} The median is of the whole run, so pipeline stages rightly differ.", "s", queries)
