"""One rank against the others, and its node's memory."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana.generator import verdicts
from grafana.generator.board import any_of, board, run_variable, variable
from grafana.generator.panels import Panel, lines, stacked
from grafana.generator.promql import OWN_WORK, counted_once, in_use, named, per_step, rate, series
from rankwatch.schema.phases import OWN_PHASES, Phase

NODE, RANK = 'node="$node"', 'rank=~"$rank"'
FIRST_LINE_PANELS = 3  # Own work, waiting and data tell the most, so they get wider panels.
LINE_PANELS = 4  # With more in a line, their legends no longer fit.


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
    compared = [
        _against_peers("Own work", OWN_WORK, "All but waiting, evaluation and checkpoints. A straggler has more."),
        _against_peers("Waiting", 'phase="wait"', f"{Phase.WAIT.spec.meaning} A straggler has less."),
        *(_against_peers(phase.value.title(), f'phase="{phase.value}"', phase.spec.meaning) for phase in OWN_PHASES),
    ]
    layout = [
        [verdicts.open_findings(lambda name: series(name, NODE))],
        [
            stacked(
                "A step of this rank", "With all ranks chosen, the mean of the node's.", "s", "phase", in_use(chosen)
            ),
            stacked(
                "A step of the median rank", "Each phase's median over the whole run.", "s", "phase", in_use(typical)
            ),
        ],
        compared[:FIRST_LINE_PANELS],
        *(compared[at : at + LINE_PANELS] for at in range(FIRST_LINE_PANELS, len(compared), LINE_PANELS)),
        [_figure("This rank's loss", "loss"), _figure("This rank's gradient norm", "gradient_norm")],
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


def _figure(title: str, metric: str) -> Panel:
    queries = {"{{who}}": named(series(metric, NODE, RANK)), "median": f"quantile(0.5, {series(metric)})"}
    return lines(title, "The median is of all ranks that have one.", "short", queries, floor=None)


def _against_peers(title: str, phases: str, about: str) -> Panel:
    queries = {"{{who}}": named(per_step(phases, NODE, RANK)), "median": f"quantile(0.5, {per_step(phases)})"}
    return lines(title, f"{about} The median is of the whole run, so pipeline stages rightly differ.", "s", queries)
