"""Runs a script under rankwatch without editing it: `torchrun --nproc-per-node=8 -m rankwatch.run train.py ARGS`."""

import os
import re
import runpy
import sys
from pathlib import Path

from rankwatch.api import init
from rankwatch.base.text import say
from rankwatch.schema.settings import AUTO

USAGE = "usage: torchrun [OPTIONS] -m rankwatch.run (SCRIPT | -m MODULE) [ARGS]"


def main() -> int:
    arguments = sys.argv[1:]
    # DeepSpeed's launcher and `torch.distributed.launch` put this flag first. It is meant for the script.
    if arguments and re.fullmatch(r"--local[-_]rank=\d+", arguments[0]):
        flag = arguments.pop(0)
        arguments.insert(2 if arguments[:1] == ["-m"] else 1, flag)
    # For ranks that the script starts itself, as Lightning's launcher and `mp.spawn` do.
    os.environ[AUTO] = os.environ.get(AUTO) or "1"
    if arguments[:1] == ["-m"] and len(arguments) > 1:
        sys.argv = arguments[1:]
        init()
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
        return 0
    if not arguments or arguments[0].startswith("-"):
        say(USAGE)
        return 2
    script = Path(arguments[0])
    if not script.exists():
        say(f"there is no script {script}")
        return 2
    sys.argv = arguments
    sys.path[0] = str(script.resolve().parent)  # As `python SCRIPT` does, so that it can import its neighbours.
    init()
    runpy.run_path(str(script.absolute()), run_name="__main__")
    return 0


if __name__ == "__main__":
    sys.exit(main())
