"""Train a small model under torchrun, plant a fault or a waste of time, and show the verdict."""

import argparse
import os
import re
import shlex
import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from rankwatch.base.text import PREFIX, printable
from rankwatch.cli.commands import advise


@dataclass(frozen=True)
class Fault:
    story: str
    kind: str | None


FAULTS = {
    "straggler": Fault("One of them will turn slow.", "straggler"),
    "hang": Fault("One of them will get stuck, which takes 20 s to be sure of.", "hang"),
    "crash": Fault("One of them will crash. The verdict comes below torchrun's own output.", "rank_lost"),
    "lr-mismatch": Fault("One of them will change its learning rate alone.", "lr_mismatch"),
    "leak": Fault("One of them will leak memory, 2 GiB at most.", "memory_leak"),
    "healthy": Fault("Nothing will go wrong, so rankwatch will have little to say.", None),
    "advice": Fault("Neither is at fault, but both waste time in two ways.", None),
    "advice-taken": Fault("It is the job of `rankwatch demo advice`, with both changes made.", None),
}
_OTHER_NAMES = {"lr": "lr-mismatch", "memory-leak": "leak", "rank-lost": "crash"}
_REPORT_ROW = "  report   rankwatch report "  # The summary's line that ends with the run folder.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "fault", metavar="FAULT", nargs="?", default="straggler", type=_name, choices=FAULTS, help="%(choices)s"
    )
    parser.add_argument("--keep", action="store_true", help="run until Ctrl-C, for a look at the page or `top`")


def execute(options: argparse.Namespace) -> int:
    from rankwatch.cli.torchrun import launch
    from rankwatch.schema.settings import read_settings

    read_settings({}, os.environ)  # Report a bad setting in one line, before each rank prints a traceback for it.
    fault = FAULTS[options.fault]
    print(f"Training a small language model on two ranks. {fault.story}", flush=True)
    with tempfile.TemporaryDirectory(prefix="rankwatch-demo-") as name:
        # The job watches this folder for the files "verdict" and "stop", and this process for its end.
        folder = Path(name)
        arguments = [options.fault, "keep" if options.keep else "end", str(os.getpid())]
        with launch("demo_job.py", folder, 2, arguments, os.environ) as job:

            def stop(*_: object) -> None:
                if (folder / "stop").exists():
                    job.terminate()
                (folder / "stop").touch()

            before = signal.signal(signal.SIGINT, stop)
            report_command = ""
            try:
                for raw in job.stdout or ():
                    _relay(text := raw.decode(errors="replace"), fault, folder, keep=options.keep)
                    report_command = text if text.startswith(_REPORT_ROW) else report_command
            finally:
                signal.signal(signal.SIGINT, before)
                (folder / "stop").touch()
        if options.fault == "advice" and report_command:
            _show_advice(Path(shlex.split(report_command)[-1]))
        return 0 if (folder / "crashed").exists() else job.returncode


def _show_advice(run: Path) -> None:
    before, newest = (printable(shlex.quote(str(path))) for path in (run, run.parent))
    print(f"\n$ rankwatch advise {before}", flush=True)
    advise.execute(argparse.Namespace(run=run, url=None, json=False))
    print(f"\nTo measure the gain: rankwatch demo advice-taken && rankwatch compare {before} {newest}")


def _name(text: str) -> str:
    name = text.lower().replace("_", "-")
    return _OTHER_NAMES.get(name, name)


def _relay(text: str, fault: Fault, folder: Path, *, keep: bool) -> None:
    """Print a line of the job's output. Tell the job once its verdict is out, and the user where the page is."""
    sys.stdout.write(text)
    if fault.kind and text.startswith(f"{PREFIX}{fault.kind.upper()}:"):
        (folder / "verdict").touch()
    if text.startswith(f"{PREFIX}watching") and (url := re.search(r" at (http://[^/\s]+)", text)):
        ending = "Ctrl-C ends the job." if keep else "--keep leaves it running."
        print(f"See it live at {url[1]}/ or with `rankwatch top`. {ending}")
    sys.stdout.flush()
