"""One run: its findings, its speed, and where its time goes."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana.generator import verdicts
from grafana.generator.board import board, run_variable
from grafana.generator.panels import Panel, heat_map, lines, number, stacked
from grafana.generator.promql import (
    MAX_LINES,
    OWN_WORK,
    counted_once,
    extremes,
    in_use,
    increase_in_range,
    per_step,
    rate,
    series,
)

MAX_HEAT_ROWS = 64  # About six pixels each.


def build() -> Dashboard:
    samples, tokens = (f"max({rate(series(f'job_{what}_total'))})" for what in ("samples", "tokens"))
    buckets = f"sum by (le) ({rate(series('step_duration_seconds_bucket'))})"
    quantiles = {f"p{percent}": f"histogram_quantile({percent / 100}, {buckets})" for percent in (50, 90, 99)}
    uses = f"sum by (use) ({rate(series('job_rank_seconds_total'))})"
    phases = counted_once("avg by (phase)", lambda *more: per_step('phase!=""', *more, by="node, rank, phase"))
    own, own_overall = per_step(OWN_WORK), per_step(OWN_WORK, change=increase_in_range)
    highest, lowest = (f"{end} by (optimizer, group) ({series('learning_rate')})" for end in ("max", "min"))
    group = "{{optimizer}} group {{group}}"
    layout = [
        [verdicts.open_findings(series)],
        [
            number("Health", "The worst open finding.", "none", verdicts.health_or_outcome(series), verdicts.HEALTH),
            number("Ranks", "The world size.", "none", f"max({series('ranks_expected')})"),
            number("Ranks reporting", "Alive, and heard from.", "none", f"max({series('ranks_reporting')})"),
            number("Since the last step", "Of any rank.", "s", f"min({series('progress_age_seconds')})"),
        ],
        [
            lines(
                "Samples a second", "Each is counted once, however many ranks share it.", "short", {"samples": samples}
            ),
            lines("Tokens a second", "Empty unless the job's tokens are counted.", "short", {"tokens": tokens}),
            lines(
                "Logged values",
                "What the script passes to `rankwatch.log()`, as the mean over ranks.",
                "short",
                {"{{name}}": counted_once("avg by (name)", lambda *more: series("value", *more))},
                floor=None,
            ),
        ],
        [
            lines("Step time", "Quantiles, from buckets that are about a quarter apart.", "s", quantiles),
            _over_ranks("Loss", "loss", "Each rank's, as the script would log it."),
            _over_ranks("Gradient norm", "gradient_norm", "Before clipping. Empty unless the script computes it."),
        ],
        [
            stacked(
                "Where the time goes",
                "All ranks' time, as useful work and what the rest was lost to.",
                "percentunit",
                "use",
                f"{uses} / on () group_left () (sum({uses}) > 0)",
            ).max(1),
            stacked(
                "A step, by phase",
                "The mean over ranks. `wait` is time blocked on other ranks.",
                "s",
                "phase",
                in_use(phases),
            ),
        ],
        _network(),
        [_possible_speedup()],
        [_own_work_map(own, own_overall)],
        [
            lines(
                "Own work: the slowest",
                f"The {MAX_LINES} ranks or nodes with the most in the time range.",
                "s",
                {"{{who}}": extremes(own, own_overall), "median": f"quantile(0.5, {own})"},
            ),
            lines("Learning rate", "The highest of any rank, for each parameter group.", "sci", {group: highest}),
            lines(
                "Learning rate: spread across ranks",
                "The highest less the lowest, as a share of the highest. Ranks are read a few steps apart, so a "
                "schedule shows as a small spread. `lr_mismatch` compares them step by step.",
                "percentunit",
                {group: f"1 - {lowest} / ({highest} > 0)"},
            ),
        ],
    ]
    return board("run", "Run", __doc__, series, [run_variable()], layout)


def _network() -> list[Panel]:
    moved = counted_once("sum by (collective)", lambda *more: rate(series("collective_bytes_total", *more)))
    return [
        lines(
            "Bus bandwidth",
            "As in nccl-tests, from the collectives' bytes and the least that any rank waited. Where transfers overlap "
            "with compute it is a lower bound. A slow link lowers it, and a straggler doesn't.",
            "Bps",
            {"{{basis}}": f"max by (basis) ({series('bus_bandwidth_bytes_per_second')})"},
        ),
        lines(
            "Collectives",
            "The size of the mean rank's collectives in a second, each by its whole buffer.",
            "Bps",
            {"{{collective}}": f"{moved} / on () group_left () max({series('ranks_expected')})"},
        ),
    ]


def _over_ranks(title: str, metric: str, about: str) -> Panel:
    queries = {
        "mean": counted_once("avg", lambda *more: series(metric, *more)),
        "highest": f"max({series(metric)})",
        "lowest": f"min({series(metric)})",
    }
    return lines(title, f"{about} Ranks are read a few steps apart.", "short", queries, floor=None)


def _possible_speedup() -> Panel:
    together = f'label_replace({series("possible_speedup_ratio")}, "kind", "all together", "", "")'
    return lines(
        "Possible speedup",
        "How many times as fast the run would be with each piece of advice, and with all of it. "
        "It is judged from the whole run so far. `rankwatch advise` gives the lines and the changes.",
        "none",
        {"{{kind}}": f"max by (kind) ({series('advice_speedup_ratio')} or {together})"},
        floor=1,
    ).height(6)


def _own_work_map(own: str, own_overall: str) -> Panel:
    world = f"max({series('ranks_expected')})"
    nodes = f"max by (node) ({own}) and topk({MAX_HEAT_ROWS}, max by (node) ({own_overall}))"
    either = f"({own} and on () {world} <= {MAX_HEAT_ROWS}) or ({nodes} and on () {world} > {MAX_HEAT_ROWS})"
    # A bare number as the name makes Grafana sort the rows by it.
    row = f'label_replace(label_replace({either}, "row", "$1", "node", "(.+)"), "row", "$1", "rank", "(.+)")'
    return heat_map(
        "Own work, by rank",
        "Time in a step that isn't waiting. A straggler is a row that stands out. "
        f"Past {MAX_HEAT_ROWS} ranks, the rows are the {MAX_HEAT_ROWS} slowest nodes, each at its highest value.",
        "s",
        "{{row}}",
        f"max by (row) ({row})",
    ).height(13)
