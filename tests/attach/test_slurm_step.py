"""`attach --slurm`, with stand-ins for squeue and srun."""

import json
import os
import random

import pytest

from rankwatch.attach import slurm
from rankwatch.base.frames import Frame
from rankwatch.cli.main import main
from rankwatch.schema.observation import Doing, SeenJob, SeenRank


def node(number, stuck=None):
    rng = random.Random(number)
    ranks = tuple(
        SeenRank(
            rank=rank,
            node=f"node-{number}",
            pid=100 + rank,
            doing=Doing.BLOCKED if rank == stuck else Doing.WAITING,
            where=Frame(f"/{rng.randbytes(400).hex()}/train.py", 7, "main"),
        )
        for rank in (2 * number, 2 * number + 1)
    )
    job = SeenJob(key="k", name="train.py", ranks=ranks, world_size=6, may_have_other_nodes=True, seconds=17.0)
    return slurm.as_lines([job]).splitlines()


@pytest.fixture
def attach(tmp_path, monkeypatch, capsys):
    def attach(lines, squeue="4211 3", job="4211"):
        (tmp_path / "lines").write_text("".join(f"{line}\n" for line in lines))
        scripts = {"squeue": f"echo '{squeue}'", "srun": f'echo "$@" > {tmp_path}/asked; cat {tmp_path}/lines'}
        for name, script in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        status, printed = main(["attach", "--slurm", job, "--json"]), capsys.readouterr()
        return json.loads(printed.out) if status == 0 else printed.err

    return attach


def test_interleaved_nodes_give_one_verdict(attach, tmp_path):
    lines = [*node(0), *node(1, stuck=3), *node(2), "srun: a warning"]
    random.Random(0).shuffle(lines)
    assert len(lines) > 4 and max(map(len, lines)) < 1024
    (finding,) = attach(lines)["findings"]
    assert (finding["kind"], finding["ranks"], finding["nodes"]) == ("hang", [3], ["node-1"])
    assert {"--jobid=4211", "--overlap", "--nodes=3"} <= set((tmp_path / "asked").read_text().split())


def test_a_node_that_does_not_answer_is_blamed_if_all_others_wait(attach):
    answer = attach([*node(0), *node(1)[:-1], *node(2)])
    assert answer["findings"][0]["ranks"] == [2, 3]
    assert "1 of the job's 3 nodes didn't answer." in answer["notes"]


def test_errors_name_their_cause(attach):
    assert "is not running" in attach([], squeue="")
    assert "not a Slurm job id" in attach([], job="my job")
    assert "srun said: srun: error: Access denied" in attach(["srun: error: Access denied"])
