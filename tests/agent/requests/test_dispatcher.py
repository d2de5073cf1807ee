import threading
from types import SimpleNamespace
from typing import get_args
from unittest import mock

import pytest
from support.jobs import wait_for

from rankwatch.agent.requests import captures
from rankwatch.agent.requests.dispatcher import Dispatcher
from rankwatch.agent.requests.handler import Handler
from rankwatch.base.node_folder import NodeFolder
from rankwatch.base.plugins import modules_with
from rankwatch.schema.profile import ORDER_FILE, ProfileOrder
from rankwatch.schema.requests import AnyRequest, Done, DumpStacks, Failed, NodeStacks, OfferProfile, PrintLine


@pytest.fixture
def agent(tmp_path):
    said = []

    def start(*handlers):
        return Dispatcher(NodeFolder(tmp_path), SimpleNamespace(say=said.append), lambda: None, handlers)

    return SimpleNamespace(start=start, said=said)


def served(dispatcher, *requests):
    dispatcher.serve(requests, ())
    dispatcher.wait(60)
    return dispatcher.answers()


def test_every_request_has_one_handler():
    handled = [module.HANDLER.request for module in modules_with("HANDLER", "rankwatch.agent.requests")]
    assert sorted(handled, key=str) == sorted(get_args(AnyRequest), key=str)


def test_a_request_is_carried_out_once_and_answered_until_the_hub_stops_asking(agent):
    texts, request = [], PrintLine(id="1", text="news")
    handler = Handler(PrintLine, lambda request, _: texts.append(request.text) or Done())
    dispatcher = agent.start(handler)
    assert served(dispatcher, request) == served(dispatcher, request) == (Done(id="1"),)
    assert served(dispatcher) == ()
    assert (served(agent.start(handler), request), texts) == ((Done(id="1"),), ["news"])


@pytest.mark.breaks_a_part
def test_a_handler_that_raises_is_off_and_says_so_once_and_the_others_go_on(agent):
    calls = []
    broken = Handler(PrintLine, lambda *_: calls.append(1) or 1 / 0, in_order=True)
    dispatcher = agent.start(broken, Handler(DumpStacks, lambda *_: NodeStacks()))
    requests = PrintLine(id="1", text=""), PrintLine(id="2", text=""), DumpStacks(id="3")
    assert served(dispatcher, *requests) == (Failed(id="1"), Failed(id="2"), NodeStacks(id="3"))
    (said,) = agent.said
    assert "handler of PrintLine requests failed (ZeroDivisionError" in said and calls == [1]


def test_a_handler_that_blocks_holds_up_no_other_and_is_told_of_a_cancellation(agent):
    ended = threading.Event()
    blocking = Handler(DumpStacks, lambda _, context: context.cancelled.wait() and ended.set())
    dispatcher = agent.start(blocking, Handler(PrintLine, lambda *_: Done()))
    dispatcher.serve([DumpStacks(id="1"), PrintLine(id="2", text="")], ())
    assert wait_for(dispatcher.answers, "the line") == (Done(id="2"),) and not ended.is_set()
    dispatcher.serve([], ())
    assert ended.wait(60)


def test_the_ranks_see_only_the_order_that_the_hub_offers_now(agent, tmp_path):
    dispatcher, path = agent.start(captures.HANDLER), tmp_path / ORDER_FILE

    def offered():
        try:
            return path.read_text()
        except FileNotFoundError:
            return ""

    for number in (71, 72):
        order = ProfileOrder(id=number, after_step=5, steps=5, ranks=(0,))
        dispatcher.serve([OfferProfile(id=str(number), order=order)], ())
        wait_for(lambda number=number: f'"id":{number}' in offered(), "the order")
    dispatcher.close(60)
    assert not path.exists()


def test_a_request_that_got_no_thread_is_started_when_it_comes_again(agent):
    dispatcher, request = agent.start(Handler(PrintLine, lambda *_: Done())), PrintLine(id="1", text="")
    with mock.patch.object(threading.Thread, "start", side_effect=RuntimeError("can't start new thread")):
        assert served(dispatcher, request) == ()
    assert served(dispatcher, request) == (Done(id="1"),)
