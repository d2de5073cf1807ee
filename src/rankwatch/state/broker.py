"""Carries the hub's requests to agents, and their answers back.

The hub can't call an agent, so requests go out with its replies. Replies get lost and agents are restarted, so a
request is in every reply until the agent answers, the caller cancels it, or it expires. Agents act once for each id.
"""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from msgspec import structs

from rankwatch.schema.requests import AnyAnswer, AnyRequest

EVERY_AGENT = "*"  # Use in place of an agent's name to ask all agents, including those that join later.
KEEP_SECONDS = 60.0  # How long answers can be read after a request has ended. Callers look every tick.


@dataclass
class _SentRequest:
    request: AnyRequest
    agents: frozenset[str]
    ends_at: float
    answers: dict[str, AnyAnswer] = field(default_factory=dict)


class Broker:
    def __init__(self) -> None:
        self.on_ask: Callable[[], object] = lambda: None  # Called for each new request.
        self._now = 0.0
        self._asked: dict[str, _SentRequest] = {}  # By id.
        self._by_agent: dict[str, dict[str, _SentRequest]] = {}  # Each agent's unanswered requests, oldest first.

    def ask(self, agents: Iterable[str], request: AnyRequest, *, expires_seconds: float) -> str:
        """Send a request to these agents, and return its id. It replaces any earlier request with the same id."""
        if not request.id:  # A random id, so that a restarted hub repeats none.
            request = structs.replace(request, id=secrets.token_hex(8))
        self.cancel(request.id)
        asked = _SentRequest(request, frozenset(agents), self._now + expires_seconds)
        self._asked[request.id] = asked
        for agent in asked.agents:
            self._by_agent.setdefault(agent, {})[request.id] = asked
        if not asked.agents:
            self.cancel(request.id)
        self.on_ask()
        return request.id

    def cancel(self, request_id: str) -> None:
        """Stop asking. An agent that is still working on the request gives it up."""
        if (asked := self._asked.get(request_id)) is not None:
            asked.ends_at = min(asked.ends_at, self._now)
            for agent in asked.agents:
                self._stop_asking(agent, request_id)

    def answers(self, request_id: str) -> dict[str, AnyAnswer]:
        """The answers so far, by agent."""
        return self._asked[request_id].answers if request_id in self._asked else {}

    def is_pending(self, request_id: str) -> bool:
        """Whether an agent has yet to answer, and the request has neither expired nor been cancelled."""
        return request_id in self._asked and self._now < self._asked[request_id].ends_at

    @property
    def is_idle(self) -> bool:
        return not self._by_agent

    def requests_for(self, agent: str) -> tuple[AnyRequest, ...]:
        """The requests to put in the next reply to this agent."""
        if self.is_idle:
            return ()
        waiting = (*self._by_agent.get(agent, {}).values(), *self._by_agent.get(EVERY_AGENT, {}).values())
        return tuple(asked.request for asked in waiting if agent not in asked.answers)

    def take(self, agent: str, answers: Iterable[AnyAnswer], now: float) -> None:
        """Store an agent's answers. A late answer is kept, and one to an unknown request is dropped."""
        self._now = now
        for answer in answers:
            asked = self._asked.get(answer.id)
            if asked is not None and not asked.agents.isdisjoint((agent, EVERY_AGENT)):
                asked.answers.setdefault(agent, answer)
                self._stop_asking(agent, answer.id)
                if EVERY_AGENT not in asked.agents and len(asked.answers) == len(asked.agents):
                    asked.ends_at = min(asked.ends_at, now)

    def advance(self, now: float) -> None:
        """Stop asking for what has expired, and forget old answers."""
        for request_id, asked in list(self._asked.items()):
            if now >= asked.ends_at and not self.is_idle:
                for agent in asked.agents:
                    self._stop_asking(agent, request_id)
            if now >= asked.ends_at + KEEP_SECONDS:
                del self._asked[request_id]
        self._now = now

    def _stop_asking(self, agent: str, request_id: str) -> None:
        if (own := self._by_agent.get(agent)) and own.pop(request_id, None) and not own:
            del self._by_agent[agent]
