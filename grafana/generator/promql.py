"""Pieces of queries. They read the hub's own series, so the dashboards need no recording rule.

In a large job a series with no `rank` stands for a node, and only ranks in findings have their own.
"""

from collections.abc import Callable

from rankwatch.schema.phases import OWN_PHASES

SCRAPED = 'job=~"$job", instance=~"$instance"'
RATE = "$__rate_interval"
MAX_LINES = 8  # One node's ranks, and as many colours as can be told apart.
OWN_WORK = f'phase=~"{"|".join(phase.value for phase in OWN_PHASES)}"'


def series(name: str, *matchers: str) -> str:
    """Of the chosen run."""
    return every_run(name, 'run="$run"', *matchers)


def every_run(name: str, *matchers: str) -> str:
    return f"rankwatch_{name}{{{', '.join((SCRAPED, *matchers))}}}"


def rate(selector: str) -> str:
    return f"rate({selector}[{RATE}])"


def in_range(function: str, selector: str) -> str:
    """One value for the whole time range, so that a choice made by it is the same at every point of a chart."""
    return f"{function}({selector}[$__range] @ end())"


def increase_in_range(selector: str) -> str:
    return in_range("increase", selector)


def per_step(phases: str, *matchers: str, by: str = "node, rank", change: Callable[[str], str] = rate) -> str:
    seconds = f"sum by ({by}) ({change(series('phase_seconds_total', phases, *matchers))})"
    steps = f"sum by (node, rank) ({change(series('steps_total', *matchers))})"
    return f"({seconds} / on (node, rank) group_left () ({steps} > 0))"


def counted_once(aggregate: str, query: Callable[..., str]) -> str:
    """Over nodes where they stand for ranks, and otherwise over ranks. `query` takes further matchers."""
    of_nodes = query('rank=""')
    return f"({aggregate} ({of_nodes}) or {aggregate} ({query()}))"


def named(query: str) -> str:
    """Adds `who`, such as "node-3 rank 25", or "node-3" where there is no rank."""
    joined = f'label_join({query}, "who", " rank ", "node", "rank")'
    return f'label_replace({joined}, "who", "$1", "who", "(.*) rank ")'


def extremes(query: str, score: str, pick: str = "topk") -> str:
    """The few ranks or nodes with the highest score, or the lowest."""
    return named(f"({query}) and on (node, rank) {pick}({MAX_LINES}, {score})")
