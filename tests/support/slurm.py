"""A real Slurm of one node, with its own munge, in namespaces of its own that have only loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support.jobs import need

CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2 State=UNKNOWN
PartitionName=all Nodes=ALL Default=YES
"""
# Slurm resolves no name on a machine whose only address is 127.0.0.1, so loopback gets a second one.
DAEMONS = """
set -e
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo
mount -t tmpfs tmpfs /dev/shm
mkdir state spool
echo CgroupPlugin=cgroup/v1 >cgroup.conf
head -c 1024 /dev/urandom >munge.key
chmod 600 munge.key
munged --foreground --force --key-file=$PWD/munge.key --socket=$PWD/munge.socket --pid-file=$PWD/munge.pid \
  --seed-file=$PWD/munge.seed &
until [ -S munge.socket ]; do sleep 0.1; done
slurmctld -D &
slurmd -D -N localhost &
echo started
wait
"""


class Slurm:
    """It is one of `jobs`, so it ends with the test, along with everything in its pid namespace."""

    def __init__(self, jobs, folder):
        for program, package in (("slurmctld", "slurm-wlm"), ("munged", "munge"), ("ip", "iproute2")):
            need(program, package)
        if os.getuid():
            pytest.skip("needs root, for namespaces")
        folder.mkdir()
        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
        unshare = [need("unshare", "util-linux"), "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        command = [*unshare, f"--wd={folder}", "bash", "-c", DAEMONS]
        self.daemons = jobs.start(command, SLURM_CONF=folder / "slurm.conf", PATH=path)
        self.daemons.until(lambda: "started" in self.daemons.console, "Slurm's daemons")
        # Clients get the daemons' environment, which `sbatch` passes on to the job.
        entries = Path(f"/proc/{self.daemons.process.pid}/environ").read_text().split("\0")[:-1]
        self._environment = dict(entry.split("=", 1) for entry in entries)
        self.daemons.until(lambda: self.run("sinfo", "--noheader", "--format=%T") == "idle", "the node")

    def run(self, *command, **env):
        inside = ["nsenter", f"--target={self.daemons.process.pid}", "--net", "--uts", *map(str, command)]
        environment = self._environment | {name: str(value) for name, value in env.items()}
        done = subprocess.run(inside, env=environment, cwd=self.daemons.folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr + self.daemons.console
        return done.stdout.strip()

    def output(self, job):
        path = self.daemons.folder / f"slurm-{job}.out"
        return path.read_text() if path.exists() else ""

    def until_done(self, job):
        self.daemons.until(lambda: not self.run("squeue", "--noheader", f"--jobs={job}"), "the job to end")
