"""Every run's health, throughput and lost GPU-hours."""

from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana.generator import verdicts
from grafana.generator.board import board, url
from grafana.generator.panels import Column, lines, link_column, rows, stacked, timeline
from grafana.generator.promql import every_run, rate

LOST = every_run("job_rank_seconds_total", 'use!="useful"')
SPEEDUP = every_run("possible_speedup_ratio")


def build() -> Dashboard:
    samples, tokens = (f"max by (run) ({rate(every_run(f'job_{what}_total'))})" for what in ("samples", "tokens"))
    lost, spent = (f"sum by (run) (increase({s}[$__range]))" for s in (LOST, every_run("job_rank_seconds_total")))
    speedup = f"max by (run) ({SPEEDUP})"
    runs = rows(
        "Runs",
        "Every run in the time range. A lost GPU-hour is an hour of one rank spent on anything but useful work. "
        "A pause counts once the step that holds it has ended.",
        ["run"],
        [
            Column("health", verdicts.health_or_outcome(every_run), "none", verdicts.HEALTH),
            Column("ranks", f"max by (run) (last_over_time({every_run('ranks_expected')}[$__range]))", "none"),
            Column("samples/s", samples, "short"),
            Column("tokens/s", tokens, "short"),
            Column("time lost", f"{lost} / ({spent} > 0)", "percentunit"),
            Column("GPU-hours lost", f"{lost} / 3600", "short"),
            Column("possible speedup", f"max by (run) (last_over_time({SPEEDUP}[$__range]))", "none"),
        ],
        sort="-health",
    )
    layout = [
        [verdicts.open_findings(every_run)],
        [link_column(runs, "run", "This run", url("run", "run")).height(10)],
        [timeline("Health", "Each run's worst open finding.", "{{run}}", verdicts.health(every_run), verdicts.HEALTH)],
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
                {"{{run}}": f"sum by (run) ({rate(LOST)})"},
            ),
            stacked(
                "GPUs lost, by cause",
                "The same over all runs, by what the time went to.",
                "short",
                "use",
                f"sum by (use) ({rate(LOST)})",
            ),
        ],
    ]
    return board("fleet", "Fleet", __doc__, every_run, [], layout, since="now-6h")
