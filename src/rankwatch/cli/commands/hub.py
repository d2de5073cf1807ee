"""Run a hub by hand, away from the training nodes, for one job."""

import argparse
import os
import signal
import time


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It reads the RANKWATCH_* variables, and needs RANKWATCH_TOKEN. Give the job the same token."


def execute(_options: argparse.Namespace) -> int:
    import asyncio

    from rankwatch.base.errors import SettingError
    from rankwatch.base.text import say
    from rankwatch.hub.serve import serve
    from rankwatch.schema.ending import STOP_SIGNALS, WARNINGS
    from rankwatch.schema.hub_files import HubAddresses, HubPlan
    from rankwatch.schema.settings import read_settings
    from rankwatch.schema.signals import SignalWatch

    settings = read_settings({}, os.environ)
    if settings.token is None:
        raise SettingError("a hub started by hand needs RANKWATCH_TOKEN, and the job needs the same one")

    def on_ready(addresses: HubAddresses) -> None:
        port = addresses.agents.port
        say(f"serving on {addresses.http}. Start the job with RANKWATCH_HUB=<this host>:{port} and the token.")

    run = settings.run or time.strftime("run-%Y%m%d-%H%M%S")
    for warning in WARNINGS:
        signal.signal(warning, signal.SIG_IGN)
    # Under nohup, SIGHUP is ignored already.
    signals = SignalWatch(number for number in STOP_SIGNALS if signal.getsignal(number) is not signal.SIG_IGN)
    plan = HubPlan(settings=settings, run=run, token=settings.token, many_nodes=True)
    asyncio.run(serve(plan, None, on_ready, signals))
    received = signals.latest()
    return 128 + signal.SIGINT if received and received.number == signal.SIGINT else 0
