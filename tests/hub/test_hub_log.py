import asyncio
import logging
from unittest import mock

import pytest
from aiohttp.test_utils import TestClient as Client
from aiohttp.test_utils import TestServer as Server
from support.fleet import Fleet

from rankwatch.base.errors import SettingError
from rankwatch.hub import serve
from rankwatch.hub.http import routes
from rankwatch.schema.hub_files import HubPlan
from rankwatch.schema.settings import Address, Settings, read_settings

TOKEN, URL = "the-s3cret-token", "http://127.0.0.1:9/hooks/s3cret"


def test_a_hub_that_crashes_logs_its_start_and_the_traceback_and_no_secret(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("rankwatch.hub.log.FLUSH_SECONDS", 60)
    monkeypatch.setattr(serve, "gc", mock.Mock())
    monkeypatch.setattr(serve, "_tick", mock.Mock(side_effect=RuntimeError(f"{TOKEN} {URL}")))
    settings = Settings(dir=str(tmp_path), listen=Address("127.0.0.1", 0), webhook=URL)
    with pytest.raises(RuntimeError):
        asyncio.run(serve.serve(HubPlan(settings=settings, run="run", token=TOKEN, many_nodes=False), None))
    text = (tmp_path / "run" / "hub.log").read_text()
    for event in ("hub of rankwatch", "webhook=<secret>", "serving HTTP on 127.0.0.1:", "Traceback", "RuntimeError"):
        assert event in text
    assert "s3cret" not in text and capfd.readouterr() == ("", "")


def test_findings_are_logged_and_healthy_steps_are_not(caplog):
    fleet = Fleet(4).train(15)
    with caplog.at_level(logging.INFO, "rankwatch"):
        fleet.train(30)
        assert caplog.messages == []
        fleet.train(30, who=[2], data=0.4).train(60)
    assert [text.partition(" (")[0] for text in caplog.messages] == ["straggler-1 opened", "straggler-1 resolved"]


def test_a_route_that_keeps_failing_is_logged_once_and_no_query_is(caplog):
    hub = Fleet(2).hub

    async def ask():
        async with Client(Server(routes.public_app(hub, TOKEN))) as client:
            return [(await client.get(f"{path}?key=s3cret")).status for path in ("/healthz", "/metrics", "/metrics")]

    with caplog.at_level(logging.DEBUG, "rankwatch"), mock.patch.object(hub, "scrape", side_effect=KeyError):
        assert asyncio.run(ask()) == [200, 500, 500]
    own = [record for record in caplog.records if record.name.startswith("rankwatch")]
    assert [record.levelname for record in own] == ["DEBUG", "ERROR", "DEBUG"] and own[1].exc_info[0] is KeyError
    assert not any("s3cret" in record.getMessage() for record in own)


def test_the_level_takes_any_case_and_names_the_choices():
    levels = [read_settings({"log_level": given}, {}).log_level for given in (None, " Debug", "WARN", logging.ERROR)]
    assert levels == ["info", "debug", "warning", "error"]
    with pytest.raises(SettingError, match=r"RANKWATCH_LOG_LEVEL must be one of debug, info, .*, not 'loud'"):
        read_settings({}, {"RANKWATCH_LOG_LEVEL": "loud"})
