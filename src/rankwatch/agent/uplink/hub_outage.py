"""Prints what an agent knows while the hub is unreachable: that it is, and any crash or hang of its own ranks."""

import signal
from collections.abc import Sequence

from rankwatch.agent.console import Console
from rankwatch.base.text import block, duration, name_ranks
from rankwatch.schema.finding import Kind
from rankwatch.schema.rank import RankState
from rankwatch.schema.report import NODE_LOST_SECONDS, HubFacts, RankReport
from rankwatch.schema.settings import Settings

UNKNOWN_HANG_TIMEOUT_SECONDS = 60.0  # Used if no hub has sent the timeout that it learned, and none is set.


class HubOutageReporter:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._said: set[Kind] = set()

    def note_hub_is_back(self) -> None:
        """Note that the hub answers again."""
        if Kind.NODE_LOST in self._said:
            self._console.say("the hub is back, and has this node's backlog.")
        self._said.clear()

    def note_takeover(self, hub: HubFacts | None) -> None:
        """Note that this node has started a hub in place of the lost one."""
        if hub is not None:
            self._console.say(f"the hub on {hub.node} is gone, so this node runs one in its place.")
        self._said.clear()

    def watch(
        self,
        node: str,
        hub: HubFacts | None,
        seconds: float,
        ranks: Sequence[RankReport],
        settings: Settings,
        *,
        ended: bool,
    ) -> None:
        """Report the outage, and a crash or hang on this node, once each. `hub` is from a reply `seconds` ago."""
        if seconds < NODE_LOST_SECONDS and not ended:
            return
        failed = [rank for rank in ranks if rank.state is RankState.FAILED]
        if hub is not None and (failed or not ended) and Kind.NODE_LOST not in settings.ignore:
            advice = f"Check that {hub.node} is up, and the network to it."
            self._once(Kind.NODE_LOST, f"the hub on {hub.node} has been silent for {duration(seconds)}", advice, [])
        live = [rank for rank in ranks if rank.alive and rank.state is not RankState.FINISHED]
        if failed and ended and Kind.RANK_LOST not in settings.ignore:
            rows = _rows("ended", {rank.rank: _end(rank) for rank in failed})
            self._once(Kind.RANK_LOST, f"as seen from {node} alone", "Read the other nodes' logs too.", rows)
        elif live and not failed and Kind.HANG not in settings.ignore:
            hang_timeout = hub.hang_timeout_seconds if hub else settings.hang_after or UNKNOWN_HANG_TIMEOUT_SECONDS
            self._watch_progress(node, live, hang_timeout)

    def _watch_progress(self, node: str, live: list[RankReport], hang_timeout_seconds: float) -> None:
        quiet = min(rank.mark_age_seconds for rank in live)
        if quiet < hang_timeout_seconds or any(rank.working for rank in live):
            if Kind.HANG in self._said:
                self._said.remove(Kind.HANG)
                self._console.say(f"RESOLVED: the hang on {node} ended")
            return
        rows = _rows("blocked", {rank.rank: _doing(rank) for rank in live if not rank.waiting_in})
        rows += _rows("waiting", {rank.rank: _doing(rank) for rank in live if rank.waiting_in})
        summary = f"no step for {duration(min(rank.step_age_seconds for rank in live))}, as seen from {node} alone"
        advice = "With no hub, culprits can't be told from victims. Compare the nodes' logs."
        self._once(Kind.HANG, summary, advice, rows)

    def _once(self, kind: Kind, summary: str, advice: str, rows: list[tuple[str, str]]) -> None:
        if kind not in self._said:
            self._said.add(kind)
            self._console.write(block(f"{kind.value.upper()}: {summary}", [*rows, ("advice", advice)]))


def _rows(label: str, texts: dict[int, str]) -> list[tuple[str, str]]:
    """One labelled row for each distinct text, which names the ranks that share it."""
    alike: dict[str, list[int]] = {}
    for rank, text in texts.items():
        alike.setdefault(text, []).append(rank)
    return [(label, f"{name_ranks(ranks)} {text}") for text, ranks in alike.items()]


def _doing(rank: RankReport) -> str:
    stopped = ", stopped by a signal" if rank.state is RankState.STOPPED else ""
    return f"in {rank.waiting_in or rank.phase.value}" + (f", at {rank.where}" if rank.where else "") + stopped


def _end(rank: RankReport) -> str:
    ending = rank.ending
    if ending and ending.failure:
        where = f", at {ending.failure.where}" if ending.failure.where else ""
        return f"raised {ending.failure.error.splitlines()[0]}{where}"
    if ending and ending.signal:
        return f"by signal {ending.signal} ({signal.strsignal(ending.signal)})"
    return f"with status {ending.status}" if ending and ending.status else "abruptly"
