"""The command and the environment with which rankwatch starts its own processes, such as the agent and the hub."""

import os
import sys
from pathlib import Path

# One thread for numerical libraries, and one heap for all threads. More would only take memory.
_LEAN = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}


def module_command(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", module, *arguments]


def helper_environment() -> dict[str, str]:
    """The environment for rankwatch's processes: absolute import paths, and settings that save memory.

    The paths must be absolute because these processes run in `/`, where no file of the user's can shadow a module.
    """
    paths = [str(Path(path).absolute()) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    source = Path(__file__).absolute().parents[2]
    if source.name not in ("site-packages", "dist-packages") and str(source) not in paths:
        paths.append(str(source))
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)} | _LEAN
