"""Builds the dashboards in ../dashboards: `python -m grafana.generator`."""

import json
from collections.abc import Iterator
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from grafana.generator import fleet, gpus, rank, run

FOLDER = Path(__file__).parents[1] / "dashboards"


def files() -> Iterator[tuple[Path, str]]:
    for module in (fleet, run, rank, gpus):
        name = module.__name__.rpartition(".")[2]
        content = json.loads(json.dumps(module.build(), cls=JSONEncoder))
        for control in (*content["links"], *content["annotations"]["list"]):
            del control["placement"]  # The SDK always puts them away in a menu.
        yield FOLDER / f"{name}.json", json.dumps(content, indent=1, sort_keys=True) + "\n"
