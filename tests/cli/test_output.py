"""The commands in a locale that isn't UTF-8."""

import io
import json
import sys

import msgspec
import pytest
from support.captures import capture, layer

from rankwatch.base.frames import Frame
from rankwatch.cli.live import LiveHub
from rankwatch.cli.main import main
from rankwatch.schema.profile import SavedProfile
from rankwatch.schema.stack_request import StackGroup, Stacks

NAME = "编码器"


@pytest.fixture
def in_latin_1(monkeypatch):
    def run(*arguments):
        stdout = io.TextIOWrapper(io.BytesIO(), encoding="latin-1")
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", stdout)
            assert main(list(map(str, arguments))) == 0
        return stdout.buffer.getvalue()

    return run


def test_text_replaces_what_the_locale_lacks_and_json_keeps_it(in_latin_1, tmp_path):
    path = tmp_path / "profile.json"
    path.write_bytes(msgspec.json.encode(SavedProfile(captures=(capture(0, layer(NAME, 0.001)),))))
    assert b"\n??? " in in_latin_1("profile", "--show", path)
    assert json.loads(in_latin_1("profile", "--show", path, "--json"))["rows"][0]["name"] == NAME


def test_stacks_are_printed_with_library_frames_left_out(in_latin_1, monkeypatch):
    frames = (Frame(file="/venv/lib/python3.12/site-packages/torch/module.py", line=1, function=NAME),) * 5
    group = StackGroup(ranks=(0,), process="trainer", thread="MainThread", where=None, frames=frames)
    hub = LiveHub("http://127.0.0.1:1")
    monkeypatch.setattr("rankwatch.cli.live.find_hub", lambda _url: hub)
    monkeypatch.setattr(LiveHub, "get", lambda _hub, _route: msgspec.json.encode(Stacks((group,))))
    assert b"? 3 more frames" in in_latin_1("stacks")
    (line,) = in_latin_1("stacks", "--json").splitlines()
    assert json.loads(line)["stacks"][0]["frames"][0]["function"] == NAME
