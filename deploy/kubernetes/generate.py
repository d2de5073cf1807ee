"""Writes the Prometheus operator's copies of the rules and the routing: `python -m deploy.kubernetes.generate`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

HERE = Path(__file__).parent
_MATCHER = re.compile(r'(\w+)(=|!=|=~|!~)"(.*)"')
_RENAMED = {"source_matchers": "sourceMatch", "target_matchers": "targetMatch"}


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, style="|" if "\n" in data else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def files() -> Iterator[tuple[Path, str]]:
    rules, routing = (yaml.safe_load((HERE.parent / name).read_text()) for name in ("rules.yml", "alertmanager.yml"))
    routing["route"]["matchers"] = ['alertname=~"Rankwatch.+"']  # The namespace has other alerts too.
    yield _resource("v1", "PrometheusRule", "rules.yml", rules)
    yield _resource("v1alpha1", "AlertmanagerConfig", "alertmanager.yml", _as_the_operator_spells_it(routing))


def _resource(version: str, kind: str, source: str, spec: object) -> tuple[Path, str]:
    head = {"apiVersion": f"monitoring.coreos.com/{version}", "kind": kind, "metadata": {"name": "rankwatch"}}
    text = yaml.dump(head | {"spec": spec}, Dumper=_Dumper, sort_keys=False, width=110)
    return HERE / f"{kind.lower()}.yaml", f"# Made from ../{source} by `make generated`.\n{text}"


def _as_the_operator_spells_it(value: Any) -> Any:
    """Converts Alertmanager's config to the operator's form: keys in camel case, and matchers as mappings."""
    if isinstance(value, dict):
        return {
            _RENAMED.get(key) or re.sub(r"_(\w)", lambda match: match[1].upper(), key): _as_the_operator_spells_it(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_as_the_operator_spells_it(item) for item in value]
    if isinstance(value, str) and (matcher := _MATCHER.fullmatch(value)):
        return dict(zip(("name", "matchType", "value"), matcher.groups(), strict=True))
    return value


if __name__ == "__main__":
    for path, text in files():
        path.write_text(text)
