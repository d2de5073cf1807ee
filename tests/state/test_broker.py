import random

import pytest

from rankwatch.schema.requests import Done, DumpStacks
from rankwatch.state.broker import EVERY_AGENT, KEEP_SECONDS, Broker


def asked_of(broker, agents="abc"):
    return "".join(agent for agent in agents if broker.requests_for(agent))


def test_a_request_is_repeated_to_each_agent_until_it_answers():
    broker = Broker()
    asked = broker.ask("ab", DumpStacks(), expires_seconds=30)
    assert asked_of(broker) == asked_of(broker) == "ab"
    for agent in "ac":
        broker.take(agent, [Done(id=asked), Done(id="unknown")], 1.0)
    assert (asked_of(broker), list(broker.answers(asked)), broker.is_pending(asked)) == ("b", ["a"], True)
    broker.take("b", [Done(id=asked)], 2.0)
    assert (broker.is_idle, list(broker.answers(asked)), broker.is_pending(asked)) == (True, ["a", "b"], False)


def test_it_expires_and_a_late_answer_still_counts_for_a_while():
    broker = Broker()
    asked = broker.ask("a", DumpStacks(), expires_seconds=30)
    broker.advance(30.0)
    assert (asked_of(broker), broker.is_pending(asked)) == ("", False)
    broker.take("a", [Done(id=asked)], 31.0)
    assert list(broker.answers(asked)) == ["a"]
    broker.advance(30.0 + KEEP_SECONDS)
    assert broker.answers(asked) == {}


def test_a_request_to_every_agent_lasts_until_it_is_cancelled():
    broker = Broker()
    asked = broker.ask([EVERY_AGENT], DumpStacks(), expires_seconds=float("inf"))
    broker.take("a", [Done(id=asked)], 1.0)
    assert (asked_of(broker), broker.is_pending(asked)) == ("bc", True)
    broker.cancel(asked)
    assert (asked_of(broker), broker.is_pending(asked)) == ("", False)


def test_a_request_to_nobody_is_not_waited_for():
    broker = Broker()
    assert not broker.is_pending(broker.ask([], DumpStacks(), expires_seconds=30))


@pytest.mark.parametrize("seed", range(20))
def test_an_agent_is_asked_exactly_what_is_pending_and_it_has_not_answered(seed):
    chance, broker, now, wanted = random.Random(seed), Broker(), 0.0, {}
    for _ in range(200):
        action, request_id = chance.random(), chance.choice([*wanted, "none"])
        if action < 0.3:
            agents, seconds = chance.sample("abc", chance.randint(1, 3)), chance.randint(1, 20)
            wanted[broker.ask(agents, DumpStacks(), expires_seconds=seconds)] = set(agents), now + seconds
        elif action < 0.7:
            broker.take(agent := chance.choice("abc"), [Done(id=request_id)], now)
            wanted.get(request_id, [set()])[0].discard(agent)
        elif action < 0.8:
            broker.cancel(request_id)
            wanted.pop(request_id, None)
        else:
            broker.advance(now := now + 1)
        for agent in "abc":
            expected = [own for own, (agents, until) in wanted.items() if agent in agents and now < until]
            assert [request.id for request in broker.requests_for(agent)] == expected
