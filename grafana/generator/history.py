"""The fleet dashboard's filters by user and tag, and its panels for goodput and suspect nodes."""

from grafana_foundation_sdk.builders import dashboard

from grafana.generator.board import any_of, variable
from grafana.generator.panels import Column, Panel, lines, rows
from grafana.generator.promql import every_run, in_range
from rankwatch.runs.node_record import MIN_FAULTY_RUNS, MIN_SCORE
from rankwatch.schema.history import Lost

SUSPECT = {0: ("no", "green"), 1: ("yes", "red")}


def filters() -> list[dashboard.QueryVariable]:
    users = variable("user", every_run("run_info"))
    tags = variable("tag", every_run("run_tag_info", 'user=~"$user"'))
    return [any_of(each, ".*").multi(True) for each in (users, tags)]


def chosen(query: str) -> str:
    """Keep the series of the runs that the filters choose.

    A series without one of the two labels matches only "All". So that choice also keeps a run with no tags, and the
    run of an earlier release, which has only the last of these metrics.
    """
    names = "run_tag_info", "run_info", "ranks_expected"
    runs = (in_range("last_over_time", every_run(name, 'user=~"$user"', 'tag=~"$tag"')) for name in names)
    return f"(({query}) and on (run) ({' or '.join(runs)}))"


def chosen_runs(name: str, *matchers: str) -> str:
    return chosen(every_run(name, *matchers))


def goodput_table() -> Panel:
    lost = [Column(use.value, _of_last_launch("run_lost_seconds", f'cause="{use.value}"'), "s") for use in Lost]
    return rows(
        "Goodput",
        "The share of each run's time that trained the model, and what the rest was lost to. It covers all the run's "
        "attempts, even those before the time range. `rankwatch runs` adds the best checkpoint interval.",
        ["run"],
        [
            Column("goodput", _of_last_launch("run_goodput_ratio"), "percentunit"),
            Column("attempts", _of_last_launch("run_attempts"), "none"),
            *lost,
        ],
        sort="goodput",
    )


def goodput_chart() -> Panel:
    query = chosen(f"max by (run) ({every_run('run_goodput_ratio')})")
    about = "Each run's goodput from its first attempt until then. It drops when steps turn out to be redone."
    return lines("Goodput over time", about, "percentunit", {"{{run}}": query}).max(1)


def suspect_nodes() -> Panel:
    def runs_by_node(name: str) -> str:
        return f"count by (node) (count by (node, run) (last_over_time({every_run(name)}[$__range])))"

    faulty = runs_by_node("node_faults")
    used = f"({runs_by_node('node_memory_limit_bytes')} and {faulty})"
    suspect = f"({faulty} >= bool {MIN_FAULTY_RUNS}) * ({faulty} / ({used} + 1) >= bool {MIN_SCORE})"
    return rows(
        "Suspect nodes",
        "Nodes with a fault that the script can't explain, in anyone's runs in the time range. A node is suspect if "
        f"it had one in {MIN_FAULTY_RUNS} runs or more, and in about {MIN_SCORE:.0%} of its runs or more. "
        "`rankwatch nodes` also compares it with the other nodes, and prints a list to exclude.",
        ["node"],
        [
            Column("suspect", suspect, "none", SUSPECT),
            Column("faulty runs", faulty, "none"),
            Column("runs", used, "none"),
        ],
        sort="-faulty runs",
    ).no_value("none")


def _of_last_launch(name: str, *matchers: str) -> str:
    """A run's last value. A requeue moves its hub to another instance, and the last one has counted most attempts."""
    attempts = f"topk by (run) (1, last_over_time({every_run('run_attempts')}[$__range]))"
    return chosen(
        f"max by (run) (last_over_time({every_run(name, *matchers)}[$__range]) and on (run, instance) {attempts})"
    )
