"""The names that users' programs rely on: routes, flags, functions, settings and kinds of finding."""

import inspect
import re
from dataclasses import fields

import pytest
from support import golden, scenarios

import rankwatch
from rankwatch.cli.main import COMMANDS, main
from rankwatch.schema.finding import Kind, Severity, State
from rankwatch.schema.phases import Phase
from rankwatch.schema.rank import RankState
from rankwatch.schema.settings import Settings
from rankwatch.schema.status import JobPhase


def test_routes():
    golden.check("interfaces/routes.txt", "\n".join(sorted(map(" ".join, scenarios.routes()))))


def test_help(capsys, monkeypatch):
    """Python's releases wrap and align help differently, so lines are left whole and padding is dropped."""
    monkeypatch.setenv("COLUMNS", "1000")
    monkeypatch.setenv("PYTHON_COLORS", "0")
    for command in [[], *([module.__name__.rpartition(".")[2]] for module in COMMANDS)]:
        print("$ rankwatch", *command, "--help")
        with pytest.raises(SystemExit, match="0"):
            main([*command, "--help"])
        print()
    golden.check("interfaces/help.txt", re.sub(r"\n {8,}|(?<=\S) {2,}", "  ", capsys.readouterr().out))


def test_python_names():
    def describe(name):
        value = getattr(rankwatch, name)
        if isinstance(value, type) and issubclass(value, Exception):
            return f"class {name}({next(base for base in value.__mro__ if base.__module__ == 'builtins').__name__})"
        if not callable(value):
            return f"{name}: {type(value).__name__}"
        parameters = [each.replace(annotation=each.empty) for each in inspect.signature(value).parameters.values()]
        return f"{name}{inspect.Signature(parameters)}"

    golden.check("interfaces/python.txt", "\n".join(map(describe, sorted(rankwatch.__all__))))


def test_settings():
    defaults = Settings()
    lines = [f"{setting.name} = {getattr(defaults, setting.name)}" for setting in fields(Settings)]
    golden.check("interfaces/settings.txt", "\n".join(sorted(lines)))


def test_enum_values():
    enums = {
        "finding kind": Kind,
        "finding severity": Severity,
        "finding state": State,
        "job state": JobPhase,
        "phase": Phase,
        "rank state": RankState,
    }
    lines = [f"{title}: {member.value}" for title, members in enums.items() for member in members]
    golden.check("interfaces/enums.txt", "\n".join(sorted(lines)))
