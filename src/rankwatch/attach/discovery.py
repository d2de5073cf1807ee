"""Finds the ranks on this node and groups them into jobs, from /proc alone.

A process is a rank if it runs the threads of a process group. One that has not made its group yet, or has destroyed it,
is known by the variables that its launcher gave it.
"""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from rankwatch.agent.collectors.blocking import thread_ids
from rankwatch.agent.collectors.sockets import TcpTable, open_files
from rankwatch.base.errors import InputError

# In this order, since torchrun's ranks also inherit the variables of the srun or mpirun that started torchrun.
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "SLURM_PROCID")
_GROUP_THREADS = (b"pt_gloo_runloop", b"gloo_tcp_loop", b"pt_nccl_")
_LAUNCHERS = re.compile(
    r"(^|/)(torchrun|deepspeed|accelerate)$|^(torch\.distributed\.(run|launch)|deepspeed\.launcher\..*)$"
)
_AGENT_OR_HUB = re.compile(r"^rankwatch\.(agent|hub)\b")
_LOOPBACK = re.compile(r"localhost|::1|127\..*")


@dataclass(frozen=True, kw_only=True)
class Process:
    pid: int
    parent: int
    started_at: float = 0.0
    command: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)  # As it started. Empty if it may not be read.
    is_python: bool = False
    has_group: bool = False
    has_torch: bool = False
    network: int | None = None
    is_ours: bool = True  # It belongs to this user, or this user is root.

    @property
    def identity(self) -> tuple[str, str] | None:
        """The variable that says which rank it is, and its value. Its children inherit that."""
        return next(((name, self.env[name]) for name in RANK_VARIABLES if self.env.get(name, "").isdecimal()), None)


@dataclass(frozen=True)
class FoundJob:
    key: str
    ranks: tuple[Process, ...]  # Oldest first.

    @property
    def name(self) -> str:
        words = self.ranks[0].command
        script = next((Path(word).name for word in words if word.endswith(".py")), None)
        return script or (words[words.index("-m") + 1] if "-m" in words[:-1] else "the job")

    @property
    def slurm_job(self) -> str | None:
        return self.ranks[0].env.get("SLURM_JOB_ID")


def read_processes() -> dict[int, Process]:
    processes = {}
    for each in psutil.process_iter():
        with suppress(psutil.Error):
            if each.status() != psutil.STATUS_ZOMBIE:
                processes[each.pid] = _read(each)
    return processes


def _read(process: psutil.Process) -> Process:
    pid, command = process.pid, tuple(process.cmdline())
    names, env = [process.name(), *command[:1]], {}
    with suppress(psutil.AccessDenied):
        names.append(process.exe())  # A rank may have changed its title.
    is_python = any(Path(name).name.startswith(("python", "pt_main_thread")) for name in names)
    has_torch, network = False, None
    with suppress(psutil.AccessDenied, OSError):
        if is_python:
            env, network = process.environ(), Path(f"/proc/{pid}/ns/net").stat().st_ino
            has_torch = (
                any(name in env for name in RANK_VARIABLES) and b"/libtorch" in Path(f"/proc/{pid}/maps").read_bytes()
            )
    return Process(
        pid=pid,
        parent=process.ppid(),
        started_at=process.create_time(),
        command=command,
        env=env,
        is_python=is_python,
        has_group=is_python and any(_thread_name(pid, each).startswith(_GROUP_THREADS) for each in thread_ids(pid)),
        has_torch=has_torch,
        network=network,
        is_ours=os.geteuid() in (0, process.uids().real),
    )


def _thread_name(pid: int, thread: int) -> bytes:
    try:
        return Path(f"/proc/{pid}/task/{thread}/comm").read_bytes()
    except OSError:
        return b""


def find_jobs(processes: Mapping[int, Process]) -> list[FoundJob]:
    candidates = {pid: each for pid, each in processes.items() if _may_be_rank(each)}
    above = {pid: [candidates[up] for up in _ancestors(pid, processes) if up in candidates] for pid in candidates}
    # A process without a group is a launcher or a wrapper if it has started a rank.
    launchers = {
        up.pid
        for pid, each in candidates.items()
        for up in above[pid]
        if not up.has_group and (each.has_group or each.identity != up.identity)
    }

    def is_helper(process: Process, of: Process) -> bool:
        """A rank's loader workers have no group. A server that it started may have one, but inherits its identity."""
        inherits = process.identity is not None and process.identity == of.identity
        return of.pid not in launchers and (inherits or not process.has_group)

    ranks = [
        each
        for pid, each in sorted(candidates.items(), key=lambda item: (item[1].started_at, item[0]))
        if pid not in launchers and not any(is_helper(each, up) for up in above[pid])
    ]
    jobs: dict[str, list[Process]] = {}
    for each in ranks:
        # Lightning's first rank starts the others, and only they are told the job's address.
        child = next((other for other in ranks if other.parent == each.pid), each)
        jobs.setdefault(_key(child), []).append(each)
    return [FoundJob(key, _without_strays(members)) for key, members in jobs.items()]


def _may_be_rank(process: Process) -> bool:
    if not process.is_python or process.pid == os.getpid() or any(map(_AGENT_OR_HUB.match, process.command[1:3])):
        return False
    if process.has_group:
        return True
    if process.identity is None or any(map(_LAUNCHERS.search, process.command[:4])):
        return False
    # Every process of a Slurm job or of a pod inherits a rank, so only torchrun's are known before they import torch.
    return process.has_torch or "TORCHELASTIC_RUN_ID" in process.env


def _ancestors(pid: int, processes: Mapping[int, Process]) -> Iterator[int]:
    for _ in processes:  # The table wasn't read at one moment, so it could hold a cycle.
        if pid not in processes:
            return
        yield (pid := processes[pid].parent)


def _key(process: Process) -> str:
    env = process.env
    if "MASTER_ADDR" in env and "MASTER_PORT" in env:
        network = f" in {process.network}" if _LOOPBACK.fullmatch(env["MASTER_ADDR"]) else ""
        return f"{env['MASTER_ADDR']}:{env['MASTER_PORT']}{network}"
    if name := env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid"):
        return f"mpi {name}"
    if "SLURM_STEP_ID" in env:
        return f"slurm {env.get('SLURM_JOB_ID')}.{env['SLURM_STEP_ID']}"
    return f"parent {process.parent}"


def _without_strays(members: list[Process]) -> tuple[Process, ...]:
    """Leave out the daemons that a rank has started. They have its identity, and are no longer its children."""
    kept: dict[object, list[Process]] = {}
    for each in sorted(members, key=lambda each: not each.has_group):
        alike = kept.setdefault(each.identity, [])
        if not alike or (each.has_group and (each.identity is None or each.parent == alike[0].parent)):
            alike.append(each)
    return tuple(each for each in members if each in kept[each.identity])


def jobs_of(pid: int, jobs: list[FoundJob], processes: Mapping[int, Process]) -> list[FoundJob]:
    """The jobs that a process is a rank of, has launched, or is a loader worker of."""
    if pid not in processes:
        raise InputError(f"there is no process {pid} on this node")
    above, ports = set(_ancestors(pid, processes)), _srun_ports(processes[pid])
    for belongs in (
        lambda rank: rank.pid == pid,
        lambda rank: pid in _ancestors(rank.pid, processes),
        lambda rank: rank.pid in above,
        lambda rank: rank.env.get("SLURM_SRUN_COMM_PORT") in ports,
    ):
        if found := [job for job in jobs if any(map(belongs, job.ranks))]:
            return found
    process = processes[pid]
    if any(map(_LAUNCHERS.search, process.command[:4])):
        # Ranks whose variables may not be read, and which have no process group yet.
        children = [each for each in processes.values() if each.parent == pid and each.is_python]
        if children:
            return [FoundJob(f"parent {pid}", tuple(children))]
    elif process.is_python:  # A job of one process.
        return [FoundJob(f"process {pid}", (process,))]
    raise InputError(f"process {pid} is not a rank, and has started none on this node")


def _srun_ports(process: Process) -> set[str]:
    """srun isn't its tasks' ancestor, but they are told a port on which it listens."""
    if not process.command or Path(process.command[0]).name != "srun":
        return set()
    own = set(open_files(process.pid).values())
    return {str(port) for name, _, port in TcpTable(process.pid).listeners() if name in own}
