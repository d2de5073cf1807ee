"""Works out which job this process is a rank of, and where that job's folder is on this node."""

import hashlib
import multiprocessing
import os
import re
import shutil
import stat
import sys
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist

from rankwatch.base.node_folder import SHARED_MEMORY, NodeFolder, bases, name_prefix
from rankwatch.base.process import ProcessId
from rankwatch.base.records import Record
from rankwatch.base.text import printable
from rankwatch.schema.settings import Settings
from rankwatch.schema.slot import SLOT_BYTES, Launch, Store

ROOM_BYTES = 16 * SLOT_BYTES  # Room for all of a node's ranks, so that they all choose the same folder.
_OWNER = "_RANKWATCH_RANK_PID"  # Tells a rank's children, which inherit torchrun's variables, that they are no ranks.


class Membership(Record):
    rank: int
    world_size: int
    key: str  # The same for this job's ranks on this node, and for no other process.
    launch: Launch

    @property
    def one_node(self) -> bool:
        """Whether every rank is known to be on this node. No other node can reach a store on loopback."""
        launch = self.launch
        if (local := launch.local_world_size or _number("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")) is not None:
            return local >= self.world_size
        return launch.store is not None and bool(re.fullmatch(r"localhost|::1|127\.0\.0\.1", launch.store.host or ""))


def is_torchrun_worker() -> bool:
    return (
        all(name in os.environ for name in ("TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE"))
        and os.environ.get(_OWNER, str(os.getpid())) == str(os.getpid())
        and multiprocessing.parent_process() is None
        and not getattr(multiprocessing.current_process(), "_inheriting", False)  # A spawned child importing main.
    )


def find_membership(settings: Settings) -> Membership:
    process = ProcessId.of(os.getpid())
    if process is None:
        raise OSError("there is no /proc, and rankwatch needs Linux")
    launch = Launch(
        settings=settings,
        process=process,
        launcher=None,
        local_rank=_number("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK"),
        local_world_size=None,
        store=None,
        script=printable(Path(sys.argv[0]).stem) if sys.argv and not sys.argv[0].startswith("-") else "",
    )
    if is_torchrun_worker():
        os.environ[_OWNER] = str(process.pid)
        launcher = _launcher_of(process)
        key = f"rankwatch/{os.environ['TORCHELASTIC_RUN_ID']}/hub"
        store = Store(host=os.environ.get("MASTER_ADDR"), port=_number("MASTER_PORT"), key=key)
        launch = replace(launch, launcher=launcher, local_world_size=_number("LOCAL_WORLD_SIZE"), store=store)
        launch = replace(launch, elastic=_is_elastic(launcher))
        return Membership(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), _key(launcher), launch)
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        # These ranks share no launcher, so their store identifies the job. No two jobs can use one store at once.
        found = _default_store()
        shared = (found.port, found.path or found.host) if found else process.parent()
        key = hashlib.sha256(repr((Path("/proc/self/ns/net").stat().st_ino, shared)).encode()).hexdigest()[:16]
        return Membership(dist.get_rank(), dist.get_world_size(), key, replace(launch, store=found))
    return Membership(0, 1, _key(process), replace(launch, local_world_size=1))


def open_folder(key: str) -> NodeFolder:
    """The job's folder: where another rank made it, else in shared memory if that has room."""
    choices = [base / (name_prefix() + key) for base in bases()]
    roomy = os.access(SHARED_MEMORY, os.W_OK) and shutil.disk_usage(SHARED_MEMORY).free >= ROOM_BYTES
    path = next((path for path in choices if path.exists()), choices[0 if roomy else 1])
    path.mkdir(mode=0o700, exist_ok=True)
    found = path.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise PermissionError(f"{path} is not this user's alone")
    return NodeFolder(path)


def _key(process: ProcessId) -> str:
    return f"{process.pid}-{process.started_ticks}"


def _number(*variables: str) -> int | None:
    return next((int(os.environ[name]) for name in variables if os.environ.get(name, "").isdecimal()), None)


def _launcher_of(process: ProcessId) -> ProcessId:
    """The nearest ancestor that torchrun didn't start, which skips any wrapper script."""
    ours = {f"{name}={os.environ.get(name)}".encode() for name in ("TORCHELASTIC_RUN_ID", "RANK")}
    while parent := process.parent():
        process = parent
        try:
            if not ours <= set(Path(f"/proc/{parent.pid}/environ").read_bytes().split(b"\0")):
                break
        except OSError:
            break
    return process


def _is_elastic(launcher: ProcessId) -> bool:
    """Whether nodes may join and leave. torchrun doesn't tell its workers, so this reads its command line."""
    try:
        words = Path(f"/proc/{launcher.pid}/cmdline").read_text(errors="replace").replace("\0", " ")
    except OSError:
        return False
    words += f" --nnodes={os.environ.get('PET_NNODES')} --rdzv-backend={os.environ.get('PET_RDZV_BACKEND')}"
    dynamic = re.search(r"--rdzv[-_]backend[= ](c10d|etcd)", words) and _number("TORCHELASTIC_MAX_RESTARTS")
    on_many = _number("GROUP_WORLD_SIZE") != 1
    return bool(re.search(r"--nnodes[= ]\d+:\d", words) or (dynamic and on_many))


def _default_store() -> Store | None:
    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        return Store(host=store.host, port=store.port)
    if isinstance(store, dist.FileStore):
        return Store(path=str(Path(store.path).absolute()))  # type: ignore[attr-defined]
    return None
