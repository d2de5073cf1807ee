"""The last check of `rankwatch doctor`: runs a real job, and compares rankwatch's phase times with the job's own."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from rankwatch.base.errors import InputError
from rankwatch.base.text import PREFIX as CONSOLE_PREFIX
from rankwatch.cli.checkup import Grade, Result
from rankwatch.cli.torchrun import launch
from rankwatch.runs.run_folder import open_run
from rankwatch.runs.saved import entries_of
from rankwatch.schema.settings import PREFIX
from rankwatch.state.trend import usual_of
from rankwatch.state.window import COLUMNS
from rankwatch.views.terminal import milliseconds

TIMEOUT_SECONDS = 180.0  # Torch can take a minute to load from a cold network file system.
TOLERANCE_SECONDS, TOLERANCE_RATIO = 0.003, 0.1  # The larger one applies. The shortest phase takes 10 ms.
_UNTESTED = "rankwatch hooks private parts of torch. Upgrade rankwatch, or use the torch that its README names."


def ranks_for(gpus: int) -> int:
    """How many ranks the trial runs. Two ranks on one GPU would distort each other's times."""
    return 1 if gpus == 1 else 2


def run_trial(gpus: int) -> list[Result]:
    with tempfile.TemporaryDirectory(prefix="rankwatch-doctor-") as name:
        folder, ranks = Path(name), ranks_for(gpus)
        environ = {key: value for key, value in os.environ.items() if not key.startswith(PREFIX)}
        environ |= {"RANKWATCH_DIR": str(folder / "runs"), "RANKWATCH_LISTEN": "127.0.0.1:0"}
        with launch("doctor_job.py", folder, ranks, ["cuda" if gpus else "cpu"], environ) as job:
            try:
                output = job.communicate(timeout=TIMEOUT_SECONDS)[0].decode(errors="replace").splitlines()
            except subprocess.TimeoutExpired:
                advice = "See whether another job holds the GPUs, and rerun with NCCL_DEBUG=INFO."
                return [Result("trial", Grade.FAIL, f"the job didn't end within {TIMEOUT_SECONDS:.0f} s", advice)]
            finally:
                job.terminate()
        if job.returncode:
            reason = next((line for line in output if "Error" in line), f"status {job.returncode}")
            return [Result("trial", Grade.FAIL, f"the job failed: {reason}", "`rankwatch demo` shows all its output.")]
        known = [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(ranks)]
        results = list(judge_hooks([rank["hooks"] for rank in known], output))
        try:
            tables = [entry.table() for entry in entries_of(open_run(folder / "runs")) if entry.step > 1]
        except InputError:
            tables = []
    if not tables:
        said = " ".join(line.removeprefix(CONSOLE_PREFIX) for line in output if line.startswith(CONSOLE_PREFIX))
        return [*results, Result("trial", Grade.FAIL, f"no step was recorded. {said}", _UNTESTED)]
    for rank, times in enumerate(usual_of(table.T) for table in np.stack(tables, axis=1)):
        results.append(judge_phases(rank, dict(zip(COLUMNS, times, strict=True)), known[rank]["seconds"]))
    return results


def judge_hooks(by_rank: list[dict[str, bool]], output: list[str]) -> Iterator[Result]:
    broken = sorted({name for hooks in by_rank for name, works in hooks.items() if not works})
    if working := [name for name in by_rank[0] if name not in broken]:
        yield Result("hooks", Grade.OK, ", ".join(working))
    for name in broken:
        said = next(
            (line.removeprefix(CONSOLE_PREFIX) for line in output if f"the {name} hook" in line), f"{name} is off"
        )
        yield Result("hook", Grade.FAIL, said.removesuffix(" Training goes on."), _UNTESTED)


def judge_phases(rank: int, measured: Mapping[str, float], known: Mapping[str, float]) -> Result:
    wrong = [
        phase
        for phase, seconds in known.items()
        if not abs(measured[phase] - seconds) <= max(TOLERANCE_SECONDS, TOLERANCE_RATIO * seconds)
    ]
    pairs = ", ".join(f"{phase} {milliseconds(measured[phase])}/{milliseconds(known[phase])}" for phase in known)
    advice = f"Don't trust {', '.join(wrong)} here. Rerun on an idle machine. If it stays: {_UNTESTED}"
    return Result(f"rank {rank}", Grade.FAIL if wrong else Grade.OK, pairs, advice if wrong else "")
