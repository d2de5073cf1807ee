"""Process tables as each launcher leaves them."""

import pytest

from rankwatch.attach import numbering
from rankwatch.attach.discovery import Process, find_jobs, jobs_of
from rankwatch.base.errors import InputError

BASE = 5_000_000  # Above any real pid.
SLURM = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "4", "SLURM_NODEID": "1"}


def python(pid, parent, env=None, command="python train.py", group=True, torch=True):
    fields = {"command": tuple(command.split()), "env": env or {}, "has_group": group, "has_torch": torch}
    return Process(pid=BASE + pid, parent=BASE + parent, started_at=pid, is_python=True, **fields)


def elastic(rank, port=1000, **more):
    env = {"RANK": rank, "WORLD_SIZE": 4, "MASTER_ADDR": "node-0", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "x"}
    return {name: str(value) for name, value in (env | more).items()}


def table(*processes):
    return {process.pid: process for process in processes}


def found(*processes):
    """Each job's ranks, by pid."""
    return [
        {process.pid - BASE: rank for process, rank in zip(job.ranks, numbering.number(job.ranks).ranks, strict=True)}
        for job in find_jobs(table(*processes))
    ]


def test_torchrun_under_srun_with_workers_a_server_and_a_daemon():
    task = SLURM | {"SLURM_PROCID": "1"}
    assert found(
        python(10, 1, task, "python /venv/bin/torchrun train.py", group=False),
        python(11, 10, task | elastic(2)),
        python(12, 10, task | elastic(3), group=False, torch=False),  # Still importing.
        python(13, 11, task | elastic(2), group=False),  # A loader worker.
        python(14, 11, task | elastic(2), "python serve.py"),
        python(15, 1, task | elastic(2), "python daemon.py", group=False),
        python(16, 1, task | elastic(3), "python -m rankwatch.agent /dev/shm/x", group=False),
    ) == [{11: 2, 12: 3}]


@pytest.mark.parametrize("variable", ["SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK"])
def test_ranks_that_srun_or_mpirun_started_behind_wrappers(variable):
    assert found(
        python(10, 1, SLURM | {variable: "3"}, "python wrapper.py", group=False),
        python(11, 10, SLURM | {variable: "3"}),
        python(12, 2, SLURM | {variable: "2"}),
        python(13, 3, SLURM | {variable: "0"}, "python monitor.py", group=False, torch=False),
    ) == [{11: 3, 12: 2}]


def test_lightnings_first_rank_is_the_parent_of_the_others():
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "9", "WORLD_SIZE": "3", "NODE_RANK": "0"}
    others = [python(10 + rank, 10, env | {"LOCAL_RANK": str(rank)}) for rank in (1, 2)]
    assert found(python(10, 1), *others) == [{10: 0, 11: 1, 12: 2}]


@pytest.mark.parametrize(
    ("env", "variables", "expected"),
    [
        ({}, [{"rank": 1}, {"rank": 0}], {11: 1, 12: 0}),
        ({}, [{}, {}], {11: 0, 12: 1}),
        (SLURM | {"SLURM_PROCID": "1"}, [{"rank": 1}, {"rank": 0}], {11: 3, 12: 2}),
    ],
)
def test_spawned_ranks_are_numbered_from_their_stacks(monkeypatch, env, variables, expected):
    monkeypatch.setattr(numbering, "_integers_on_stack", lambda pid: variables[pid - BASE - 11])
    worker = python(13, 12, env | {"RANK": "1"}, group=False)  # Its rank set that variable after it had started.
    assert found(python(10, 1, env, group=False), python(11, 10, env), python(12, 10, env), worker) == [expected]


def test_a_pid_picks_its_job_from_several():
    processes = table(
        *(python(pid, 1, {}, "python -m torch.distributed.run train.py", group=False) for pid in (10, 20)),
        *(python(pid + 1 + rank, pid, elastic(rank, port=pid)) for pid in (10, 20) for rank in (0, 1)),
        python(23, 22, elastic(1, port=20), group=False),
        Process(pid=BASE + 30, parent=BASE + 1, command=("bash",)),
    )
    first, second = jobs = find_jobs(processes)
    assert [jobs_of(BASE + pid, jobs, processes) for pid in (10, 12, 20, 23)] == [[first], [first], [second], [second]]
    for pid, words in ((30, "is not a rank"), (31, "there is no process")):
        with pytest.raises(InputError, match=words):
            jobs_of(BASE + pid, jobs, processes)
