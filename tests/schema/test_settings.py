from contextlib import suppress
from dataclasses import fields
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwatch import SettingError
from rankwatch.schema.finding import Kind
from rankwatch.schema.settings import Address, Settings, read_settings, unknown_variables


@pytest.mark.parametrize(
    ("name", "given_value", "value"),
    [
        ("listen", "0.0.0.0:9000", Address("0.0.0.0", 9000)),
        ("listen", ":9000", Address("0.0.0.0", 9000)),
        ("listen", 9000, Address("127.0.0.1", 9000)),
        ("listen", " http://[::1]:80/ ", Address("::1", 80)),
        ("linger", 0, 0.0),
        ("dir", Path("runs"), "runs"),
        ("gpus", [1, 0], ("1", "0")),
        ("ignore", "Straggler; hang,", (Kind.STRAGGLER, Kind.HANG)),
        ("disable", "TRUE", True),
    ],
)
def test_good_values(name, given_value, value):
    assert getattr(read_settings({name: given_value}, {}), name) == value


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("listen", "localhost"),
        ("listen", "a:70000"),
        ("linger", "-1"),
        ("linger", "nan"),
        ("hang_after", "0"),
        ("gpus", "first"),
        ("ignore", "slowness"),
        ("disable", "maybe"),
        ("run", "x" * 201),
        ("series_ranks", "1.5"),
        ("hub", "somewhere:1"),
    ],
)
def test_a_bad_value_names_its_setting(name, value):
    with pytest.raises(SettingError, match=f"^RANKWATCH_{name.upper()} "):
        read_settings({}, {f"RANKWATCH_{name.upper()}": value})
    with pytest.raises(SettingError, match=f"(?i){name}"):
        read_settings({name: value}, {})


def test_the_variable_wins_unless_it_is_empty():
    chosen = read_settings({"run": "keyword", "node": "keyword"}, {"RANKWATCH_RUN": "variable", "RANKWATCH_NODE": ""})
    assert (chosen.run, chosen.node) == ("variable", "keyword")


def test_the_token_is_never_shown():
    with pytest.raises(SettingError) as error:
        read_settings({"token": "my secret words"}, {})
    assert "secret" not in str(error.value) + repr(read_settings({"token": "my-secret-words"}, {}))


def test_unknown_names_get_the_nearest():
    with pytest.raises(SettingError, match="Did you mean 'linger'"):
        read_settings({"lingre": 1}, {})
    injected = ["PORT", "SERVICE_HOST", "SERVICE_PORT_METRICS", "PORT_29590_TCP_ADDR", "METRICS_SERVICE_HOST"]
    assert unknown_variables({f"RANKWATCH_{name}": "1" for name in [*injected, "RUN", "HANGAFTER"]}) == [
        "RANKWATCH_HANGAFTER is not a setting. The nearest is RANKWATCH_HANG_AFTER."
    ]


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.sampled_from([field.name for field in fields(Settings)]), st.text() | st.floats() | st.lists(st.integers()))
def test_any_value_is_taken_or_refused_cleanly(name, value):
    with suppress(SettingError):
        assert isinstance(read_settings({name: value}, {}), Settings)


@pytest.mark.parametrize("value", ["0", "-1", "soon", "inf"])
def test_the_error_for_a_hang_timeout_offers_no_value_that_is_refused(value):
    with pytest.raises(SettingError, match="must be a number of seconds above 0, not"):
        read_settings({"hang_after": value}, {})


@pytest.mark.parametrize("name", ["discovery_dir", "tensorboard"])
def test_a_folder_may_be_given_from_the_home_folder(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert getattr(read_settings({name: "~/jobs"}, {}), name) == str(tmp_path / "jobs")
