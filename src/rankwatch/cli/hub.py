"""Run a hub by hand, away from the training nodes, for one job."""

import argparse
import os
import time


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It reads the RANKWATCH_* variables, and needs RANKWATCH_TOKEN. Give the job the same token."


def execute(_options: argparse.Namespace) -> int:
    import asyncio

    from rankwatch.hub.serve import serve
    from rankwatch.schema.errors import SettingError
    from rankwatch.schema.hub_files import HubPlan, HubSeat
    from rankwatch.schema.settings import read_settings
    from rankwatch.schema.text import say

    settings = read_settings({}, os.environ)
    if settings.token is None:
        raise SettingError("a hub started by hand needs RANKWATCH_TOKEN, and the job needs the same one")

    def on_ready(seat: HubSeat) -> None:
        say(f"serving on {seat.http}. Start the job with RANKWATCH_HUB=<this host>:{seat.agents.port} and the token.")

    run = settings.run or time.strftime("run-%Y%m%d-%H%M%S")
    asyncio.run(serve(HubPlan(settings=settings, run=run, token=settings.token, many_nodes=True), None, on_ready))
    return 0
