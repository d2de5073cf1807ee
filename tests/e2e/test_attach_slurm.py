"""`rankwatch attach --slurm` on a real Slurm, whose job uses every CPU of its allocation."""

import json
import os
import shlex
import sys

from support.jobs import line_of, script_path
from support.slurm import Slurm


def test_the_culprit_of_a_slurm_job_is_named_from_outside_it(jobs, tmp_path):
    slurm = Slurm(jobs, tmp_path / "slurm")
    folder, python = slurm.daemons.folder, shlex.quote(sys.executable)
    variables = "RANK=$SLURM_PROCID WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29500"
    task = f"{variables} exec {python} {script_path('unwatched')}"
    job = slurm.run("sbatch", "--parsable", "--ntasks=2", "--wrap", f"srun sh -c {shlex.quote(task)}")
    slurm.daemons.until((folder / "pid-0.json").exists, "the first steps")
    os.mkfifo(folder / "gil")
    slurm.daemons.until((folder / "gil-begun").exists, "the hang")
    answer = slurm.run(sys.executable, "-m", "rankwatch", "attach", "--slurm", job, "--seconds=6", "--json")
    (finding,) = json.loads(answer)["findings"]
    assert (finding["ranks"], finding["where"]["line"]) == ([0], line_of("unwatched", "# gil line"))
    assert slurm.run("squeue", "--noheader", "--format=%T") == "RUNNING"
