"""Observes a Slurm job on all its nodes at once, by running `rankwatch attach` in an extra step of that job."""

import base64
import re
import secrets
import shutil
import subprocess
import tempfile
import textwrap
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from rankwatch.base.errors import InputError
from rankwatch.base.helpers import helper_environment, module_command
from rankwatch.schema.observation import SeenJob

START_SECONDS = 40.0  # Beyond the observation, for the step to start. A node that takes longer is taken to be stuck.
SQUEUE_SECONDS = 20.0
PIECE_LENGTH = 800  # srun keeps a line whole only up to 1,024 bytes.
_PIECE = re.compile(r"rankwatch-node (\w+) (\d+) ([\w=-]+)$", re.M)
# Inside an allocation, srun would take that allocation's shape from these.
_STEP_VARIABLES = re.compile(r"SLURM_(?!CONF|CLUSTERS$|JWT$)|SRUN_")


@dataclass(frozen=True)
class Gathered:
    jobs: list[SeenJob]  # One for each job on each node.
    nodes: int
    answered: int


def as_lines(jobs: Sequence[SeenJob]) -> str:
    """A node's observations, in short lines that stay apart from other nodes' in srun's output."""
    text = base64.urlsafe_b64encode(zlib.compress(msgspec.json.encode(jobs))).decode()
    node = secrets.token_hex(6)
    pieces = textwrap.wrap(text, PIECE_LENGTH, break_on_hyphens=False)
    return "\n".join(f"rankwatch-node {node} {index} {piece}" for index, piece in enumerate(pieces))


def from_lines(output: str) -> list[list[SeenJob]]:
    """The observations of each node whose lines have all arrived."""
    pieces: dict[str, dict[int, str]] = {}
    for node, index, piece in _PIECE.findall(output):
        pieces.setdefault(node, {})[int(index)] = piece
    nodes = []
    for own in pieces.values():
        with suppress(ValueError, zlib.error, msgspec.DecodeError):
            packed = base64.urlsafe_b64decode("".join(own[index] for index in sorted(own)))
            nodes.append(msgspec.json.decode(zlib.decompress(packed), type=list[SeenJob]))
    return nodes


def gather(job: str, seconds: float) -> Gathered:
    if not re.fullmatch(r"[0-9]+(_[0-9]+)?", job):
        raise InputError(f"{job!r} is not a Slurm job id, such as 4211 or 4211_3")
    if not (shutil.which("srun") and shutil.which("squeue")):
        raise InputError("--slurm needs srun and squeue. Run it on a login node")
    environment = {name: value for name, value in helper_environment().items() if not _STEP_VARIABLES.match(name)}
    job, nodes = _running_job(job, environment)
    step = [f"--jobid={job}", "--overlap", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
    step += ["--input=none", "--mpi=none", "--kill-on-bad-exit=0", "--chdir=/", "--job-name=rankwatch-attach"]
    command = module_command("rankwatch", "attach", f"--slurm={job}", f"--seconds={seconds}", "--this-node")
    with tempfile.TemporaryFile() as output:
        srun = subprocess.Popen(["srun", *step, *command], stdout=output, stderr=output, env=environment)
        try:
            with suppress(subprocess.TimeoutExpired):
                srun.wait(seconds + START_SECONDS)
        finally:
            srun.terminate()  # It ends only its own step.
        output.seek(0)
        text = output.read().decode(errors="replace")
    if not (answers := from_lines(text)):
        raise InputError(f"no node of job {job} answered. srun said: {' '.join(text.split())[-500:] or 'nothing'}")
    return Gathered([seen for answer in answers for seen in answer], nodes, len(answers))


def _running_job(job: str, environment: dict[str, str]) -> tuple[str, int]:
    """The job's own id, which differs for a task of an array, and its number of nodes."""
    command = ["squeue", "--noheader", f"--jobs={job}", "--states=RUNNING", "--format=%A %D"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=SQUEUE_SECONDS, env=environment)
    except subprocess.TimeoutExpired:
        raise InputError(f"squeue didn't answer within {SQUEUE_SECONDS:.0f} s") from None
    rows = re.findall(r"^\s*(\d+) (\d+)\s*$", done.stdout, re.M)
    if len(rows) > 1:
        raise InputError(f"Slurm job {job} is an array. Name one of its tasks, as in {job}_0")
    if not rows:
        raise InputError(f"Slurm job {job} is not running" + (f": {done.stderr.strip()}" if done.stderr else ""))
    return rows[0][0], int(rows[0][1])
