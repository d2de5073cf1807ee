"""Makes the folder of a new launch: decides which run it is an attempt of, and notes who started what."""

import getpass
import os
import re
import subprocess
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from rankwatch.base.errors import InputError
from rankwatch.base.node_folder import NodeFolder
from rankwatch.base.redaction import HIDDEN, is_secret_name, secrets_of, without_secrets
from rankwatch.base.text import encodable
from rankwatch.runs import run_folder
from rankwatch.runs.launches import LAUNCH, Launch, list_runs
from rankwatch.schema.history import LaunchRecord, SlurmStep
from rankwatch.schema.hub_files import COMMAND_FILE, Command, HubAddresses, HubPlan, NamedBy
from rankwatch.schema.settings import expand_home
from rankwatch.schema.version import __version__

GIT_SECONDS = 2.0  # The hub's start waits for git, which takes milliseconds unless the file system is stuck.
# An image seldom has the repository. These are where CI systems and image builders put the commit.
_COMMIT_VARIABLES = ("GIT_COMMIT", "GITHUB_SHA", "CI_COMMIT_SHA", "SOURCE_COMMIT")


@dataclass(frozen=True, kw_only=True)
class OpenedFolder:
    run: str
    record: LaunchRecord
    path: str | None = None
    is_new: bool = False
    problem: str | None = None  # A line for the console.


def open_folder(plan: HubPlan, folder: NodeFolder | None, before: HubAddresses | None) -> OpenedFolder:
    """Make the run folder, or go on in that of a hub which died: `before` on this node, or the plan's on another."""
    record, parent = _describe(plan, folder), expand_home(plan.settings.dir)
    inherited = plan.run_folder if plan.run_folder and Path(plan.run_folder, run_folder.MANIFEST).exists() else None
    if before or inherited:
        path, manifest = before.run_folder if before else inherited, None
        with suppress(InputError):
            manifest = run_folder.read_manifest(Path(path)) if path else None
        return OpenedFolder(run=manifest.run if manifest else plan.run, record=record, path=path)
    try:
        return _create(parent, plan.run, record)
    except OSError as error:
        problem = f"can't keep a run folder in {parent} ({error.strerror}). Metrics and training go on."
        return OpenedFolder(run=plan.run, record=record, problem=problem)


def _describe(plan: HubPlan, folder: NodeFolder | None) -> LaunchRecord:
    """Who launched what. A hub that was started by hand has no node folder, and doesn't know the job's command."""
    saved = folder.read(COMMAND_FILE) if folder else None
    command = msgspec.json.decode(saved, type=Command) if saved else Command(line="")
    known = [*secrets_of(os.environ), *plan.settings.secrets()]
    tags = {name: HIDDEN if is_secret_name(name) else without_secrets(text, known) for name, text in plan.settings.tags}
    return LaunchRecord(
        user=_user(),
        command=command.line or None,
        commit=_commit(command.folders),
        tags=tags,
        script=command.script,
        arguments=command.arguments,
        launched_at=command.launched_at,
        named_by=plan.named_by.value,
        slurm=_slurm_step(),
    )


def _create(parent: Path, name: str, record: LaunchRecord) -> OpenedFolder:
    """Create the folder. Raises `OSError` if it can't be made.

    All launches in a Slurm allocation are given its job id as their name. Each is a run of its own, named after its
    folder, unless it repeats a launch from before a requeue.
    """
    slurm = record.slurm if record.named_by == NamedBy.SLURM else None
    run = _requeued_run(parent, name, record, slurm) if slurm else name
    manifest = run_folder.Manifest(format=run_folder.FORMAT, run=name, started_at=time.time(), rankwatch=__version__)
    path = run_folder.create(parent, manifest)
    run = run or path.name
    if run != name and (written := run_folder.read_manifest(path)):
        run_folder.replace_file(path / run_folder.MANIFEST, run_folder.as_json(replace(written, run=run)))
    run_folder.replace_file(path / LAUNCH, run_folder.as_json(record))
    return OpenedFolder(run=run, record=record, path=str(path), is_new=True)


def runs_named(parent: Path, name: str, *, all_users: bool = False) -> list[list[Launch]]:
    """The runs in the folders that were given this name, with or without a number. The others aren't opened."""
    pattern = rf"{re.escape(run_folder.folder_name(name))}(-\d+)?"
    try:
        return list_runs(parent, all_users=all_users, wanted=re.compile(pattern).fullmatch).runs
    except InputError:
        return []


def _requeued_run(parent: Path, name: str, record: LaunchRecord, slurm: SlurmStep) -> str | None:
    """The run that this launch continues after a requeue: the one whose command is most alike, and then the first."""
    alike = []
    for run in runs_named(parent, name) if slurm.restarts else ():
        last = run[-1].record
        before = last.slurm or SlurmStep(job=run[-1].run, step=slurm.step)  # An earlier release didn't keep it.
        is_same_script, is_same_step = last.script == record.script, before.step == slurm.step
        if before.job == slurm.job and before.restarts < slurm.restarts and (is_same_script or is_same_step):
            is_same_command = is_same_script and last.arguments == record.arguments
            alike.append((is_same_command, is_same_script, is_same_step, -run[0].started_at, run[-1].run))
    return max(alike)[-1] if alike else None


def _slurm_step() -> SlurmStep | None:
    if not (job := os.environ.get("SLURM_JOB_ID")):
        return None
    restarts = os.environ.get("SLURM_RESTART_COUNT", "")  # Recent releases set it to 0 before the first requeue.
    return SlurmStep(
        job=encodable(job),
        step=encodable(os.environ.get("SLURM_STEP_ID", "")) or None,
        restarts=int(restarts) if re.fullmatch(r"[0-9]{1,9}", restarts) else 0,
    )


def _user() -> str:
    try:
        return encodable(getpass.getuser())
    except (KeyError, OSError):  # A container's uid may have no name.
        return str(os.getuid())


def _commit(folders: Iterable[str]) -> str | None:
    """The commit that is checked out around the first of these folders that is in a repository."""
    for folder in dict.fromkeys(folders):
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "-C", folder, "rev-parse", "--verify", "--quiet", "HEAD"]
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=GIT_SECONDS)
            if re.fullmatch(rb"[0-9a-f]{40,64}\n", done.stdout):
                return done.stdout.decode().strip()
    stated = (os.environ.get(name, "").strip() for name in _COMMIT_VARIABLES)
    return next((commit for commit in stated if re.fullmatch(r"[0-9a-f]{7,64}", commit)), None)
