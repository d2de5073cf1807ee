"""Every run's health, goodput, throughput and lost GPU-hours, and the nodes that are suspect."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana.generator import history, verdicts
from grafana.generator.board import board, url
from grafana.generator.history import chosen, chosen_runs
from grafana.generator.panels import Column, lines, link_column, rows, stacked, timeline
from grafana.generator.promql import every_run, rate

LOST = every_run("job_rank_seconds_total", 'use!="useful"')
SPEEDUP = every_run("possible_speedup_ratio")


def build() -> Dashboard:
    samples, tokens = (
        chosen(f"max by (run) ({rate(every_run(f'job_{what}_total'))})") for what in ("samples", "tokens")
    )
    lost, spent = (f"sum by (run) (increase({s}[$__range]))" for s in (LOST, every_run("job_rank_seconds_total")))
    lost, speedup = chosen(lost), chosen(f"max by (run) ({SPEEDUP})")
    runs = rows(
        "Runs",
        "Every run in the time range. A lost GPU-hour is an hour of one rank spent on anything but useful work. "
        "A pause counts once the step that holds it has ended.",
        ["run"],
        [
            Column("health", chosen(verdicts.health_or_outcome(every_run)), "none", verdicts.HEALTH),
            Column("ranks", _last(every_run("ranks_expected")), "none"),
            Column("samples/s", samples, "short"),
            Column("tokens/s", tokens, "short"),
            Column("time lost", f"{lost} / ({spent} > 0)", "percentunit"),
            Column("GPU-hours lost", f"{lost} / 3600", "short"),
            Column("possible speedup", _last(SPEEDUP), "none"),
        ],
        sort="-health",
    )
    health = chosen(verdicts.health(every_run))
    layout = [
        [verdicts.open_findings(chosen_runs)],
        [link_column(runs, "run", "This run", url("run", "run")).height(10)],
        [link_column(history.goodput_table(), "run", "This run", url("run", "run"))],
        [history.goodput_chart(), history.suspect_nodes()],
        [timeline("Health", "Each run's worst open finding.", "{{run}}", health, verdicts.HEALTH)],
        [
            lines(
                "Samples a second", "Each is counted once, however many ranks share it.", "short", {"{{run}}": samples}
            ),
            lines("Tokens a second", "For the runs whose tokens are counted.", "short", {"{{run}}": tokens}),
        ],
        [
            lines(
                "Possible speedup",
                "How many times as fast each run would be with all its advice applied. "
                "`rankwatch advise` gives the lines and the changes.",
                "none",
                {"{{run}}": speedup},
                floor=1,
            ),
            lines(
                "GPUs that advice would free",
                "GPU-hours that each run's advice would save in an hour, at one GPU to a rank.",
                "short",
                {"{{run}}": f"max by (run) ({every_run('ranks_expected')}) * (1 - 1 / {speedup})"},
            ),
        ],
        [
            lines(
                "GPUs lost, by run",
                "GPU-hours lost in an hour, at one GPU to a rank.",
                "short",
                {"{{run}}": f"sum by (run) {chosen(rate(LOST))}"},
            ),
            stacked(
                "GPUs lost, by cause",
                "The same over all runs, by what the time went to.",
                "short",
                "use",
                f"sum by (use) {chosen(rate(LOST))}",
            ),
        ],
    ]
    return board("fleet", "Fleet", __doc__, chosen_runs, history.filters(), layout, since="now-6h")


def _last(selector: str) -> str:
    return chosen(f"max by (run) (last_over_time({selector}[$__range]))")
