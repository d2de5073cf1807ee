"""Builds PromQL queries. They read the hub's own series, so the dashboards need no recording rule.

In a large job a series with no `rank` stands for a node, and only ranks in findings have their own.
"""

from collections.abc import Callable

from rankwatch.schema.phases import OWN_PHASES

SCRAPED = 'job=~"$job", instance=~"$instance"'
RATE = "$__rate_interval"
MAX_LINES = 8  # One node's ranks, and as many colours as can be told apart.
OWN_WORK = f'phase=~"{"|".join(phase.value for phase in OWN_PHASES)}"'


def series(name: str, *matchers: str) -> str:
    """A selector for a metric of the chosen run."""
    return every_run(name, 'run="$run"', *matchers)


def every_run(name: str, *matchers: str) -> str:
    return f"rankwatch_{name}{{{', '.join((SCRAPED, *matchers))}}}"


def rate(selector: str) -> str:
    return f"rate({selector}[{RATE}])"


def in_range(function: str, selector: str) -> str:
    """Apply a function over the whole time range, so that series chosen by it are the same all along a chart."""
    return f"{function}({selector}[$__range] @ end())"


def increase_in_range(selector: str) -> str:
    return in_range("increase", selector)


def per_step(phases: str, *matchers: str, by: str = "node, rank", change: Callable[[str], str] = rate) -> str:
    seconds = f"sum by ({by}) ({change(series('phase_seconds_total', phases, *matchers))})"
    steps = f"sum by (node, rank) ({change(series('steps_total', *matchers))})"
    return f"({seconds} / on (node, rank) group_left () ({steps} > 0))"


def counted_once(aggregate: str, query: Callable[..., str]) -> str:
    """Aggregate over node series if the job has them, and otherwise over ranks. `query` takes further matchers."""
    of_nodes = query('rank=""')
    return f"({aggregate} ({of_nodes}) or {aggregate} ({query()}))"


def in_use(query: str) -> str:
    """Drop series while they are 0, so that a legend lists only the phases that the job has."""
    return f"{query} > 0"


def named(query: str) -> str:
    """Add the label `who`, such as "node-3 rank 25", or "node-3" for a series with no rank."""
    joined = f'label_join({query}, "who", " rank ", "node", "rank")'
    return f'label_replace({joined}, "who", "$1", "who", "(.*) rank ")'


def extremes(query: str, score: str, pick: str = "topk") -> str:
    """Keep the few ranks or nodes with the highest score, or with the lowest if `pick` is `bottomk`."""
    return named(f"({query}) and on (node, rank) {pick}({MAX_LINES}, {score})")
