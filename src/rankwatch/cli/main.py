"""Parses the command line. Each command imports what it needs only when it runs, so that all start quickly."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from rankwatch.base.errors import InputError
from rankwatch.base.text import printable
from rankwatch.cli.commands import (
    advise,
    analyze,
    attach,
    compare,
    demo,
    doctor,
    exec,
    hub,
    nodes,
    page,
    profile,
    report,
    runs,
    stacks,
    top,
)
from rankwatch.cli.output import replace_unencodable
from rankwatch.schema.version import __version__

COMMANDS = (demo, top, page, stacks, attach, profile, report, advise, compare, runs, nodes, analyze, doctor, hub, exec)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="rankwatch", description="Watches a PyTorch job, and says which rank is slow or stuck.")
    parser.add_argument("--version", action="version", version=f"rankwatch {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        own = commands.add_parser(
            command.__name__.rpartition(".")[2], help=command.__doc__, description=command.__doc__
        )
        command.add_arguments(own)
        own.set_defaults(execute=command.execute)
    try:
        replace_unencodable()
        options = parser.parse_args(arguments)
        status = int(options.execute(options))
        sys.stdout.flush()
        return status
    except InputError as error:
        print(f"rankwatch: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # As under `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
